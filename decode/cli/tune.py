"""Runs the `tune` command, which finds a head's fastest tree for each batch size and saves it beside the head."""

from argparse import Namespace

from rich.table import Table

from decode.core.sampling_params import SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.tuned_trees import save_tuned_trees, tuned_trees
from decode.eval.prompts import read_questions, take_evenly
from decode.eval.tune import tune
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from heads.formats.load import load_head
from heads.formats.native import TUNING, head_folder
from spec_common.atomic_io import check_writable
from spec_common.console import log, print_report
from spec_common.errors import require, require_positive


def run(args: Namespace, source: ModelCheckpoint, params: SamplingParams) -> None:
    require_positive(args, "limit", prefix="--")
    require(min(args.batch_sizes) > 0, f"--batch-sizes has {min(args.batch_sizes)}. Give sizes above 0.")
    folder = head_folder(args.drafter)
    require(
        folder.is_dir(),
        f"{folder} is not a folder. Give a head's folder. For a head on the Hub, run `hf download` first.",
    )
    saved = load_head(folder, source.spec)
    earlier_trees = tuned_trees(folder, source) or {}
    check_writable(folder / TUNING)
    questions = take_evenly(read_questions(args.questions), args.limit)
    prompts = [question.prompt(source) for question in questions]
    for prompt in prompts:
        source.check_prompt(prompt)

    best = tune(load_target(source), saved.head, TreeShape(**saved.tree), prompts, params, args.batch_sizes)
    table = Table("Batch size", "Depth", "Top-k", "Tokens", "Acceptance length", "Step, in plain steps", "Speed-up")
    for batch_size, trial in best.items():
        sizes = (batch_size, trial.shape.depth, trial.shape.top_k, trial.shape.tokens)
        figures = (trial.acceptance_length, trial.cost, trial.speedup)
        table.add_row(*(str(size) for size in sizes), *(f"{figure:.2f}" for figure in figures))
    print_report(table)

    new_trees = {batch_size: trial.shape for batch_size, trial in best.items()}
    path = save_tuned_trees(folder, earlier_trees | new_trees, source)
    log.print(
        f"Saved in {path}. On this device, with this --dtype and --weights, the head now drafts these trees unless "
        "you give another."
    )
