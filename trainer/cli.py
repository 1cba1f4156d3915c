"""`python -m trainer`: a recipe file, then the overrides on the command line."""

import math

from heads.errors import require
from trainer import export
from trainer.flags import build_parser
from trainer.recipe_files import default_output, load_lineup


def main(argv: list[str]) -> None:
    args, overrides = build_parser().parse_known_args(argv)
    if args.command == "export":
        require(not overrides, f"export does not take {' '.join(overrides)}. See `python -m trainer export --help`.")
        export.run(args)
        return
    lineup = load_lineup(args.recipe, overrides)
    # Lightning takes seconds to import, and a typo should not wait for it.
    if args.command == "data":
        from trainer.data.show import show

        show(lineup.shared, args.json)
        return
    require(args.dry_run or args.gpu_gib is None, "--gpu-gib applies to a plan. Add --dry-run, or remove it.")
    require(args.gpu_gib is None or 0 < args.gpu_gib < math.inf, f"--gpu-gib is {args.gpu_gib}. Set it above 0.")
    output = args.output or default_output(args.recipe)
    if args.dry_run:
        from trainer.dry_run import dry_run

        dry_run(lineup, output, args.gpu_gib)
    else:
        from trainer.run import run_to_the_end

        run_to_the_end(lineup, output, args.resume)
