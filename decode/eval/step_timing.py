"""Times whole decode steps with a head's trees. The trees alternate, so that drift in speed affects them equally."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from decode.core.hardware import seconds
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.base import Drafter
from decode.drafters.head.drafter import HeadDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.engine.warm_up import warm_up
from decode.kv_cache.cache import KvCacheConfig
from decode.model.target import Target
from heads import Head
from spec_common.errors import require

TIMINGS = 9  # of each tree
WARM_UP_ROUNDS = 1  # The first round finds the caches cold.
PREFILL_TOKENS_PER_STEP = 100  # This is a low estimate of how many prompt tokens one iteration prefills.
CACHE = KvCacheConfig(free_gpu_memory_fraction=0.4)  # Two engines share the device.


def step_costs(
    target: Target, head: Head, shapes: Sequence[TreeShape], prompts: Sequence[list[int]], params: SamplingParams
) -> list[float]:
    """Returns the time of a decode step over `prompts` with each tree, as a multiple of a plain decode step's."""
    num_rounds = WARM_UP_ROUNDS + TIMINGS
    # The first requests already take decode steps while the other prompts are prefilled.
    num_early_steps = sum(map(len, prompts)) // PREFILL_TOKENS_PER_STEP
    max_tokens = (num_rounds + num_early_steps) * sum(shape.depth + 1 for shape in shapes)
    params = replace(params, max_tokens=max_tokens, ignore_eos=True)
    drafter = _SwitchableHeadDrafter(head, dict(enumerate(shapes)))
    plain = _StepTimer(target, Drafter(), prompts, params)
    speculative = _StepTimer(target, drafter, prompts, params)
    if speculative.engine.config.warm_up:
        for index in range(1, len(shapes)):
            drafter.shape_index = index
            warm_up(speculative.engine.planner)

    ratios: list[list[float]] = [[] for _ in shapes]
    for _ in range(num_rounds):
        plain_seconds = plain.time_step()
        for index, shape_ratios in enumerate(ratios):
            drafter.shape_index = index
            shape_ratios.append(speculative.time_step() / plain_seconds)
    return [median(shape_ratios[WARM_UP_ROUNDS:]) for shape_ratios in ratios]


class _SwitchableHeadDrafter(HeadDrafter):
    """Drafts the tree that `shape_index` selects, at any batch size."""

    shape_index = 0

    def tree_key_for(self, batch_size: int) -> int:
        return self.shape_index


class _StepTimer:
    """Times the decode steps of an engine in which the whole batch is decoding."""

    def __init__(self, target: Target, drafter: Drafter, prompts: Sequence[list[int]], params: SamplingParams) -> None:
        self.prompts = prompts
        self.params = params
        max_seq_len = max(map(len, prompts)) + params.max_tokens
        config = EngineConfig(kv_cache=CACHE, max_batch_size=len(prompts), max_seq_len=max_seq_len)
        self.engine = Engine(target, drafter, config)
        self.requests: list[Request] = []
        self._start_batch()

    def time_step(self) -> float:
        """Returns the seconds of one decode step."""
        self._raise_request_error()
        # In a model with a short context, a request can reach the end of it before the timings are done.
        if any(request.finish_reason for request in self.requests):
            self._start_batch()
            self._raise_request_error()
        advice = "shorter --questions" if len(self.prompts) == 1 else "smaller --batch-sizes, or shorter --questions"
        require(
            len(self.engine.scheduler.running) == len(self.requests),
            f"A batch of {len(self.prompts)} with prompts of up to {max(map(len, self.prompts))} tokens leaves no room "
            f"to decode in the free memory, or in the model's context of {self.engine.target.max_positions} tokens. "
            f"Choose {advice}.",
        )
        return seconds(self.engine.step, self.engine.target.device)

    def _start_batch(self) -> None:
        """Cancels the current requests, submits the prompts, and runs the engine until all are prefilled."""
        self.engine.discard_pending_step()
        for request in self.requests:
            self.engine.cancel(request)
        self.requests = [self.engine.request(prompt, self.params) for prompt in self.prompts]
        for request in self.requests:
            self.engine.submit(request)
        while self.engine.busy and not all(request.reply for request in self.requests):
            self.engine.step()

    def _raise_request_error(self) -> None:
        for request in self.requests:
            if request.error:
                raise request.error
