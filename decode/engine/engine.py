"""Runs continuous batching: each iteration admits requests, prefills some prompt tokens and takes one decode step."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

from decode.core.host_memory import host_memory
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import AsyncCopy
from decode.core.tree import MAX_DEPTH
from decode.drafters.base import Drafter
from decode.engine.config import EngineConfig
from decode.engine.cuda_graphs import CudaGraphRunner
from decode.engine.draft_size.cost_model import PassCost
from decode.engine.draft_size.policy import AdaptiveDraftSize, DraftSizePolicy
from decode.engine.draft_size.pruning import CostAwarePruning
from decode.engine.model_runner import ModelRunner
from decode.engine.overlap import StepExecutor
from decode.engine.scheduler import Scheduler, next_chunk
from decode.engine.step_output import PendingStep, RequestStepOutput, logprobs_of_row
from decode.model.target import Target
from spec_common.errors import InputError, require
from spec_kernels.cpu_build import one_thread_if_contended

RunnerFactory = Callable[[Target, Drafter, EngineConfig, DraftSizePolicy], ModelRunner]


class DraftTooLong(InputError):
    """Refuses one request, and not the batch that it came in."""


class NonFiniteLogits(InputError):
    """Ends a request for which the target's logits held NaN or +inf, or were all -inf."""


class Engine:
    """One thread drives an engine. Other threads may call only `request`."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        config: EngineConfig | None = None,
        *,
        draft_size_policy: DraftSizePolicy | None = None,  # By default the config chooses it.
        make_runner: RunnerFactory = ModelRunner,
    ) -> None:
        self.target = target
        self.drafter = drafter or Drafter()
        self.config = config = (config or EngineConfig()).resolve(target, self.drafter)
        assert config.max_seq_len and config.max_num_tokens
        self.max_seq_len = config.max_seq_len
        self.max_num_tokens = config.max_num_tokens
        self.overlap = bool(config.overlap)
        self.graphs = None
        if config.cuda_graphs:
            self.graphs = CudaGraphRunner(target.device, config.cuda_graphs, config.max_batch_size)
        self.draft_size_policy = draft_size_policy or _default_policy(target, self.drafter, config)
        self._memory_limit = host_memory().limited_by if target.device.type == "cpu" else None

        self.runner = make_runner(target, self.drafter, config, self.draft_size_policy)
        self.cache = self.runner.cache
        self.scheduler = Scheduler(
            self.cache, config.max_batch_size, self.drafter.num_lookahead_slots, config.kv_cache.enable_block_reuse
        )
        self.executor = StepExecutor(self.runner, self.graphs, self.overlap)
        self.pending_step: PendingStep | None = None
        self.draft_size = 1  # of the latest step
        self._updated: dict[Request, None] = {}  # an ordered set of the requests that this iteration has changed

    def request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        """Builds a request. It refuses one that could never run, so that nothing fails once decoding has begun."""
        source = self.target.source
        suffix = self.target.prompt_suffix
        source.check_prompt(prompt, self.max_seq_len - len(suffix))
        params.check(source.config.vocab_size)
        num_draft_tokens = len(params.draft_tokens or ())
        if num_draft_tokens > self.drafter.max_request_draft_tokens:
            raise DraftTooLong(
                f"The draft has {num_draft_tokens} tokens, and this engine takes "
                f"{self.drafter.max_request_draft_tokens}. To take up to {MAX_DEPTH}, use a "
                "UserProvidedDecodingConfig and set its max_draft_len (--drafter external --draft-depth)."
            )
        request = Request([*prompt, *suffix], params, source.tokenizer, self.target.eos_ids, self.max_seq_len)
        request.encoder_len = self.target.encoder_len(prompt)

        needed = request.max_length + self.drafter.num_lookahead_slots
        limit_note = f" The memory of this process is capped by {self._memory_limit}." if self._memory_limit else ""
        require(
            needed <= self._cache_tokens,
            f"The prompt, reply and draft may take {needed} tokens, and the KV cache holds {self._cache_tokens}. "
            f"Lower max_tokens, or give KvCacheConfig more room.{limit_note}",
        )
        return request

    @property
    def context(self) -> int:
        """Returns the most tokens that a prompt and its reply may have together."""
        cache_limit = self._cache_tokens - self.drafter.num_lookahead_slots
        return min(self.max_seq_len, cache_limit) - len(self.target.prompt_suffix)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self.pending_step)

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Ends a request where it stands, and frees its pages. A request that has ended stays as it is."""
        if not request.finish_reason:
            request.finish_reason = "cancelled"
        if request in self.scheduler.waiting:
            self.scheduler.waiting.remove(request)
            self.drafter.release(request)
        elif request.pages:
            self._release(request)

    def discard_pending_step(self) -> None:
        """Forgets a step whose results have not been read. Its requests must then be cancelled."""
        self.pending_step = None

    def step(self) -> list[Request]:
        """Runs one iteration, and returns the requests that gained tokens or ended. A failed one has an `error`."""
        self._updated = {}
        self.scheduler.admit()
        with one_thread_if_contended() if self.target.device.type == "cpu" else nullcontext():
            self._prefill()
            self._decode()
        return list(self._updated)

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields a request each time that it gains tokens. The last time, it has a `finish_reason`.

        `requests` is read only as places in the batch come free, so it may be long and lazy. If the target's logits
        for a request are not finite, this raises `NonFiniteLogits` and cancels the rest. With `step`, the rest go on.
        """
        assert not self.busy, "an engine does one run at a time"
        queue = iter(requests)
        scheduler = self.scheduler
        try:
            while True:
                while len(scheduler.waiting) < len(scheduler.free_rows) and (request := next(queue, None)):
                    self.submit(request)
                if not self.busy:
                    return
                updated = self.step()
                yield from (request for request in updated if not isinstance(request.error, NonFiniteLogits))
                for request in updated:
                    if isinstance(request.error, NonFiniteLogits):
                        raise request.error
        finally:
            self.discard_pending_step()
            for request in [*scheduler.waiting, *scheduler.running]:
                self.cancel(request)

    def complete(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request once, when it has finished. It raises as `run` does."""
        return (request for request in self.run(requests) if request.finish_reason)

    @property
    def _cache_tokens(self) -> int:
        return self.cache.pool.capacity * self.cache.page_size

    def _prefill(self) -> None:
        """Prefills up to `max_num_tokens`, so that a long prompt does not hold up the replies under way."""
        budget = self.max_num_tokens
        while True:
            requests, width = next_chunk(self.scheduler.running, _num_uncomputed_tokens, self.max_num_tokens)
            # What is left of the budget is not worth a pass, unless a whole chunk fits in it.
            if not requests or width > budget:
                return
            requests = requests[: budget // width]
            budget -= len(requests) * width
            self._prefill_chunk(requests, width)

    def _prefill_chunk(self, requests: list[Request], width: int) -> None:
        verified = self.runner.prefill(requests, width)
        assert verified.top_logits is not None
        copy = AsyncCopy(self.runner.device).end(verified.tokens, verified.top_logits, *(verified.logprobs or ()))
        _, (tokens, top_logits, *logprobs) = copy.wait()
        for row, request in enumerate(requests):
            request.num_computed_tokens += min(width, _num_uncomputed_tokens(request))
            if request.num_computed_tokens == len(request.tokens):
                if math.isfinite(top_logits[row][0]):
                    request.emit(tokens[row], logprobs_of_row(logprobs, row))
                else:
                    request.fail(self._non_finite_logits(request))
                self._updated[request] = None
            self._after_pass(request, draft_size=1)

    def _decode(self) -> None:
        requests = self._decoding_requests()
        if all(request in self._updated for request in requests):  # First tokens alone do not wait for a step.
            self._finish_pending_step()
            return
        draft_size = self.draft_size_policy.choose(len(requests))
        if self.pending_step and not self._reserve_overlapped_step(self.pending_step, requests, draft_size):
            self._finish_pending_step()
            requests = self._decoding_requests()
        while not self.pending_step and not self.scheduler.grow(requests):
            self.scheduler.preempt()
            requests = self._decoding_requests()
        if not requests:
            return
        if draft_size > 1:
            seconds = self.runner.drafter_feed.catch_up(requests, self.max_num_tokens)
            self.draft_size_policy.record_catch_up(seconds)

        launched = self.executor.launch(requests, draft_size, self.pending_step)
        self.draft_size = draft_size
        self._finish_pending_step()
        self.pending_step = launched
        if not self.overlap:
            self._finish_pending_step()

    def _decoding_requests(self) -> list[Request]:
        return [request for request in self.scheduler.running if not _num_uncomputed_tokens(request)]

    def _reserve_overlapped_step(self, pending: PendingStep, requests: list[Request], draft_size: int) -> bool:
        """Reserves pages for a step that starts before `pending` has been read. Returns false if it has to wait."""
        drafter_is_behind = not self.runner.drafter_feed.keeps_up(pending.draft_size)
        if draft_size > 1 and (self.drafter.needs_tokens or drafter_is_behind):
            return False
        if any(request.params.penalizes for request in requests):  # Penalties are staged from the tokens.
            return False
        return self.scheduler.grow(requests, ahead=pending.max_tokens)

    def _finish_pending_step(self) -> None:
        step = self.pending_step
        if step is None:
            return
        self.pending_step = None
        seconds, outputs = step.wait()
        if not step.was_captured:  # The time of such a step is mostly the capture's.
            self.draft_size_policy.record(step.draft_size, seconds, [output.ranks for output in outputs])
        for output in outputs:
            request = output.request
            if not request.pages:  # It ended, or was cancelled, after the launch.
                continue
            if not request.finish_reason:  # A user's drafter may have failed it.
                self._emit(output)
            self._updated[request] = None
            self._after_pass(request, step.draft_size)

    def _emit(self, output: RequestStepOutput) -> None:
        request = output.request
        num_emitted = request.emit(output.tokens, output.logprobs)
        request.num_computed_tokens += num_emitted
        if num_emitted:
            request.acceptance.count(num_emitted, output.num_draft_tokens)
        if output.has_non_finite_logits and not request.finish_reason:
            request.fail(self._non_finite_logits(request))

    def _non_finite_logits(self, request: Request) -> NonFiniteLogits:
        return NonFiniteLogits(
            f"The logits of {self.target.source.name} are not finite (NaN or infinity) at token "
            f"{len(request.reply) + 1} of a reply, so no token can be chosen. {self.target.non_finite_advice}"
        )

    def _after_pass(self, request: Request, draft_size: int) -> None:
        """Offers a request's full pages to the prefix cache, and releases the request if it has ended."""
        if self.runner.drafter_feed.keeps_up(draft_size):
            request.num_drafter_tokens = request.num_computed_tokens
        self.scheduler.publish(request)
        if request.finish_reason:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.scheduler.release(request)
        self.drafter.release(request)


def _default_policy(target: Target, drafter: Drafter, config: EngineConfig) -> DraftSizePolicy:
    limit = partial(_max_draft_tokens, drafter, config.draft_limit)
    if not config.adaptive_draft or drafter.size == 1:
        return DraftSizePolicy(drafter.size, limit)
    # Pruning reads the draft inside the step, which only an eager step on a CPU can do at no cost.
    if target.device.type == "cpu" and not config.cuda_graphs and not config.overlap:
        return CostAwarePruning(drafter.size, PassCost.of(target), limit)
    return AdaptiveDraftSize(drafter.size, PassCost.of(target), limit)


def _max_draft_tokens(drafter: Drafter, limit: Callable[[int], int] | None, batch_size: int) -> int:
    tokens = drafter.size_for(batch_size) - 1
    return min(tokens, limit(batch_size)) if limit else tokens


def _num_uncomputed_tokens(request: Request) -> int:
    return request.context_length - request.num_computed_tokens
