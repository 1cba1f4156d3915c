"""Times whole steps with a head's trees. They take turns, so that a machine that drifts slows them alike."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from decode.core.hardware import seconds
from decode.core.sampling_params import SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.base import Drafter
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.head.tree_builder import TreeBuilder
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.kv_cache.cache import KvCacheConfig
from decode.model.target import Target
from heads import Head
from spec_common.errors import require

TIMINGS = 9  # of each tree


def step_costs(
    target: Target, head: Head, shapes: Sequence[TreeShape], prompts: Sequence[list[int]], params: SamplingParams
) -> list[float]:
    """Of a step over `prompts` with each tree, in plain steps."""
    drafter = _Switching(head, dict(enumerate(shapes)))
    # The first requests already take steps while the others' prompts are read.
    most_tokens = (1 + TIMINGS + sum(map(len, prompts)) // 100) * sum(shape.depth + 1 for shape in shapes)
    plain, drafting = (_Stepper(target, one, prompts, params, most_tokens) for one in (Drafter(), drafter))
    ratios: list[list[float]] = [[] for _ in shapes]
    for _ in range(1 + TIMINGS):  # the first may build kernels and capture graphs
        unit = plain.time_a_step()
        for drafter.chosen, its_ratios in enumerate(ratios):
            its_ratios.append(drafting.time_a_step() / unit)
    return [median(its_ratios[1:]) for its_ratios in ratios]


class _Switching(HeadDrafter):
    chosen = 0

    def tree_builder_for(self, batch_size: int) -> TreeBuilder:
        return self.tree_builders[self.chosen]


class _Stepper:
    """An engine whose whole batch has read its prompts."""

    def __init__(
        self, target: Target, drafter: Drafter, prompts: Sequence[list[int]], params: SamplingParams, most_tokens: int
    ) -> None:
        params = replace(params, max_tokens=most_tokens, ignore_eos=True)
        room, cache_config = max(map(len, prompts)) + most_tokens, KvCacheConfig(free_gpu_memory_fraction=0.4)
        self.engine = Engine(
            target, drafter, EngineConfig(kv_cache=cache_config, max_batch_size=len(prompts), max_seq_len=room)
        )
        self.requests = [self.engine.request(prompt, params) for prompt in prompts]
        for request in self.requests:
            self.engine.submit(request)
        while self.engine.busy and not all(request.reply for request in self.requests):
            self.engine.step()

    def time_a_step(self) -> float:
        for request in self.requests:
            if request.error:
                raise request.error
        require(
            len(self.engine.scheduler.running) == len(self.requests),
            f"A batch of {len(self.requests)} such prompts outgrows the free memory or the model's context. "
            "Choose smaller --batch-sizes, or shorter --questions.",
        )
        return seconds(self.engine.step, self.engine.target.device)
