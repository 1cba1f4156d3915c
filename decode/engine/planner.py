"""Turns a scheduled step into a `StepPlan`. This is the last code that reads a `Request` before the step runs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from decode.core.packing import Packing
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import int_table, int_vector
from decode.core.tree import MAX_DEPTH
from decode.drafters.base import DraftRequests
from decode.engine.draft_size.policy import DraftSizePolicy
from decode.engine.runner.model_runner import ModelRunner
from decode.engine.runner.prompt_logprobs import PromptLogprobsPlan
from decode.engine.runner.step_output import PendingStep
from decode.engine.runner.step_plan import (
    CatchUp,
    EncoderPrompt,
    ProposePlan,
    RequestTable,
    StepPlan,
    TokenRuns,
    VerifyPlan,
)
from decode.engine.scheduling.scheduler import Scheduler
from decode.engine.token_budget import ScheduledStep, TokenBudget
from decode.sampling.logits_processors import build_logits_processors
from decode.sampling.sampler import Sampler


class Span(NamedTuple):
    """Names some of a request's tokens, by their positions."""

    request: Request
    start: int
    end: int


def padding_request(row: int, num_tokens: int = 1, params: SamplingParams | None = None) -> Request:
    """Makes a request without pages, which therefore writes only to the spare one. No real request may have `row`."""
    request = Request([0] * (1 + num_tokens), params or SamplingParams(), None, {0}, room=MAX_DEPTH + num_tokens)
    request.row = row
    # With no entry before its root, an encoder-decoder would attend to nothing.
    request.num_computed_tokens = request.num_drafter_tokens = request.encoder_len = 1
    return request


class StepPlanner:
    """Changes neither the requests' places nor the scheduler, so that a step that fails can be planned again."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, policy: DraftSizePolicy, tokens: TokenBudget) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.policy = policy
        self.token_budget = tokens
        self._padding = padding_request(runner.padding_row)

    def plan(self, step: ScheduledStep, pending: PendingStep | None = None) -> StepPlan:
        """`pending` is the step before this one, if the host has not read its results yet."""
        requests = step.requests
        chunks = [_next_span(request, length) for request, length in step.chunks.items()]
        roots = [_next_span(request, 1) for request in step.decoding]
        is_drafting = step.num_draft_tokens > 0
        propose = self._propose_plan(step, roots, pending) if is_drafting else None
        running = self.scheduler.running
        return StepPlan(
            page_updates=self.scheduler.page_updates(),
            encoder_prompts=[
                EncoderPrompt(int_vector([request.row]), int_vector(request.tokens[: request.encoder_len]))
                for request in running
                if request.encoder_len and not request.num_mapped_pages
            ],
            catch_ups=self._catch_ups(requests) if is_drafting and self.runner.drafter_feed.is_buffered else [],
            requests=self._request_table(chunks + roots, pending),
            chunks=_token_runs(chunks) if chunks else None,
            propose=propose,
            budget=self.policy.budget(step) if is_drafting else None,
            verify=self._verify_plan(requests),
            prompt_logprobs=PromptLogprobsPlan.of(step),
            extends_drafter=is_drafting or not self.runner.drafter_feed.is_buffered,
            state_saves=self.scheduler.state_saves(step.chunks),
        )

    def _propose_plan(self, step: ScheduledStep, roots: list[Span], pending: PendingStep | None) -> ProposePlan:
        runner = self.runner
        graph_batch_size = runner.graphs and runner.graphs.drafter.size_for(len(roots))
        for_graph = bool(graph_batch_size)
        padded = roots + [_next_span(self._padding, 1)] * ((graph_batch_size or len(roots)) - len(roots))
        needs_draft_probs = runner.verifier.needs_draft_probs
        # A sampled draft may not be cut by its own probabilities, so it is drafted at the size that all can have.
        is_cut = not needs_draft_probs and self.token_budget.may_cut_drafts
        draft_size = self.policy.tree_size(len(roots), step.draft_size) if is_cut else step.draft_size

        real_requests = [request for request in step.decoding if request.row != runner.padding_row]
        runner.stages.enter("propose")
        draft_inputs = runner.drafter.prepare_inputs(
            DraftRequests(real_requests, len(padded), draft_size, needs_draft_probs, for_graph)
        )
        runner.stages.enter("host")
        return ProposePlan(
            requests=self._request_table(padded, pending, for_graph),
            sampler=Sampler.of([span.request for span in padded], for_graph),
            draft_size=draft_size,
            min_node_probability=self.policy.min_node_probability(len(roots)),
            needs_draft_probs=needs_draft_probs,
            draft_inputs=draft_inputs,
        )

    def _verify_plan(self, requests: Sequence[Request]) -> VerifyPlan:
        num_logprobs = [request.params.logprobs for request in requests if request.params.logprobs is not None]
        return VerifyPlan(
            sampler=Sampler.of(requests),
            max_lengths=int_vector([request.max_length for request in requests]),
            stop_ids=int_table([list(request.stop_ids) for request in requests], fill=-1),
            verifier_inputs=self.runner.verifier.prepare_inputs(requests),
            logits_processors=build_logits_processors(requests),
            num_logprobs=max(num_logprobs, default=None),
        )

    def _request_table(
        self, spans: Sequence[Span], pending: PendingStep | None, for_graph: bool = False
    ) -> RequestTable:
        requests = [span.request for span in spans]
        is_stale = None
        if self.runner.latest_tokens:  # It is there when nothing is pending too, so that one graph serves both cases.
            is_stale = torch.tensor([pending is not None and request in pending.emitting for request in requests])
        ahead = self.scheduler.num_lookahead_slots - 1 + (pending.max_tokens if pending else 0)
        return RequestTable(
            rows=int_vector([request.row for request in requests]),
            encoder_lens=int_vector([request.encoder_len for request in requests]),
            context_lens=int_vector([span.start for span in spans]),
            # The pending step may be sampling this token. The device then puts it in.
            last_token_ids=int_vector([_token_at(span.request, span.start, default=0) for span in spans]),
            is_stale=is_stale,
            max_context=None if for_graph else max(span.end + span.request.num_added_slots for span in spans) + ahead,
        )

    def _catch_ups(self, requests: Sequence[Request]) -> list[CatchUp]:
        max_tokens = min(self.token_budget.max_num_tokens, self.token_budget.row_limit)
        passes = _in_passes(self.scheduler.missed_by_drafter(requests), max_tokens)
        return [CatchUp(self._request_table(spans, None), _token_runs(spans)) for spans in passes]


def _next_span(request: Request, length: int) -> Span:
    return Span(request, request.num_computed_tokens, request.num_computed_tokens + length)


def _token_at(request: Request, position: int, default: int) -> int:
    return request.tokens[position] if position < len(request.tokens) else default


def _token_runs(spans: Sequence[Span]) -> TokenRuns:
    tokens: list[int] = []
    next_tokens: list[int] = []
    for request, start, end in spans:
        tokens += request.tokens[start:end]
        next_tokens += request.tokens[start + 1 : end]
        next_tokens.append(_token_at(request, end, default=-1))
    lengths = tuple(span.end - span.start for span in spans)
    return TokenRuns(Packing.on_host(lengths, max(lengths)), int_vector(tokens), int_vector(next_tokens))


def _in_passes(positions: Mapping[Request, range], max_tokens: int) -> Iterator[list[Span]]:
    """Cuts the requests' runs of positions, in order, into passes of at most `max_tokens`."""
    spans: list[Span] = []
    room = max_tokens
    for request, run in positions.items():
        start = run.start
        while start < run.stop:
            end = min(run.stop, start + room)
            spans.append(Span(request, start, end))
            room -= end - start
            start = end
            if not room:
                yield spans
                spans = []
                room = max_tokens
    if spans:
        yield spans
