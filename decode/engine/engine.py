"""Runs continuous batching. Each iteration admits requests, and takes one step that both prefills and decodes."""

import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext

from decode.core.hardware import OUT_OF_MEMORY
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import AsyncCopy
from decode.drafters.base import Drafter
from decode.engine.admission import Admission
from decode.engine.config import EngineConfig
from decode.engine.draft_size.budget import DraftOutcome
from decode.engine.draft_size.default import default_policy
from decode.engine.draft_size.policy import DraftSizePolicy
from decode.engine.planner import StepPlanner
from decode.engine.runner.model_runner import ModelRunner
from decode.engine.runner.step_output import PendingStep, RequestStepOutput
from decode.engine.runner.tensor_parallel import default_runner
from decode.engine.scheduling.recurrent_scheduler import RecurrentScheduler
from decode.engine.scheduling.scheduler import Scheduler
from decode.engine.scheduling.window_scheduler import WindowScheduler
from decode.engine.step_guide import RequestGuide
from decode.engine.token_budget import MAX_VERIFY_ROWS, NO_LIMIT, ScheduledStep, TokenBudget
from decode.engine.warm_up import warm_up
from decode.grammar.params import GrammarError
from decode.model.target import Target
from decode.parallel.lifeline import RankFailure
from spec_common.errors import InputError
from spec_kernels.cpu_build import one_thread_if_contended

RunnerFactory = Callable[[Target, Drafter, EngineConfig], ModelRunner]


class NonFiniteLogits(InputError):
    """Ends a request for which the target's logits held NaN or +inf, or were all -inf."""


class RequestOutOfMemory(InputError):
    """Ends a request that ran out of memory in a step that had nothing else."""


# These come from the model or a grammar and not from a caller's drafter, so `Engine.run` raises them.
MODEL_ERRORS = NonFiniteLogits, RequestOutOfMemory, GrammarError


class Engine:
    """One thread drives an engine. Other threads may call only `request`."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        config: EngineConfig | None = None,
        *,
        draft_size_policy: DraftSizePolicy | None = None,  # By default the config chooses it.
        make_runner: RunnerFactory = default_runner,
    ) -> None:
        self.target = target
        self.drafter = drafter or Drafter()
        self.config = config = (config or EngineConfig()).resolve(target, self.drafter)
        assert config.max_seq_len and config.max_num_tokens
        self.max_seq_len = config.max_seq_len
        self.max_num_tokens = config.max_num_tokens
        self.overlap = bool(config.overlap)
        self.draft_size_policy = policy = draft_size_policy or default_policy(target, self.drafter, config)
        max_pass_rows = (target.source.query_scaling_start or NO_LIMIT) - 1
        self.token_budget = TokenBudget(config.max_num_tokens, policy.has_budget, max_pass_rows)
        self.pending_step: PendingStep | None = None
        self.draft_size = 1  # the most nodes that the latest step verified for a request, on average
        self.num_steps_out_of_memory = 0
        self._updated: dict[Request, None] = {}  # an ordered set of the requests that this iteration has changed

        self.runner = make_runner(target, self.drafter, config)
        self._make_graphs()
        self.graphs = self.runner.graphs
        self._allocate_states()
        if config.warm_up:
            self._start_warm()
        else:
            self._allocate_cache(self.runner.pages_that_fit())
        self._admission = Admission(
            target, self.drafter, self.max_seq_len, self.cache.pool.capacity * self.cache.page_size
        )

    def request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        """Builds a request. It refuses one that could never run, so that nothing fails once decoding has begun."""
        return self._admission.request(prompt, params)

    @property
    def context(self) -> int:
        """Returns the most tokens that a prompt and its reply may have together."""
        return self._admission.context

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

    def settle(self) -> list[Request]:
        """Reads a pending step's results without launching another. It returns what `step` does."""
        self._updated = {}
        self._finish_pending_step()
        return list(self._updated)

    def step(self) -> list[Request]:
        """Runs one iteration, and returns the requests that gained tokens or ended. A failed one has an `error`."""
        self._updated = {}
        self.scheduler.admit()
        with one_thread_if_contended() if self.target.device.type == "cpu" else nullcontext():
            step = self._schedule()
            launched = self._launch(step) if step.num_rows else None
        self._finish_pending_step()
        self.pending_step = launched
        if not self.overlap:
            self._finish_pending_step()
        return list(self._updated)

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields a request each time that it gains tokens. The last time, it has a `finish_reason`.

        `requests` is read only as places in the batch come free, so it may be long and lazy. If a request meets one
        of the `MODEL_ERRORS`, this raises it and cancels the rest. With `step`, the rest go on.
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
                yield from (request for request in updated if not isinstance(request.error, MODEL_ERRORS))
                for request in updated:
                    if isinstance(request.error, MODEL_ERRORS):
                        raise request.error
        finally:
            self.discard_pending_step()
            for request in [*scheduler.waiting, *scheduler.running]:
                self.cancel(request)

    def complete(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request once, when it has finished. It raises as `run` does."""
        return (request for request in self.run(requests) if request.finish_reason)

    def free_memory(self) -> None:
        """Frees the KV cache and the graphs for a successor. It can still build requests, but none may be running."""
        self.runner.drop_graphs()
        self._allocate_cache(0)
        self.runner.release_cached_memory()

    def _make_graphs(self) -> None:
        config = self.config
        if config.cuda_graphs is None:
            return
        max_verify_rows = max(size * self.draft_size_policy.max_size(size) for size in range(config.max_batch_size + 1))
        max_rows = self.token_budget.max_rows(config.max_batch_size, max_verify_rows) if self.target.capturable else 0
        self.runner.make_graphs(max_rows)

    def _allocate_states(self) -> None:
        max_batch_size = self.config.max_batch_size
        max_nodes = max_batch_size * self.drafter.size
        if self.token_budget.may_cut_drafts:
            max_nodes = max(max_batch_size, min(max_nodes, MAX_VERIFY_ROWS))
        try:
            self.runner.allocate_states(max_nodes + self.token_budget.prompt_budget(max_nodes))
        except OUT_OF_MEMORY:
            raise InputError(
                f"The recurrent states of {max_batch_size} requests do not fit in memory beside "
                f"{self.target.source.name}. Lower max_batch_size, or max_num_tokens ({self.max_num_tokens})."
            ) from None

    def _start_warm(self) -> None:
        """Gives the KV cache what a warm-up without pages leaves. Graphs hold addresses, so it then warms up again."""
        try:
            self._allocate_cache(0)
            warm_up(self.planner)
            pages = self.runner.pages_that_fit()
            self.runner.drop_graphs()
            self.runner.release_cached_memory()
            self._allocate_cache(pages)
            warm_up(self.planner)
        except OUT_OF_MEMORY:
            raise InputError(
                f"The largest step does not fit in memory beside {self.target.source.name}. Lower max_batch_size "
                f"({self.config.max_batch_size}), max_num_tokens ({self.max_num_tokens}) or free_gpu_memory_fraction."
            ) from None

    def _allocate_cache(self, pages: int) -> None:
        self.runner.allocate_cache(pages)
        self.cache = self.runner.cache
        prefix_caching = self.config.kv_cache.enable_block_reuse
        settings = self.cache, self.config.max_batch_size, self.drafter.num_lookahead_slots, prefix_caching
        states = self.runner.states
        scheduler_class = WindowScheduler if self.cache.window_size else Scheduler
        self.scheduler = RecurrentScheduler(states, *settings) if states else scheduler_class(*settings)
        self.planner = StepPlanner(self.runner, self.scheduler, self.draft_size_policy, self.token_budget)

    def _schedule(self) -> ScheduledStep:
        """Chooses the next step, and reserves its pages. It reads the pending step first if it needs the results."""
        decoding = self._decoding_requests()
        draft_size = self.draft_size_policy.choose(len(decoding)) if decoding else 1
        if self.draft_size_policy.has_budget and all(map(_follows_prediction, decoding)):
            draft_size = 1
        if self.pending_step and not self._reserve_overlapped_step(self.pending_step, decoding, draft_size):
            self._finish_pending_step()
            decoding = self._decoding_requests()
        while not self.pending_step and not self.scheduler.grow(decoding):
            self.scheduler.preempt()
            decoding = self._decoding_requests()
        prefilling = [request for request in self.scheduler.running if request.num_uncomputed_tokens]
        return self.token_budget.schedule(prefilling, decoding, draft_size)

    def _decoding_requests(self) -> list[Request]:
        """Leaves out those that the pending step is sure to end."""
        emitting = self.pending_step.emitting if self.pending_step else {}
        return [
            request
            for request in self.scheduler.running
            if not request.num_uncomputed_tokens
            and not (request in emitting and len(request.tokens) + 1 == request.max_length)
        ]

    def _reserve_overlapped_step(self, pending: PendingStep, requests: list[Request], draft_size: int) -> bool:
        """Reserves pages for a step that starts before `pending` has been read. Returns false if it has to wait."""
        if draft_size > 1 and (self.drafter.needs_tokens or not pending.extends_drafter):
            return False
        return self.scheduler.grow(requests, ahead=pending.max_tokens)

    def _launch(self, step: ScheduledStep) -> PendingStep | None:
        """Gives the device a step. Returns None if that ran out of memory, and then the next one is smaller."""
        timer = AsyncCopy(self.runner.device)
        if self.runner.states:
            self.runner.states.begin_step()
        self.scheduler.slide_windows(step.chunks)
        is_guided = any(request.matcher or request.prediction for request in step.requests)
        guide = RequestGuide(step, self.pending_step, self.planner) if is_guided else None
        try:
            plan = self.planner.plan(step, self.pending_step)
            results = self.runner.step(plan, guide)
            launched = PendingStep(step, plan.extends_drafter, results, timer)
        except OUT_OF_MEMORY as error:
            self._recover_from_out_of_memory(step, guide.num_rows if guide else step.num_rows, error)
            return None
        self.token_budget.record_success()
        self.scheduler.record_launch()
        self.draft_size = step.draft_size
        # A chunk's effect is known without its results, so the next step can go on with it, or share its pages.
        for request in step.requests:
            request.num_computed_tokens += step.chunks.get(request, 0)
            if plan.extends_drafter:
                self.scheduler.record_drafter_caught_up(request)
        for request in step.chunks:
            self.scheduler.publish(request)
        self._release_failed(step.decoding)  # A user's drafter may have failed some.
        return launched

    def _recover_from_out_of_memory(self, step: ScheduledStep, num_rows: int, error: BaseException) -> None:
        """A step that fails has written only past the contexts, so it can be run again in smaller parts."""
        traceback.clear_frames(error.__traceback__)  # The frames hold the step's tensors.
        self.num_steps_out_of_memory += 1
        self.scheduler.record_failed_launch()
        self.token_budget.record_out_of_memory(num_rows)
        self._finish_pending_step()
        if num_rows > 1:
            logging.getLogger(__name__).warning(
                f"A step of {num_rows} rows ran out of memory, so the next ones are smaller. If this recurs, "
                "lower free_gpu_memory_fraction."
            )
        elif not (request := step.requests[0]).finish_reason:
            request.fail(RequestOutOfMemory("This request ran out of memory alone. Lower free_gpu_memory_fraction."))
        self._release_failed(step.requests)
        self.scheduler.restart_damaged(step.requests)

    def _release_failed(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.error and request.pages:
                self._updated[request] = None
                self._release(request)

    def _finish_pending_step(self) -> None:
        pending = self.pending_step
        if pending is None:
            return
        self.pending_step = None
        seconds, catch_up_seconds, outputs = pending.wait()
        if failure := self.runner.rank_failure:  # A GPU finishes a step whose collectives were aborted, with noise.
            raise RankFailure(failure)
        if pending.step.decoding:
            self.draft_size_policy.record_catch_up(catch_up_seconds)
            outcomes = [output.draft for output in outputs if output.draft]
            has_other_work = _has_other_work(pending.step, outcomes)
            self.draft_size_policy.record(pending.step.draft_size, None if has_other_work else seconds, outcomes)
        for request, start, logprobs in pending.prompt_logprobs():
            request.add_prompt_logprobs(start, logprobs)
        for output in outputs:
            request = output.request
            if not request.pages:  # It ended, or was cancelled, after the launch.
                continue
            num_emitted = self._emit(output)
            self._updated[request] = None
            if pending.extends_drafter:
                self.scheduler.record_drafter_caught_up(request)
            self.scheduler.publish(request)
            if request.finish_reason:
                if self._device_stopped_with(output, num_emitted):
                    self.scheduler.publish_reply(request)
                self._release(request)

    def _device_stopped_with(self, output: RequestStepOutput, num_emitted: int) -> bool:
        """Tells whether the device's state for a finished request ends exactly where its reply does."""
        request = output.request
        # With overlap the device has gone on, unless it could see the end for itself.
        has_stopped = not self.overlap or request.finish_reason == "length" or request.tokens[-1] in request.stop_ids
        return has_stopped and num_emitted == len(output.tokens) and not request.error

    def _emit(self, output: RequestStepOutput) -> int:
        """Returns how many of the step's tokens the request took."""
        request = output.request
        num_emitted = request.emit(output.tokens, output.logprobs)
        if output.draft and num_emitted:
            request.num_computed_tokens += num_emitted
            request.acceptance.count(num_emitted, output.draft.num_verified, output.matched_by_drafter)
        if output.has_non_finite_logits and not request.finish_reason:
            request.fail(_grammar_failure(request) or self._non_finite_logits(request))
        return num_emitted

    def _non_finite_logits(self, request: Request) -> NonFiniteLogits:
        return NonFiniteLogits(
            f"The logits of {self.target.source.name} are not finite (NaN or infinity) at token "
            f"{len(request.reply) + 1} of a reply, so no token can be chosen. {self.target.non_finite_advice}"
        )

    def _release(self, request: Request) -> None:
        self.scheduler.release(request)
        request.matcher = request.value_lookup = request.prediction = None  # A caller may keep the output for long.
        self.drafter.release(request)


def _has_other_work(step: ScheduledStep, outcomes: Sequence[DraftOutcome]) -> bool:
    """Tells whether a step's time says little of its draft size's cost: it had prompts, or drafts from elsewhere."""
    if step.chunks:
        return True
    if step.draft_size == 1:
        return any(outcome.num_verified for outcome in outcomes)
    return any(request.prediction for request in step.decoding)


def _follows_prediction(request: Request) -> bool:
    return bool(request.prediction and request.prediction.is_confident)


def _grammar_failure(request: Request) -> GrammarError | None:
    """A grammar that fails allows no token, so the step reports it as logits that are not finite."""
    if not (request.matcher and request.matcher.problem):
        return None
    return GrammarError(
        f"The grammar failed at token {len(request.reply) + 1} of a reply: {request.matcher.problem}. "
        "Correct or simplify it."
    )
