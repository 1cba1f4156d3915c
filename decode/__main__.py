from decode.cli.args import build_parser

if __name__ == "__main__":
    parser = build_parser()
    _, unknown = parser.parse_known_args()  # help and typos are answered before torch is imported
    from spec_common.console import printable, run_command

    if unknown:
        parser.error(printable(f"unrecognized arguments: {' '.join(unknown)}"))
    from decode.cli.main import main

    run_command(main)
