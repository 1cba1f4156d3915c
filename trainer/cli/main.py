"""Runs the trainer's commands, which read a recipe file and then apply the overrides on the command line.

torch and Lightning take seconds to import, so each step imports what it needs only once the earlier checks have passed.
"""

import math
import time
from argparse import Namespace

from spec_common.errors import require
from spec_common.recording import Recording
from trainer.cli.args import build_parser
from trainer.config.first_rows import check_first_rows
from trainer.config.recipe_layers import data_section, default_output, read_layers


def main(argv: list[str]) -> None:
    """Runs one command, given the arguments after the program's name."""
    args, overrides = build_parser().parse_known_args(argv)
    commands = {"fit": _fit, "learn": _learn, "data": _data, "export": _export}
    commands[args.command](args, overrides)


def _fit(args: Namespace, overrides: list[str]) -> None:
    started = time.monotonic()
    require(args.dry_run or args.gpu_gib is None, "--gpu-gib only applies to a dry run. Add --dry-run, or remove it.")
    require(args.gpu_gib is None or 0 < args.gpu_gib < math.inf, f"--gpu-gib is {args.gpu_gib}. Set it above 0.")
    require(args.dry_run or args.nodes is None, "--nodes only applies to a dry run. Start nodes with torchrun or srun.")
    require(args.nodes is None or args.nodes > 0, f"--nodes is {args.nodes}. Set it above 0.")
    output = args.output or default_output(args.recipe)
    has_finished = args.resume and (output / "results.json").exists()
    if not has_finished:  # A finished run only shows its results again, and its data may be gone.
        _check_data(args.recipe, overrides)
    from trainer.run_dir import RunDir

    multi_head = RunDir(output).load_recipe(args.recipe, overrides, args.resume)
    if args.dry_run:
        from trainer.dry_run.command import dry_run

        dry_run(multi_head, output, args.gpu_gib, args.resume, args.nodes)
    else:
        from trainer.run import run_to_the_end

        run_to_the_end(multi_head, output, args.resume, started)


def _learn(args: Namespace, overrides: list[str]) -> None:
    recording = Recording(args.recording)
    from trainer.online.command import learn

    learn(recording, args.output, args.recipe, overrides)


def _data(args: Namespace, overrides: list[str]) -> None:
    _check_data(args.recipe, overrides)
    from trainer.config.loader import load_newest_that_fits

    multi_head = load_newest_that_fits(args.recipe, overrides)
    from trainer.cli.show_data import show

    show(multi_head.shared, args.json)


def _export(args: Namespace, overrides: list[str]) -> None:
    require(not overrides, f"export does not take {' '.join(overrides)}. See `headstart export --help`.")
    from trainer import export

    export.run(args)


def _check_data(recipe: str, overrides: list[str]) -> None:
    """Reports bad rows at the start of the data, before torch is imported."""
    data = data_section(read_layers(recipe, overrides))
    if data is not None:
        check_first_rows(data)
