"""Gives the command that trains on the 8B recipe, and reads its figures from the files that the run leaves."""

import json
import math
import sys
from collections import defaultdict
from statistics import median

from decode.eval.selftest.full.job import Check, Job, make_check

RECIPE = "eagle3_llama8b.yaml"
CHATS_PER_HELD_OUT_PROMPT = 10
# Each phase of a run ends by writing a file, so the files' times give the phases' times, also of a run that was killed.
LAST_FILES = {
    "loading_seconds": "recipe.yaml",
    "generating_seconds": "data/chats-*",
    "preparing_seconds": "validation.jsonl",
    "training_seconds": "last.ckpt",
    "timing_seconds": "results.json",
}
MEDIAN_METRICS = ("tokens_per_second", "model_flop_use", "time_in_data", "time_in_target")


def fit_command(job: Job) -> list[str]:
    sizes = job.sizes
    return [
        *(sys.executable, "-m", "trainer", "fit"),
        f"--recipe={RECIPE}",
        f"--output={job.run}",
        f"--target.model={job.model}",
        f"--target.dtype={job.dtype}",
        f"--data.path={job.chats}",
        f"--data.chats={sizes.chats}",
        f"--data.max_reply_tokens={sizes.turn_length}",
        f"--validation.prompts={sizes.chats // CHATS_PER_HELD_OUT_PROMPT}",
        f"--validation.max_tokens={sizes.turn_length}",
        "--validation.times=2",
        "--validation.timed_prompts=1",
        *sizes.recipe_changes,
    ]


def training_checks(job: Job) -> list[Check]:
    started = job.run / "started.txt"
    if not started.exists():
        return []
    return [_phases(job, started.stat().st_mtime), _steps(job)]


def _phases(job: Job, start: float) -> Check:
    figures: dict[str, float | None] = {}
    for phase, pattern in LAST_FILES.items():
        times = [path.stat().st_mtime for path in job.run.glob(pattern)]
        if not times:
            return make_check("phases", figures, f"{phase.removesuffix('_seconds')} did not finish")
        figures[phase] = max(times) - start
        start = max(times)
    return make_check("phases", figures)


def _steps(job: Job) -> Check:
    path = job.run / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # A killed run may leave half a line.
    curves = defaultdict(list)
    last_step = 0
    for line in lines:
        last_step, values = json.loads(line)
        for key, value in values.items():
            curves[key].append(value)
    losses = curves["train/loss"]
    if not losses:
        return make_check("steps", {}, "no step was logged")
    figures = {"steps": last_step, **{key: median(curves[f"train/{key}"]) for key in MEDIAN_METRICS}}
    figures["peak_memory_gib"] = max(curves["train/peak_memory_gib"])
    if not all(map(math.isfinite, losses)) or any(curves["train/skipped_steps"]):
        return make_check("steps", figures, "a loss or a gradient was not finite, or a gradient was 0")
    return make_check("steps", figures | {"first_loss": losses[0], "last_loss": losses[-1]})
