"""Measures what each of the quick start's choices is worth, and how acceptance grows with the minutes of a run.

python -m benchmarks.levers --output runs/levers --minutes 2 --curve 4 8 60 --plot docs/acceptance_by_minutes.svg

Every run takes the same wall time, and undoes one choice. Its head is replayed on `lever_questions.jsonl`, which a
model wrote for this purpose, so that no benchmark's questions are tuned on. Finished runs are reused.
"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import trainer
from decode import SamplingParams
from decode.drafters.registry import build_drafter, parse_drafter
from decode.eval.acceptance import evaluate
from decode.eval.prompts import read_questions
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from spec_common.console import out, run_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = "eagle3_smollm135m.yaml"
QUESTIONS = Path(__file__).with_name("lever_questions.jsonl")
MAX_TOKENS = 128
# Validation and the final timing would take much of so short a run.
QUICK_VALIDATION = {"validation.prompts": 4, "validation.times": 1, "validation.timed_prompts": 1}
# These overrides undo each lever.
LEVERS: dict[str, dict[str, Any]] = {
    "wide-attention": {"head.attention_heads": None, "head.head_dim": None, "head.rope_theta": None},
    "varied-tasks": {"data.invent": "prompts", "data.max_prompt_tokens": 96},
    "large-vocabulary": {"head.draft_vocab_size": 4096, "loss.vocabulary": None, "train.freeze_output": False},
    "int8-generation": {"data.precision": "exact"},
    "muon-strips": {"train.muon_rows": None},
}


def main(argv: list[str]) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--lever", choices=LEVERS, nargs="*", default=list(LEVERS))
    parser.add_argument("--curve", type=float, nargs="*", default=[], help="further lengths of run, with every lever")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args(argv)

    lengths = sorted({args.minutes, *args.curve})
    runs = {f"{minutes:g}-minutes": {"minutes": minutes} for minutes in lengths}
    runs |= {f"without-{name}": {"minutes": args.minutes} | LEVERS[name] for name in args.lever}
    heads = {
        name: trainer.fit(RECIPE, args.output / name, QUICK_VALIDATION | keys, resume=True)
        for name, keys in runs.items()
    }

    source = ModelCheckpoint(MODEL)
    drafters = {name: build_drafter(parse_drafter(str(head)), source.spec) for name, head in heads.items()}
    rows = evaluate(load_target(source), drafters, read_questions(QUESTIONS), SamplingParams(MAX_TOKENS))
    for row in rows:
        out.print(f"{row['name']:<28}{row['acceptance_length']:.3f}")
    if args.plot:
        _plot(lengths, [row["acceptance_length"] for row in rows[: len(lengths)]], args.plot)


def _plot(minutes: list[float], acceptance_lengths: list[float], path: Path) -> None:
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(minutes, acceptance_lengths, marker="o")
    axes.set(xlabel="Minutes of the whole run", ylabel="Acceptance length", xscale="log")
    axes.set_xticks(minutes, [f"{value:g}" for value in minutes])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    run_command(main)
