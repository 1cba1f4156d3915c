"""Prints how long each phase of a run is expected to take."""

import math
from dataclasses import replace

from spec_common.console import out
from trainer.config.schema import Recipe
from trainer.training.flops import Flops
from trainer.training.forecast import GENERATION_SHARE, Forecast, Rates, Workload

NETWORK_BYTES_PER_SECOND = 50e9  # for each GPU, as with a link of 400 Gbit/s


def within_budget(recipe: Recipe, workload: Workload, flops: Flops, rates: Rates) -> Workload:
    """Cuts the workload to the samples that the recipe's `minutes` leave time to generate."""
    assert recipe.minutes
    forecast = Forecast.of(recipe, workload, flops, rates)
    needed = forecast.prompts + forecast.replies
    allowed = GENERATION_SHARE * 60 * recipe.minutes
    return (
        workload if needed <= allowed else replace(workload, samples=max(1, int(workload.samples * allowed / needed)))
    )


def moving_seconds(recipe: Recipe, workload: Workload, batch_bytes: int, ranks: int) -> float:
    """Returns the time that ZeRO-3 spends on the network, given the bytes that a rank moves for each batch."""
    train = recipe.train
    tokens = (train.epochs or 1) * workload.samples * (workload.prompt_tokens + workload.reply_tokens)
    steps = tokens / (train.batch_tokens * train.accumulate)
    return steps * math.ceil(train.accumulate / ranks) * batch_bytes / NETWORK_BYTES_PER_SECOND


def print_phases(
    recipe: Recipe, workload: Workload, is_measured: bool, flops: Flops, rates: Rates, machine: str, moving: float
) -> None:
    """`moving` is the seconds that ZeRO-3 adds to training. Those of a timed run are within its minutes."""
    forecast = Forecast.of(recipe, workload, flops, rates)
    if recipe.minutes:
        forecast = replace(forecast, training=60 * recipe.minutes - forecast.prompts - forecast.replies)
    phases = {
        "generating prompts": forecast.prompts,
        "generating replies": forecast.replies,
        "training": forecast.training,
        "moving the head's weights and gradients between ranks": 0 if recipe.minutes else moving,
    }
    basis = "as measured in the data" if is_measured else "as guessed from the recipe"
    out.print(
        f"Time on {machine}, roughly, for {workload.samples:,} samples of {workload.prompt_tokens:,} prompt and "
        f"{workload.reply_tokens:,} reply tokens, {basis}:"
    )
    for phase, seconds in phases.items():
        if seconds:
            out.print(f"  {seconds / 3600:6.2f} hours  {phase}")
    if recipe.data.server:
        out.print("  The time that data.server takes to generate is not included.")
