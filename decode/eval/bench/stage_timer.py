"""Tells the stages of a step apart from outside, by the calls that a runner makes to its drafter and its rule."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any

import torch

from decode.engine.model_runner import ModelRunner

# The last is what the engine does around a step: scheduling, staging and reading results.
STAGES = ("propose", "score", "accept", "commit", "observe", "host")


class StageTimer:
    """Every moment belongs to one stage. It waits for a GPU at each change, and cannot see into a CUDA graph."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.stage, self.since = runner, "host", perf_counter()
        self.seconds = defaultdict[str, float](float)
        devices = {runner.target.device, *runner.target.kv_devices}
        self.gpus = [device for device in devices if device.type == "cuda"]

    @contextmanager
    def watching(self) -> Iterator[None]:
        runner, drafter = self.runner, self.runner.drafter
        with ExitStack() as stack:
            for owner, method, during, after in (
                (runner, "step", "score", None),
                (drafter, "stage", "propose", None),
                (drafter, "propose", "propose", None),
                (runner.verifier, "judge", "accept", "commit"),
                (drafter, "review", "observe", None),
                (drafter, "observe", "observe", None),
            ):
                setattr(owner, method, self._timed(getattr(owner, method), during, after))
                stack.callback(delattr, owner, method)
            yield

    @contextmanager
    def adding_to(self, seconds: defaultdict[str, float]) -> Iterator[None]:
        """What is watched outside it, such as a prompt's pass, is not counted."""
        self._enter("host")
        ignored, self.seconds = self.seconds, seconds
        yield
        self._enter("host")
        self.seconds = ignored

    def _timed(self, method: Any, during: str, after: str | None) -> Any:
        """Without an `after`, the caller's stage goes on."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            before = self.stage
            self._enter(during)
            result = method(*args, **kwargs)
            self._enter(after or before)
            return result

        return timed

    def _enter(self, stage: str) -> None:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        now = perf_counter()
        self.seconds[self.stage] += now - self.since
        self.stage, self.since = stage, now
