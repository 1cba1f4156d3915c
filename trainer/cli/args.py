"""Defines every flag of the trainer's commands. It imports no library, so that --help answers at once."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter, _SubParsersAction
from pathlib import Path

COMMANDS = ("fit", "learn", "data", "export")
KEYS = Path(__file__).with_name("help.txt")  # `make keys` writes it from the recipe's dataclasses.
LEARN_KEYS = Path(__file__).with_name("learn_help.txt")
ENGINE_FORMATS = ("vllm", "sglang", "trtllm", "speculators", "gguf", "transformers")
EXPORT_FORMATS = (*ENGINE_FORMATS, "eagle", "medusa", "hydra", "headstart")
MULTI_HEAD_HELP = """\
A recipe file may build on another, named by its key `base`, and may list several heads under `heads`, as
compare_smollm135m.yaml does. Then --heads.NAME.train.lr sets a key for one, --heads.NAME null drops one,
and --heads.NAME.base RECIPE adds one.
"""


def build_parser() -> ArgumentParser:
    """Builds the parser of `python -m trainer`."""
    parser = ArgumentParser(prog="python -m trainer", description="Train draft heads.")
    add_commands(parser.add_subparsers(required=True, dest="command", metavar="COMMAND"))
    return parser


def add_commands(commands: _SubParsersAction) -> None:
    """Adds a subparser for each of `COMMANDS`."""
    _add_fit(commands)
    _add_learn(commands)
    _add_data(commands)
    _add_export(commands)


def _add_recipe_command(
    commands: _SubParsersAction, name: str, summary: str, usage: str, epilog: str
) -> ArgumentParser:
    """Adds a command that takes a recipe. Its unknown flags are overrides of recipe keys."""
    command = commands.add_parser(
        name,
        help=summary,
        usage=f"%(prog)s --recipe NAME_OR_PATH {usage} [--KEY VALUE]",
        epilog=epilog.replace("%", "%%"),
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_argument("--recipe", required=True, help="a YAML file, or the name of a shipped recipe")
    return command


def _add_fit(commands: _SubParsersAction) -> None:
    command = _add_recipe_command(
        commands,
        "fit",
        summary="train a head, or several, from a recipe",
        usage="[--output DIR] [--minutes N] [--resume] [--dry-run]",
        epilog=f"{MULTI_HEAD_HELP}\n{KEYS.read_text(encoding='utf-8')}",
    )
    add = command.add_argument
    add("--output", type=Path, help="the run's folder (default: runs/ and the recipe's name)")
    add("--resume", action="store_true", help="continue the folder's run, or extend it with more epochs or rows")
    add("--dry-run", action="store_true", help="check the run and say what it needs; fail if it will not fit")
    add("--gpu-gib", type=float, help="with --dry-run, plan for GPUs with this much memory, not for this machine's")
    add("--nodes", type=int, help="with --dry-run, plan for this many nodes, each with parallel.ranks ranks")


def _add_learn(commands: _SubParsersAction) -> None:
    command = commands.add_parser(
        "learn",
        help="keep training a head on a server's recording, and publish each clear gain",
        usage="%(prog)s --from RECORDING --output RUN [--recipe NAME_OR_PATH] [--KEY VALUE]",
        epilog=LEARN_KEYS.read_text(encoding="utf-8").replace("%", "%%"),
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = command.add_argument
    add("--from", dest="recording", type=Path, required=True, help="the folder that `serve --record` writes")
    add("--output", type=Path, required=True, metavar="RUN", help="the learner's folder, from which it also resumes")
    add("--recipe", help="a YAML file, or the name of a shipped recipe (default: base/learn.yaml)")


def _add_data(commands: _SubParsersAction) -> None:
    command = _add_recipe_command(
        commands,
        "data",
        summary="show a recipe's data as training will see it",
        usage="[--json]",
        epilog="It takes every key that `fit --help` lists, such as --data.path FILE.",
    )
    add = command.add_argument
    add("--json", action="store_true", help="print every sample as a line with input_ids, loss_mask and held_out")


def _add_export(commands: _SubParsersAction) -> None:
    command = commands.add_parser("export", help="convert a head for another engine")
    add = command.add_argument
    add("head", metavar="RUN_OR_HEAD", help="a run's folder, or a head in any format: a folder or a Hub name")
    add("--to", type=Path, required=True, metavar="DIR", help="a new folder, or an earlier export to replace")
    add(
        "--format",
        default="vllm",
        choices=EXPORT_FORMATS,
        help="an engine, the layout of a method's authors, or headstart for our own (default: %(default)s)",
    )
    add("--model", help="the target, for a published head that does not name it, or a target that has moved")
    add("--revision", help="the branch, tag or commit of --model on the Hub (default: main)")
    add("--push", metavar="OWNER/NAME", help="also upload it to this Hub repository, which is made private if new")
