"""Fits a run into the recipe's `minutes`: it sizes the data, and then the steps, each from a short measurement.

Both choices are stored in the run's folder, so a resumed run repeats them and does not depend on the clock.
"""

import json
import math
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from itertools import cycle
from statistics import fmean
from typing import Any

from lightning.fabric.utilities import move_data_to_device

from decode.core.hardware import seconds
from spec_common.atomic_io import write_json
from spec_common.checksums import verify_json, with_checksum
from spec_common.console import log
from spec_common.errors import InputError, require
from trainer.config.multi_head import MultiHeadConfig
from trainer.data.prepare import SHARD_CHATS
from trainer.data.sampler import Step, rank_batches
from trainer.data.shards import Samples
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir, recipe_checksum
from trainer.training.forecast import GENERATION_SHARE
from trainer.training.module import HeadModule
from trainer.training.timers import TARGET

FORMAT_VERSION = 1
# A full batch generates faster than the first pilot's. It is timed too if the budget covers this many such batches.
MIN_BATCHES_FOR_SECOND_PILOT = 8
TRIAL_SHARE = 0.03  # of the time for training goes to trial steps
MIN_TRIAL_STEPS = 3  # The first is not counted, since it also compiles kernels and allocates memory.
MAX_TRIAL_STEPS = 30


class TimeBudget:
    """Makes or recalls a run's choices. Its methods must be called on all ranks."""

    def __init__(self, multi_head: MultiHeadConfig, run: RunDir, ranks: Ranks, started: float) -> None:
        """`started` is when the command began, by `time.monotonic`."""
        self.recipe = multi_head.shared
        assert self.recipe.minutes
        self.run = run
        self.ranks = ranks
        self.deadline = started + 60 * self.recipe.minutes
        self.header = {"format_version": FORMAT_VERSION, "recipe": recipe_checksum(multi_head.as_dict())}
        self.plan = self._read_plan()
        self.is_resumed = bool(self.plan)
        ranks.gather()  # Every rank has read the plan before rank 0 writes to it.

    @property
    def seconds_left(self) -> float:
        return float(min(self.ranks.gather(self.deadline - time.monotonic())))

    def choose_chats(self, generate: Callable[[int], int], max_chats: float) -> int:
        """Returns how many chats fit the time for generating.

        `generate` prepares that many chats, and returns how many the hidden-state cache would have room for.
        """
        if "chats" not in self.plan:
            training_seconds = (1 - GENERATION_SHARE) * self.seconds_left
            chats = self._affordable_chats(generate, max_chats, training_seconds)
            self._store(chats=chats, training_seconds=training_seconds)
            log.print(f"To end within {self.recipe.minutes:g} minutes, the run takes {chats:,} chats.")
        return int(self.plan["chats"])

    def choose_steps(
        self, module: HeadModule, samples: Samples, epoch: list[Step], reserve: Callable[[], float]
    ) -> int:
        """Returns how many steps fit the time that is left. `reserve` measures the seconds needed beside them."""
        if "steps" not in self.plan:
            reserved = max(self.ranks.gather(reserve()))
            step_seconds, once_seconds = self._time_steps(module, samples, epoch)
            available = self.seconds_left
            if self.is_resumed:  # The clock has started again, and the data took part of the earlier budget.
                available = min(available, self.plan.get("training_seconds", available))
            available -= reserved
            first_epoch_steps = min(len(epoch), available / (step_seconds + once_seconds))
            steps = math.floor((available - first_epoch_steps * once_seconds) / step_seconds)
            if steps < 1:
                log.print(f"{self.recipe.minutes:g} minutes leave no time to train, so the run will take longer.")
                steps = 1
            if self.recipe.train.epochs:
                steps = min(steps, self.recipe.train.epochs * len(epoch))
            self._store(steps=steps)
            log.print(f"The time left allows {steps:,} steps, or {steps / len(epoch):.1f} epochs.")
        return int(self.plan["steps"])

    def _affordable_chats(self, generate: Callable[[int], int], max_chats: float, training_seconds: float) -> int:
        recipe = self.recipe
        keeps_pilot = not recipe.data.sources  # Invented chats begin the same, however many there are.
        smallest = _whole_shards(max(SHARD_CHATS * self.ranks.count, 2 * recipe.validation.prompts))
        full_batch = _whole_shards(recipe.data.batch_size * self.ranks.count)
        chats = 0
        kept = 0
        for size in (smallest, full_batch):
            if chats and (size <= smallest or chats < MIN_BATCHES_FOR_SECOND_PILOT * size):
                break
            pilot = int(min(kept + size, max_chats))
            before = self.seconds_left
            room = generate(pilot)
            after = self.seconds_left
            chats_per_second = (pilot - kept) / (before - after)
            kept = pilot if keeps_pilot else 0
            affordable = kept + int(chats_per_second * (after - training_seconds))
            chats = int(max(pilot, min(affordable, room, max_chats)))
        return chats

    def _time_steps(self, module: HeadModule, samples: Samples, epoch: list[Step]) -> tuple[float, float]:
        """Trains copies of the heads. Returns the seconds of a step, and those that only its first epoch adds."""
        device = module.target.device
        trial = HeadModule(deepcopy(module.heads), module.recipes, module.hidden_states, Ranks(device=device), 1)
        trial.to(device)
        trial.optimizer.gradient_scales = dict.fromkeys(trial.heads, 1.0)
        trial.optimizer.share_of_peak = 0.0
        strides = {recipe.train.anchor_stride for recipe in module.recipes.values()}
        per_rank = math.ceil(self.recipe.train.accumulate / self.ranks.count)

        def take(step: Step) -> None:
            for batch in rank_batches([step], 0, samples, strides, self.ranks, per_rank):
                trial.losses(move_data_to_device(batch, device)).sum().backward()
            trial.optimizer.step()
            trial.optimizer.zero_grad()

        allowed = TRIAL_SHARE * self.seconds_left
        totals: list[float] = []
        in_target: list[float] = []
        for step in cycle(epoch):
            target_before = trial.stopwatch.seconds[TARGET]
            totals.append(seconds(partial(take, step), device))
            in_target.append(trial.stopwatch.seconds[TARGET] - target_before)
            if len(totals) >= MAX_TRIAL_STEPS or (len(totals) >= MIN_TRIAL_STEPS and sum(totals) > allowed):
                break
        total = fmean(totals[1:])
        once = fmean(in_target[1:]) if module.hidden_states.cache else 0.0
        slowest_total, its_once = max(self.ranks.gather([total, once]))
        return slowest_total - its_once, its_once

    def _store(self, **choices: float) -> None:
        self.plan |= choices
        if self.ranks.leads:
            write_json(self.run.plan, with_checksum(self.header | self.plan))

    def _read_plan(self) -> dict[str, float]:
        """Returns the stored choices. Until the run has trained, a plan that is of no use is made again."""
        path = self.run.plan
        try:
            stored: Mapping[str, Any] = json.loads(path.read_bytes())
            verify_json(stored)
            require(
                stored["format_version"] <= FORMAT_VERSION,
                f"{path} was written by a later release. Upgrade Headstart, or choose another --output.",
            )
            if stored["recipe"] == self.header["recipe"]:
                return {key: stored[key] for key in ("chats", "training_seconds", "steps") if key in stored}
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            pass
        require(
            not self.run.checkpoints(),
            f"{path} is missing or damaged, and it held the run's numbers of chats and steps. "
            "Restore it, or choose another --output.",
        )
        return {}


def _whole_shards(chats: int) -> int:
    return math.ceil(chats / SHARD_CHATS) * SHARD_CHATS
