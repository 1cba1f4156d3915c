"""`python -m trainer`: a recipe file, then the overrides on the command line."""

import argparse
import math
from pathlib import Path

from heads.errors import require
from trainer import export
from trainer.recipe_files import key_help, load_lineup

LINEUP_HELP = """\
A recipe file may build on another, named by its key `base`, and may list several heads under `heads`, as
compare_smollm135m.yaml does. Then --heads.NAME.train.lr sets a key for one, --heads.NAME null drops one,
and --heads.NAME.base RECIPE adds one.
"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer", description="Train draft heads.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fit_parser = commands.add_parser(
        "fit",
        help="train a head, or several, from a recipe",
        usage="python -m trainer fit --recipe NAME_OR_PATH [--output DIR] [--resume] [--dry-run] [--KEY VALUE]",
        epilog=f"{LINEUP_HELP}\n{key_help()}".replace("%", "%%"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = fit_parser.add_argument
    add("--recipe", required=True, help="a YAML file, or the name of a shipped recipe")
    add("--output", type=Path, help="the run's folder (default: runs/ and the recipe's name)")
    add("--resume", action="store_true", help="go on from the folder's checkpoint, if it has one")
    add("--dry-run", action="store_true", help="load no weights and write nothing: say what the run would need")
    add("--gpu-gib", type=float, help="with --dry-run, plan for GPUs with this much memory, not for this machine's")
    fit_parser.set_defaults(run=run_fit)
    export_parser = commands.add_parser("export", help="write a head for another engine")
    export_parser.set_defaults(run=run_export)
    export.add_arguments(export_parser)
    args, overrides = parser.parse_known_args(argv)
    args.run(args, overrides)


def run_export(args: argparse.Namespace, others: list[str]) -> None:
    require(not others, f"export does not take {' '.join(others)}. See `python -m trainer export --help`.")
    export.run(args)


def run_fit(args: argparse.Namespace, overrides: list[str]) -> None:
    require(args.dry_run or args.gpu_gib is None, "--gpu-gib applies to a plan. Add --dry-run, or remove it.")
    require(args.gpu_gib is None or 0 < args.gpu_gib < math.inf, f"--gpu-gib is {args.gpu_gib}. Set it above 0.")
    lineup, output = load_lineup(args.recipe, overrides), args.output or Path("runs", Path(args.recipe).stem)

    # Lightning takes seconds to import, and a typo should not wait for it.
    if args.dry_run:
        from trainer.dry_run import dry_run

        dry_run(lineup, output, args.gpu_gib)
    else:
        from trainer.fit import fit

        fit(lineup, output, args.resume)
