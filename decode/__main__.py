from decode.flags import build_parser

if __name__ == "__main__":
    build_parser().parse_args()  # help and typos are answered before torch is imported
    from decode.cli import main
    from decode.console import run_command

    run_command(main)
