"""Runs the `headstart` program, which has the commands of both `python -m trainer` and `python -m decode`.

Help and typos are answered before torch is imported. `sys.argv` must stay as it is, because `fit` starts further
ranks by repeating it.
"""

from argparse import ArgumentParser
from importlib.metadata import version

from decode.cli import args as decode_args
from trainer.cli import args as trainer_args


def build_parser() -> ArgumentParser:
    """Builds a parser with every command."""
    parser = ArgumentParser(
        prog="headstart", description="Train a draft head for a language model, and generate text faster with it."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('headstart')}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    trainer_args.add_commands(commands)
    decode_args.add_commands(commands)
    return parser


def main() -> None:
    """Checks the command line, and hands it to the package that owns the command."""
    parser = build_parser()
    args, unknown = parser.parse_known_args()
    if args.command in trainer_args.COMMANDS:  # These read unknown flags as recipe keys, or refuse them themselves.
        from trainer.cli.main import main as run_package
    else:
        decode_args.reject_unknown_arguments(parser, unknown)
        from decode.cli.main import main as run_package
    from spec_common.console import run_command

    run_command(run_package)
