"""Runs every kind of step before the first request, so that serving compiles no kernel and captures no graph.

The steps run on requests without pages, which write only to the spare page. So they also run before the KV cache has
any pages, and show how much memory it must leave.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

from decode.core.prediction import Prediction
from decode.core.request import Request
from decode.core.sampling_params import MAX_LOGPROBS, SamplingParams
from decode.engine.planner import StepPlanner, padding_request
from decode.engine.step_guide import RequestGuide
from decode.engine.token_budget import ScheduledStep

GREEDY = SamplingParams(temperature=0)
SAMPLED = SamplingParams(temperature=1, top_p=0.9)
# These take the most memory: each of them widens or copies the logits of the whole batch.
COSTLIEST = replace(SAMPLED, repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=MAX_LOGPROBS)


def warm_up(planner: StepPlanner) -> None:
    """The largest graphs come first, so that the smaller ones fit in the memory that those have freed."""
    runner = planner.runner
    planner.token_budget.lift_limit()  # Otherwise the larger graphs would be left out.
    steps = _WarmUpSteps(planner)
    with runner.graphs.capturing() if runner.graphs else nullcontext():
        runner.capture_target_graphs()
        for step in chain(steps.of_each_draft(), steps.of_each_prefill()):
            runner.step(planner.plan(step))
    predicted = steps.with_prediction()
    runner.step(planner.plan(predicted), RequestGuide(predicted, None, planner))
    # These come last, because a capture gives torch's unused memory back to the device, where it would count as free.
    for step in steps.largest():
        runner.step(planner.plan(step))


class _WarmUpSteps:
    def __init__(self, planner: StepPlanner) -> None:
        self.policy = planner.policy
        self.token_budget = planner.token_budget
        self.graphs = planner.runner.graphs
        config = planner.runner.config
        assert config.max_seq_len
        self.max_batch_size = config.max_batch_size
        self.max_prompt = config.max_seq_len - 1
        self.request = partial(padding_request, planner.runner.padding_row)

    def of_each_prefill(self) -> Iterator[ScheduledStep]:
        """Yields a prefill of each power of two of tokens."""
        max_rows = self.token_budget.max_num_tokens
        powers_of_two = [2**exponent for exponent in range(max_rows.bit_length())]
        for num_rows in reversed(powers_of_two):
            yield ScheduledStep(self._chunks(num_rows, GREEDY), [], 0)

    def of_each_draft(self) -> Iterator[ScheduledStep]:
        """Yields decode steps with each bucket of batch sizes, each draft size and each kind of sampling."""
        seen = set()
        for batch_size in range(self.max_batch_size, 0, -1):
            bucket = self.graphs and self.graphs.drafter.size_for(batch_size), (batch_size - 1).bit_length()
            for draft_size in reversed(self.policy.sizes_for(batch_size)):
                key = bucket, draft_size, self.policy.tree_size(batch_size, draft_size)
                if key not in seen:
                    seen.add(key)
                    for params in (GREEDY, SAMPLED):
                        yield self.token_budget.schedule([], self._decoding(batch_size, params), draft_size)

    def with_prediction(self) -> ScheduledStep:
        """Returns a step whose draft the host makes. It needs a tree's kernels, even in an engine without a drafter."""
        request = self.request(1, GREEDY)
        request.prediction = Prediction([1, 1])  # 0 would end the reply.
        return ScheduledStep({}, [request], 0)

    def largest(self) -> Iterator[ScheduledStep]:
        """Yields the steps with the most rows of logits, with the most prompt tokens, and with many of both."""
        max_rows = self.token_budget.max_num_tokens
        batch_size = max(range(1, self.max_batch_size + 1), key=lambda size: size * self.policy.max_size(size))
        for params in (GREEDY, COSTLIEST):
            decoding = self._decoding(batch_size, params)
            step = self.token_budget.schedule([], decoding, self.policy.max_size(batch_size))
            num_prompt_tokens = self.token_budget.prompt_budget(step.num_rows)
            yield ScheduledStep(self._chunks(num_prompt_tokens, params), decoding, step.num_draft_tokens)
        yield ScheduledStep(self._chunks(max_rows, COSTLIEST), [], 0)

    def _decoding(self, batch_size: int, params: SamplingParams) -> list[Request]:
        return [self.request(1, params)] * batch_size

    def _chunks(self, num_tokens: int, params: SamplingParams) -> dict[Request, int]:
        """Cuts the tokens into prompts that fit in a context, or takes as many of them as a full batch can have."""
        starts = range(0, num_tokens, self.max_prompt)[: self.max_batch_size]
        lengths = [min(self.max_prompt, num_tokens - start) for start in starts]
        return {self.request(length, params): length for length in lengths}
