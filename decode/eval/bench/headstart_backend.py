"""Runs Headstart's engine as a backend of the benchmark."""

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
    """Generates with an engine, and times its decode steps: the iterations after the whole batch is prefilled."""

    def __init__(self, name: str, engine: Engine, by_stage: bool) -> None:
        self.name = name
        self.engine = engine
        self.stage_timer = StageTimer(engine.runner) if by_stage else None
        self.reset_step_timings()

    def reset_step_timings(self) -> None:
        """Resets the step timings, as after a warm-up."""
        self.num_steps = 0
        self.seconds = defaultdict[str, float](float)

    @property
    def step_seconds(self) -> float | None:
        return self.seconds["step"] / self.num_steps if self.num_steps else None

    @property
    def stage_seconds(self) -> dict[str, float] | None:
        return {stage: self.seconds[stage] / self.num_steps for stage in STAGES} if self.num_steps else None

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Reply]:
        return self.generate_each(prompts, [params] * len(prompts))

    def generate_each(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> list[Reply]:
        """Takes parameters for each prompt. The time to compile a constraint counts towards the first token."""
        engine = self.engine
        start = perf_counter()
        requests = list(map(engine.request, prompts, params))
        first_token_seconds: dict[Request, float] = {}
        last_token_seconds: dict[Request, float] = {}
        for request in requests:
            engine.submit(request)
        while engine.busy:
            # With overlap, the last iteration only waits for a spare step. No request is running, so it is not timed.
            is_decode_step = len(first_token_seconds) == len(requests) and bool(engine.scheduler.running)
            updated = self._timed_step() if is_decode_step else engine.step()
            for request in updated:
                if request.error:
                    raise request.error
                last_token_seconds[request] = perf_counter() - start
                first_token_seconds.setdefault(request, last_token_seconds[request])
        return [
            Reply(
                length=len(request.reply),
                first_token_seconds=first_token_seconds[request],
                seconds=last_token_seconds[request],
                text=request.text,
                tokens=request.reply,
                acceptance=request.acceptance,
            )
            for request in requests
        ]

    def _timed_step(self) -> list[Request]:
        start = perf_counter()
        with self.stage_timer.adding_to(self.seconds) if self.stage_timer else nullcontext():
            updated = self.engine.step()
        self.seconds["step"] += perf_counter() - start
        if updated:  # With overlap, the first iteration only launches a step.
            self.num_steps += 1
        return updated
