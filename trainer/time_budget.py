"""Fits a run into the recipe's `minutes`: it sizes the data, and then the steps, each from a short measurement.

A *pilot* is a first, small set of chats whose generation is timed. Both choices are stored in the run's folder,
so a resumed run repeats them and does not depend on the clock.
"""

import json
import math
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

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
from trainer.distributed.zero_config import layer_sharding, zero_config
from trainer.run_dir import RunDir, recipe_checksum
from trainer.training.forecast import GENERATION_SHARE
from trainer.training.module import HeadModule
from trainer.training.timers import TARGET

FORMAT_VERSION = 1
# A full batch generates faster than a small pilot. So one is timed too, if the budget covers this many of them.
MIN_BATCHES_FOR_SECOND_PILOT = 8
TRIAL_SHARE = 0.03  # of the time for training goes to trial steps
MIN_TRIAL_STEPS = 3  # The first is not counted, since it also compiles kernels and allocates memory.
MAX_TRIAL_STEPS = 30


class Pilot(NamedTuple):
    new_chats: float  # how many of its chats had to be generated, and were not in the run's folder already
    max_chats: float  # how many such chats the hidden-state cache has room for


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

    def choose_chats(self, run_pilot: Callable[[int], Pilot], max_chats: float) -> int:
        """Returns how many chats fit the time for generating. `run_pilot` prepares a given number of chats."""
        if "chats" not in self.plan:
            training_seconds = (1 - GENERATION_SHARE) * self.seconds_left
            chats = self._affordable_chats(run_pilot, max_chats, training_seconds)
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

    def _affordable_chats(self, run_pilot: Callable[[int], Pilot], max_chats: float, training_seconds: float) -> int:
        recipe = self.recipe
        full_batch = _whole_shards(recipe.data.batch_size * self.ranks.num_groups)
        size = _whole_shards(max(SHARD_CHATS * self.ranks.num_groups, 2 * recipe.validation.prompts))
        kept = 0  # A larger sample of chats includes a smaller one, whose replies are kept.
        while True:
            pilot_chats = int(min(kept + size, max_chats))
            before = self.seconds_left
            pilot = run_pilot(pilot_chats)
            after = self.seconds_left
            if pilot_chats == max_chats:
                return pilot_chats
            kept = pilot_chats
            if pilot.new_chats < size / 2:  # An interrupted run left most of it, so its time says little.
                size += SHARD_CHATS
                continue
            affordable = kept + pilot.new_chats / (before - after) * (after - training_seconds)
            chats = int(max(pilot_chats, min(affordable, pilot.max_chats, max_chats)))
            if size >= full_batch or chats < MIN_BATCHES_FOR_SECOND_PILOT * full_batch:
                if pilot.max_chats < min(affordable, max_chats):
                    log.print(
                        "The time allows more chats than the hidden-state cache has room for. "
                        "To train on more, raise train.feature_cache_gib or free some disk space."
                    )
                return chats
            size = full_batch

    def _time_steps(self, module: HeadModule, samples: Samples, epoch: list[Step]) -> tuple[float, float]:
        """Trains copies of the heads, and returns the seconds of a step.

        The second result is the further seconds that a step spends in the target until the hidden states are cached.
        """
        device = module.target.device
        trial = HeadModule(deepcopy(module.heads), module.recipes, module.hidden_states, Ranks(device=device), 1)
        zero = zero_config(self.recipe, self.ranks.count)
        sharding = layer_sharding(zero)
        if sharding:
            trial.shard_large_layers(self.ranks, sharding)
        trial.to(device)
        trial.optimizer.gradient_scales = dict.fromkeys(trial.heads, 1.0)
        trial.optimizer.share_of_peak = 0.0
        strides = {recipe.train.anchor_stride for recipe in module.recipes.values()}
        per_rank = math.ceil(self.recipe.train.accumulate / self.ranks.count)

        def take(step: Step) -> None:
            for batch in rank_batches([step], 0, samples, strides, self.ranks, per_rank):
                trial.losses(move_data_to_device(batch, device)).sum().backward()
            if zero is None:  # The whole state of a sharded optimizer might not fit one rank.
                trial.optimizer.step()
            trial.optimizer.zero_grad()

        allowed = TRIAL_SHARE * self.seconds_left
        totals: list[float] = []
        in_target: list[float] = []
        for step in cycle(epoch):
            target_before = trial.stopwatch.seconds[TARGET]
            totals.append(seconds(partial(take, step), device))
            in_target.append(trial.stopwatch.seconds[TARGET] - target_before)
            spent = max(self.ranks.gather(sum(totals)))  # A step may take collectives, so all ranks stop together.
            if len(totals) >= MAX_TRIAL_STEPS or (len(totals) >= MIN_TRIAL_STEPS and spent > allowed):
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
            # A run that has trained has had its recipe checked. A later release's new keys would change this checksum.
            if self.run.checkpoints() or stored["recipe"] == self.header["recipe"]:
                return {key: stored[key] for key in ("chats", "training_seconds", "steps") if key in stored}
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            pass
        require(
            not self.run.checkpoints(),
            f"{path} is missing or damaged. It held this run's numbers of chats and steps. "
            "Restore it, or choose another --output.",
        )
        return {}


def _whole_shards(chats: int) -> int:
    return math.ceil(chats / SHARD_CHATS) * SHARD_CHATS
