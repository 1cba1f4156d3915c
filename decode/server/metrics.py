"""What Prometheus reads. No label takes its value from a client."""

from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from decode.engine.engine_thread import EngineThread
from decode.engine.outputs import RequestOutput

PREFIX = "headstart"
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    """A request is counted when it ends, so that the engine's thread does nothing for them at each step."""

    def __init__(self, engine_thread: EngineThread) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        engine, scheduler, pool = engine_thread.engine, engine_thread.engine.scheduler, engine_thread.engine.cache.pool
        for name, meaning, read in (
            ("requests_running", "Replies in the batch.", lambda: len(scheduler.running)),
            ("requests_waiting", "Replies in the queue.", lambda: max(0, engine_thread.load - len(scheduler.running))),
            ("kv_cache_pages", "Pages in the KV cache.", lambda: pool.capacity),
            ("kv_cache_free_pages", "Pages that no request holds.", lambda: pool.free),
            ("draft_size", "The most draft tokens for a reply in the latest step.", lambda: engine.draft_size - 1),
        ):
            Gauge(name, meaning, namespace=PREFIX, registry=self.registry).set_function(read)

        self.scheduler, self.preemptions_seen = scheduler, 0
        self.preemptions = self._counter("preemptions", "Times that a reply gave up its pages to an older one.")
        self.errors = self._counter("errors", "Errors sent to clients.", "status")
        self.replies = self._counter("replies", "Replies that have ended.", "finish_reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in prompts.")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Prompt tokens that were found in the cache.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens in replies.")
        # vLLM's names, so that a dashboard needs only another prefix.
        self.drafts = self._counter("spec_decode_num_drafts", "Drafts that were verified.")
        self.drafted = self._counter("spec_decode_num_draft_tokens", "Their tokens.")
        self.accepted = self._counter("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.")
        self.by_position = self._counter("spec_decode_num_accepted_tokens_per_pos", "By depth, from 0.", "position")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request's arrival.")
        self.duration = self._histogram("request_duration_seconds", "From a request's arrival to its end.")

    def record(self, output: RequestOutput, arrived_at: float) -> None:
        self.duration.observe(monotonic() - arrived_at)
        if output.first_token_at is not None:
            self.first_token.observe(output.first_token_at - arrived_at)
        self.preemptions.inc(self.scheduler.preemptions - self.preemptions_seen)
        self.preemptions_seen = self.scheduler.preemptions
        self.prompt_tokens.inc(len(output.prompt_token_ids))
        self.cached_tokens.inc(output.requests[0].num_cached_tokens)
        for request in output.requests:
            acceptance = request.acceptance
            self.replies.labels(request.finish_reason).inc()
            self.generation_tokens.inc(len(request.reply))
            self.drafts.inc(acceptance.drafts)
            self.drafted.inc(acceptance.drafted)
            self.accepted.inc(acceptance.accepted)
            for emitted, steps in acceptance.steps.items():
                for position in range(emitted - 1):
                    self.by_position.labels(position).inc(steps)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace=PREFIX, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, namespace=PREFIX, registry=self.registry, buckets=SECONDS)
