"""Times the stages of a decode step."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from decode.engine.runner.model_runner import ModelRunner, StageListener

# The last stage is what the engine does around a step: scheduling, staging and reading results.
STAGES = ("propose", "score", "accept", "commit", "observe", "host")


class StageTimer(StageListener):
    """Assigns every moment to one stage. It waits for a GPU at each change, and cannot see into a CUDA graph."""

    def __init__(self, runner: ModelRunner) -> None:
        runner.stages = self
        self.stage = "host"
        self.since = perf_counter()
        self.seconds = defaultdict[str, float](float)
        devices = {runner.target.device, *runner.target.kv_devices}
        self.gpus = [device for device in devices if device.type == "cuda"]

    @contextmanager
    def adding_to(self, seconds: defaultdict[str, float]) -> Iterator[None]:
        """Adds the stages inside the block to `seconds`. Those outside it, such as a prefill's, are not counted."""
        self.enter("host")
        uncounted = self.seconds
        self.seconds = seconds
        yield
        self.enter("host")
        self.seconds = uncounted

    def enter(self, stage: str) -> None:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        now = perf_counter()
        self.seconds[self.stage] += now - self.since
        self.stage = stage
        self.since = now
