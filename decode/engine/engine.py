"""The host's share of decoding: requests come and go, and each turn reads some prompts and takes one step."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from decode.core.host_memory import host_memory
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import AsyncCopy
from decode.core.tree import MAX_DEPTH
from decode.drafters.base import Drafter
from decode.engine.cuda_graphs import CudaGraphConfig, graphs_for
from decode.engine.draft_size.cost_model import PassCost
from decode.engine.draft_size.policy import AdaptiveDraftSize, DraftSizePolicy
from decode.engine.draft_size.pruning import CostAwarePruning
from decode.engine.model_runner import ModelRunner
from decode.engine.overlap import StepExecutor
from decode.engine.scheduler import Scheduler, next_chunk
from decode.engine.step_output import PendingStep, by_request
from decode.kv_cache.cache import KvCacheConfig
from decode.model.target import Target
from decode.verify.base import Verifier
from spec_common.errors import InputError, require

# A CPU is already at full speed on a short chunk, and the twin's square mask makes long ones dearer.
CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 288, 4096


class DraftTooLong(InputError):
    """Refuses one request, and not the batch that it came in."""


class NonFiniteLogits(InputError):
    """Ends a request for which the target's logits held NaN or +inf, or were all -inf."""


class Engine:
    """One thread drives it. Only `request` may be called from others."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        cache_config: KvCacheConfig | None = None,
        max_batch_size: int = 32,
        max_seq_len: int | None = None,
        *,
        max_num_tokens: int | None = None,  # the most prompt tokens that are read between two steps
        verifier: Verifier | None = None,
        adaptive: bool = False,  # whether the draft shrinks where it does not pay
        draft_limit: Callable[[int], int] | None = None,  # the most draft tokens for a batch size
        overlap: bool = False,  # whether a step is launched before the last one's results are read
        graphs: bool | CudaGraphConfig = True,  # whether steps on CUDA are replayed from graphs
        runner: Callable[[Target, Drafter, Verifier, DraftSizePolicy], ModelRunner] = ModelRunner,
    ) -> None:
        self.target, self.drafter, self.verifier = target, drafter or Drafter(), verifier or Verifier()
        config, size, on_cpu = cache_config or KvCacheConfig(), self.drafter.size, target.device.type == "cpu"
        self.max_seq_len = min(max_seq_len or target.max_positions, target.max_positions)
        self.max_num_tokens = max_num_tokens or (CPU_PREFILL_TOKENS if on_cpu else GPU_PREFILL_TOKENS)
        limit = partial(_most_tokens, self.drafter, draft_limit)
        self.overlap = overlap and not self.verifier.needs_tokens
        self.graphs = graphs_for(target, graphs, max_batch_size)
        adapting = CostAwarePruning if on_cpu and not (self.graphs or self.overlap) else AdaptiveDraftSize
        self.draft_size_policy = (
            adapting(size, PassCost.of(target), limit) if adaptive and size > 1 else DraftSizePolicy(size, limit)
        )
        limited_by = host_memory().limited_by if on_cpu else None
        self._memory_advice = f" The memory of this process is capped by {limited_by}." if limited_by else ""
        self.runner = runner(target, self.drafter, self.verifier, self.draft_size_policy)
        self.cache = self.runner.allocate(config, max_batch_size, self.max_seq_len, adaptive or bool(draft_limit))
        self.scheduler = Scheduler(
            self.cache, max_batch_size, self.drafter.num_lookahead_slots, config.enable_block_reuse
        )
        self.executor = StepExecutor(self.runner, self.graphs, self.overlap)
        self.pending_step: PendingStep | None = None
        self.draft_size = 1  # of the latest step
        self._advanced: dict[Request, None] = {}

    def request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        """Refuses what could never run, so that nothing fails once decoding has begun."""
        source, start = self.target.source, self.target.reply_start
        source.check_prompt(prompt, self.max_seq_len - len(start))
        params.check(source.config.vocab_size)
        if (offered := len(params.draft_tokens or ())) > self.drafter.max_request_draft_tokens:
            raise DraftTooLong(
                f"The draft has {offered} tokens, and this engine takes {self.drafter.max_request_draft_tokens}. To take up "
                f"to {MAX_DEPTH}, use a UserProvidedDecodingConfig and set its max_draft_len "
                "(--drafter external --draft-depth)."
            )
        request = Request([*prompt, *start], params, source.tokenizer, self.target.eos_ids, self.max_seq_len)
        request.encoder_len = len(prompt) if start else 0
        needed, held = request.max_length + self.drafter.num_lookahead_slots, self._cache_tokens
        require(
            needed <= held,
            f"The prompt, reply and draft may take {needed} tokens, and the KV cache holds {held}. "
            f"Lower max_tokens, or give KvCacheConfig more room.{self._memory_advice}",
        )
        return request

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have."""
        return min(self.max_seq_len, self._cache_tokens - self.drafter.num_lookahead_slots) - len(
            self.target.reply_start
        )

    @property
    def _cache_tokens(self) -> int:
        return self.cache.pool.capacity * self.cache.page_size

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self.pending_step)

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Ends a request where it stands, and frees its pages. One that has ended stays as it is."""
        if not request.finish_reason:
            request.finish_reason = "cancelled"
        if request in self.scheduler.waiting:
            self.scheduler.waiting.remove(request)
            self.drafter.release(request)
        elif request.pages:
            self._release(request)

    def step(self) -> list[Request]:
        """One turn. Returns the requests that gained tokens or ended. One that failed has its `error` set."""
        self._advanced = {}
        self.scheduler.admit()
        self._encode_prompts()
        self._prefill()
        self._decode()
        return list(self._advanced)

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields a request each time that it gains tokens; the last time, it has a `finish_reason`.

        `requests` is read only as places come free, so it may be long, and lazy. If the target's logits for a
        request are not finite, this raises `NonFiniteLogits` and cancels the rest. With `advance`, the rest go on.
        """
        queue, scheduler = iter(requests), self.scheduler
        assert not self.busy, "an engine does one run at a time"
        try:
            while True:
                while len(scheduler.waiting) < len(scheduler.free_rows) and (request := next(queue, None)):
                    self.submit(request)
                if not self.busy:
                    return
                advanced = self.step()
                yield from (request for request in advanced if not isinstance(request.error, NonFiniteLogits))
                for request in advanced:
                    if isinstance(request.error, NonFiniteLogits):
                        raise request.error
        finally:
            self.pending_step = None
            for request in [*scheduler.waiting, *scheduler.running]:
                self.cancel(request)

    def complete(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request once, when it has finished. It raises as `run` does."""
        return (request for request in self.run(requests) if request.finish_reason)

    def _encode_prompts(self) -> None:
        """An encoder reads each prompt whole, and has a budget of its own."""
        budget, runner = self.max_num_tokens, self.runner
        for request in self.scheduler.running:
            if budget > 0 and request.num_computed_tokens < request.encoder_len:
                runner.encode(request, for_drafter=False)
                request.num_computed_tokens, budget = request.encoder_len, budget - request.encoder_len
                if not runner.hidden_state_buffer:
                    runner.encode(request, for_drafter=True)

    def _prefill(self) -> None:
        """Up to `max_num_tokens`, so that a long prompt does not hold up the replies under way."""
        runner = self.runner
        budget, readable = (
            self.max_num_tokens,
            [r for r in self.scheduler.running if r.num_computed_tokens >= r.encoder_len],
        )
        # What is left of the budget is not worth a pass, unless a prompt fits in it.
        while (chunk := next_chunk(readable, _num_uncomputed_tokens, self.max_num_tokens))[0] and chunk[1] <= budget:
            requests, width = chunk[0][: budget // chunk[1]], chunk[1]
            budget -= len(requests) * width
            verified = runner.prefill(requests, width)
            assert verified.top_logits is not None
            span = AsyncCopy(runner.device).end(verified.tokens, verified.top_logits, *(verified.logprobs or ()))
            _, (tokens, top_logits, *logprobs) = span.wait()
            results = zip(requests, tokens, top_logits, by_request(logprobs), strict=False)
            for request, first, (top_logit,), its_logprobs in results:
                request.num_computed_tokens += min(width, _num_uncomputed_tokens(request))
                if request.num_computed_tokens == len(request.tokens):
                    if math.isfinite(top_logit):
                        request.emit(first, its_logprobs)
                    else:
                        request.fail(self._non_finite_logits(request))
                    self._advanced[request] = None
                self._settle(request, observed=not runner.hidden_state_buffer)
            readable = [request for request in readable if not request.finish_reason]

    def _decode(self) -> None:
        requests = self._decoding()
        if all(request in self._advanced for request in requests):  # first tokens alone do not wait for a step
            return self._land()
        size = self.draft_size_policy.choose(len(requests))
        if self.pending_step and not self._runs_ahead(requests, size):
            self._land()
            requests = self._decoding()
        while not self.pending_step and not self.scheduler.grow(requests):
            self.scheduler.preempt()
            requests = self._decoding()
        if not requests:
            return
        if size > 1 and self.runner.hidden_state_buffer:
            self._catch_up(requests)

        launched, self.draft_size = self.executor.launch(requests, size, self.pending_step), size
        self._land()
        self.pending_step = launched
        if not self.overlap:
            self._land()

    def _decoding(self) -> list[Request]:
        return [request for request in self.scheduler.running if not _num_uncomputed_tokens(request)]

    def _runs_ahead(self, requests: list[Request], size: int) -> bool:
        """Whether the next step can be launched without the results of the one in flight. If so, it has its pages."""
        assert self.pending_step
        if size > 1 and (
            self.drafter.needs_tokens or (self.runner.hidden_state_buffer and self.pending_step.draft_size == 1)
        ):
            return False
        if any(request.params.penalizes for request in requests):  # penalties are staged from the tokens
            return False
        return self.scheduler.grow(requests, ahead=self.pending_step.most_tokens)

    def _catch_up(self, requests: list[Request]) -> None:
        if not any(map(_unobserved, requests)):
            return
        span = AsyncCopy(self.runner.device)
        for request in requests:
            if request.num_drafter_tokens < request.encoder_len:
                self.runner.encode(request, for_drafter=True)
                request.num_drafter_tokens = request.encoder_len
        while (chunk := next_chunk(requests, _unobserved, self.max_num_tokens))[0]:
            self.runner.catch_up(*chunk)
            for request in chunk[0]:
                request.num_drafter_tokens += min(chunk[1], _unobserved(request))
        self.draft_size_policy.charge(span.end().wait()[0])

    def _land(self) -> None:
        pending_step, self.pending_step = self.pending_step, None
        if pending_step is None:
            return
        seconds, outcomes = pending_step.wait()
        if not pending_step.captured:  # its time is mostly the capture's
            self.draft_size_policy.record(pending_step.draft_size, seconds, [outcome.ranks for outcome in outcomes])
        for outcome in outcomes:
            request = outcome.request
            if not request.pages:  # it ended, or was cancelled, after the launch
                continue
            if not request.finish_reason:  # a user's drafter may have failed it
                emitted = request.emit(outcome.tokens, outcome.logprobs)
                request.num_computed_tokens += emitted
                if emitted:
                    request.acceptance.count(emitted, outcome.drafted)
                if outcome.broken and not request.finish_reason:
                    request.fail(self._non_finite_logits(request))
            self._advanced[request] = None
            self._settle(request, observed=pending_step.draft_size > 1 or not self.runner.hidden_state_buffer)

    def _non_finite_logits(self, request: Request) -> NonFiniteLogits:
        if self.target.dtype == torch.float16:
            advice = "The model probably overflows in float16. Set dtype to bfloat16 or float32."
        else:
            advice = "Its weights may be damaged or badly quantised. Download or convert them again."
        return NonFiniteLogits(
            f"The logits of {self.target.source.name} are not finite (NaN or infinity) at token "
            f"{len(request.reply) + 1} of a reply, so no token can be chosen. {advice}"
        )

    def _settle(self, request: Request, observed: bool) -> None:
        if observed:
            request.num_drafter_tokens = request.num_computed_tokens
        self.scheduler.publish(request)
        if request.finish_reason:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.scheduler.release(request)
        self.drafter.release(request)


def _most_tokens(drafter: Drafter, limit: Callable[[int], int] | None, batch_size: int) -> int:
    most = drafter.size_for(batch_size) - 1
    return min(most, limit(batch_size)) if limit else most


def _num_uncomputed_tokens(request: Request) -> int:
    return request.context_length - request.num_computed_tokens


def _unobserved(request: Request) -> int:
    return request.num_computed_tokens - request.num_drafter_tokens
