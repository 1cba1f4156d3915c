"""Runs `python -m decode`. Help and typos are answered before torch is imported."""

from decode.cli.args import build_parser, reject_unknown_arguments

if __name__ == "__main__":
    parser = build_parser()
    _, unknown = parser.parse_known_args()
    reject_unknown_arguments(parser, unknown)

    from decode.cli.main import main
    from spec_common.console import run_command

    run_command(main)
