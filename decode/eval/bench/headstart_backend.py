"""Our own engine as a contender."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.engine.engine import Engine
from decode.eval.bench.backend import Backend, Reply
from decode.eval.bench.stage_timer import STAGES, StageTimer


class HeadstartBackend(Backend):
    """Also times its steps: the engine's turns once the batch's prompts are all read."""

    def __init__(self, name: str, engine: Engine, by_stage: bool) -> None:
        self.name, self.engine = name, engine
        self.clock = StageTimer(engine.runner) if by_stage else None
        self.forget_steps()

    def forget_steps(self) -> None:
        self.steps, self.seconds = 0, defaultdict[str, float](float)

    @property
    def step_seconds(self) -> float | None:
        return self.seconds["step"] / self.steps if self.steps else None

    @property
    def stage_seconds(self) -> dict[str, float] | None:
        return {stage: self.seconds[stage] / self.steps for stage in STAGES} if self.steps else None

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Reply]:
        engine, start = self.engine, perf_counter()
        requests = [engine.request(prompt, params) for prompt in prompts]
        first: dict[Request, float] = {}
        last: dict[Request, float] = {}
        for request in requests:
            engine.submit(request)
        # With overlap, the last turn only waits for a step that was launched in vain.
        while engine.busy:
            is_step = len(first) == len(requests) and bool(engine.scheduler.running)
            for request in self._step() if is_step else engine.step():
                if request.error:
                    raise request.error
                last[request] = perf_counter() - start
                first.setdefault(request, last[request])
        return [
            Reply(
                length=len(request.reply),
                first_token_seconds=first[request],
                seconds=last[request],
                text=request.text,
                tokens=request.reply,
                acceptance=request.acceptance,
            )
            for request in requests
        ]

    def _step(self) -> list[Request]:
        start = perf_counter()
        with self.clock.adding_to(self.seconds) if self.clock else nullcontext():
            advanced = self.engine.step()
        self.seconds["step"] += perf_counter() - start
        self.steps += bool(advanced)  # with overlap, the first turn only launches one
        return advanced
