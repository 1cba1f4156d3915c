"""Runs `python -m trainer`. Help and typos are answered before torch is imported."""

from trainer.cli.args import build_parser

if __name__ == "__main__":
    build_parser().parse_known_args()

    from spec_common.console import run_command
    from trainer.cli.main import main

    run_command(main)
