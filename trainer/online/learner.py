"""Runs the learner's loop: it reads new requests, trains on them, judges a candidate, and publishes a clear gain."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from statistics import fmean
from typing import Any

from torch import Tensor

from decode.core.stats import SpecDecodeStats
from decode.eval.acceptance import Gain, paired_gain
from decode.eval.replay import Step
from decode.model.target import Target
from heads import Head
from heads.formats.native import SavedHead
from heads.vocabulary import missing_tokens
from spec_common.console import log
from spec_common.errors import InputError
from trainer.config.learn_config import LearnConfig
from trainer.config.schema import Recipe
from trainer.online.folder import LearnerFolder
from trainer.online.follower import Follower
from trainer.online.hidden_state_memory import HiddenStateMemory
from trainer.online.judge import Judge
from trainer.online.pool import RequestPool, count_tokens
from trainer.online.student import Student
from trainer.reporting.logger import MetricsLogger
from trainer.reporting.model_card import Served, record
from trainer.training.loss import taps_needed
from trainer.training.precision import serving_copy

POLL_SECONDS = 0.2
# If no request comes for this long, what has been trained so far is judged without waiting for the round to end.
LULL_SECONDS = 10.0
# Each added token makes the draft slower, so the draft vocabulary grows only while it covers less than this.
WANTED_COVERAGE = 0.99
# A candidate with less than this share of the serving head's acceptance length has diverged.
RUINED_SHARE = 0.9


class Learner:
    """Works in rounds. A round has as much training as `learn.held_out` requests earn, and ends with a judgement."""

    def __init__(
        self,
        target: Target,
        first_head: Head,
        recipe: Recipe,
        config: LearnConfig,
        follower: Follower,
        folder: LearnerFolder,
        logger: MetricsLogger,
    ) -> None:
        self.target = target
        self.first_head = first_head
        self.recipe = recipe
        self.config = config
        self.follower = follower
        self.folder = folder
        self.logger = logger
        self.pool = RequestPool(config, recipe.seed)
        self.memory = HiddenStateMemory(target, taps_needed(first_head, recipe), config.memory_gib * 2**30)
        self.student = Student(first_head, recipe, self.memory, config.average_steps)
        self.steps = 0
        self.num_repeats = 0
        self.rounds = 0  # in this process
        self.round_losses: list[float] = []
        self.round_requests = 0  # how many requests the round's batches have had
        self.last_arrival = time.monotonic()
        self.serving: Head | None = None  # the head to beat; None until a new head has been initialised
        if folder.start.exists():
            self._resume()
        elif recipe.train.warm_start:
            self._begin()

    def run(self) -> None:
        log.print(f"Learning from {self.follower.recording.folder}. The best head will be at {self.folder.head}.")
        while True:
            if not self.work():
                time.sleep(POLL_SECONDS)

    def work(self) -> bool:
        """Reads the new requests, and takes a step or judges a candidate. Returns whether there was work to do."""
        for request in self.follower.new_requests():
            if not self.pool.add(request):
                self._count_repeat()
            self.last_arrival = time.monotonic()
        if self.serving is None:
            if len(self.pool.recent) < min(self.config.held_out, self.config.recent):
                return False
            self._initialise_new_head()
        is_round_full = self.round_requests >= self.config.passes * self.config.held_out
        if self.pool.tokens_due > 0 and not is_round_full:
            self._train()
        elif self.round_losses and (is_round_full or time.monotonic() - self.last_arrival >= LULL_SECONDS):
            self._end_round()
        else:
            return False
        return True

    def _count_repeat(self) -> None:
        self.num_repeats += 1
        if self.num_repeats >= self.config.held_out and self.num_repeats.bit_count() == 1:  # at each power of two
            log.print(f"{self.num_repeats} requests were skipped, as their prompts had come before.")

    def _initialise_new_head(self) -> None:
        target = self.target
        counts = count_tokens([request.tokens for request in self.pool.recent], target.vocab_size)
        self.first_head.start_from(counts, target.embed, target.output_matrix, target.hidden_states_of_one)
        self.student.start_from(self.first_head)
        self._begin()

    def _begin(self) -> None:
        """Makes the first head the one to beat. So with no head, a candidate must beat one that has learnt nothing."""
        self.folder.save_start(self._saved(self.first_head))
        self.serving = self.first_head

    def _resume(self) -> None:
        self.serving = SavedHead.load(self.folder.head).head if self.folder.head.exists() else self.first_head
        checkpoint = self.folder.load_checkpoint()
        if checkpoint is None:
            self.student.start_from(self.serving)
            return
        self.steps = checkpoint["steps"]
        self.student.restore(checkpoint["student"])
        self.follower.restore(checkpoint["follower"])
        self.pool.restore(checkpoint["pool"])
        log.print(f"Resuming after {self.steps} steps on {self.follower.num_read} requests.")

    def _train(self) -> None:
        counts = count_tokens([request.reply for request in self.pool.recent], self.target.vocab_size)
        if not self.round_losses and _coverage(self.student.head, counts) < WANTED_COVERAGE:
            self.student.extend_vocabulary(missing_tokens(self.student.head, counts))
        batch = self.pool.draw_batch(self.recipe.train.batch_tokens)
        self.round_losses.append(self.student.train_on(batch, counts))
        self.round_requests += len(batch)
        self.steps += 1

    def _end_round(self) -> None:
        """Judges the candidate beside the serving head. A clear gain is published, and a clear loss is undone."""
        assert self.serving
        candidate = serving_copy(self.student.average)
        judge = Judge(self.pool.held_out, self.memory)
        tree = self.recipe.tree.shape
        candidate_steps = judge.steps(candidate, tree)
        gain = paired_gain(judge.steps(self.serving, tree), candidate_steps)
        verdict = "It is not clearly better."
        if gain.is_clear and gain.after >= (1 + self.config.min_gain) * gain.before:
            verdict = "It could not be published."
            with _outliving_write_errors():
                verdict = self._publish(candidate, candidate_steps, gain)
        elif gain.after < RUINED_SHARE * gain.before:
            verdict = "Training starts again from the serving head. If this repeats, lower train.lr."
            self.student.start_from(self.serving)
        log.print(
            f"After {self.follower.num_read} requests, a candidate has the acceptance length {gain.after:.3f} "
            f"against {gain.before:.3f}. {verdict}"
        )
        metrics = self._metrics(candidate, gain)
        self.rounds += 1
        self.round_losses = []
        self.round_requests = 0
        with _outliving_write_errors():
            self.folder.save_checkpoint(self._state())
            self.logger.log(metrics, self.steps)

    def _publish(self, candidate: Head, steps: list[Step], gain: Gain) -> str:
        acceptance = SpecDecodeStats.of(step.emitted for step in steps)
        served = Served(self.follower.num_read, len(self.pool.held_out), gain.before)
        training = record(self.recipe, acceptance, self.steps)
        training["recipe"]["learn"] = asdict(self.config)
        training |= {"served": asdict(served), "recordings": [self.recipe.data.path]}
        folder = self.folder.publish(self._saved(candidate, training))
        self.serving = candidate
        return f"It is published in {folder}."

    def _saved(self, head: Head, training: dict[str, Any] | None = None) -> SavedHead:
        return SavedHead(head, self.target.weights_hash, asdict(self.recipe.tree.shape), training=training)

    def _metrics(self, candidate: Head, gain: Gain) -> dict[str, float]:
        counts = count_tokens([request.reply for request in self.pool.held_out], self.target.vocab_size)
        return {
            "learn/requests": self.follower.num_read,
            "learn/distinct_requests": self.pool.num_released + len(self.pool.held_out),
            "learn/candidate_acceptance_length": gain.after,
            "learn/serving_acceptance_length": gain.before,
            "learn/published": float(self.serving is candidate),
            "learn/vocabulary_coverage": _coverage(candidate, counts),
            "learn/draft_vocab_size": len(candidate.d2t),
            "learn/tokens_behind": max(0.0, self.pool.tokens_due),
            "train/loss": fmean(self.round_losses),
        }

    def _state(self) -> dict[str, Any]:
        parts = {"student": self.student.state(), "follower": self.follower.state(), "pool": self.pool.state()}
        return {"steps": self.steps, **parts}


def _coverage(head: Head, token_counts: Tensor) -> float:
    """Returns the share of the counted tokens that the head can draft."""
    return 1 - (token_counts[missing_tokens(head, token_counts)].sum() / token_counts.sum()).item()


@contextmanager
def _outliving_write_errors() -> Iterator[None]:
    """Lets learning go on when the disk is full. The next round writes again."""
    try:
        yield
    except (InputError, OSError) as error:
        log.print(f"Learning goes on, although a write failed. {error}")
