"""Defines the Prometheus metrics. No label takes its value from a client."""

from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from decode.core.request import Request
from decode.engine.engine import Engine
from decode.engine.engine_thread import EngineThread
from decode.engine.outputs import RequestOutput
from decode.llm import loaded_heads

PREFIX = "headstart"
LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
TOKEN_BUCKETS_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)


class HeadInfo(Collector):
    """Reports the heads that are loaded when it is scraped."""

    def __init__(self, engine_thread: EngineThread) -> None:
        self.engine_thread = engine_thread

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(f"{PREFIX}_head_info", "The head that is drafting.", labels=["path", "weights_hash"])
        for identity in dict.fromkeys(loaded_heads(self.engine_thread.engine.drafter)):
            family.add_metric(identity, 1)
        yield family


class Metrics:
    """Counts a request when it ends, and reads gauges when they are scraped, so that a decode step pays nothing."""

    def __init__(self, engine_thread: EngineThread) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.engine_thread = engine_thread
        self._add_gauges()
        self.registry.register(HeadInfo(engine_thread))

        self.preemptions_seen = 0
        self.preemptions = self.counter("preemptions", "Times that a reply was preempted to free KV cache pages.")
        self.errors = self.counter("errors", "Errors sent to clients.", "status")
        self.replies = self.counter("replies", "Replies that have ended.", "finish_reason")
        self.prompt_tokens = self.counter("prompt_tokens", "Tokens in prompts.")
        self.cached_tokens = self.counter("cached_prompt_tokens", "Prompt tokens that were found in the prefix cache.")
        self.generation_tokens = self.counter("generation_tokens", "Tokens in replies.")
        # These have vLLM's names, so that a dashboard needs only another prefix.
        self.drafts = self.counter("spec_decode_num_drafts", "Drafts that were verified.")
        self.drafted = self.counter("spec_decode_num_draft_tokens", "Draft tokens that were verified.")
        self.accepted = self.counter("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.")
        self.by_position = self.counter(
            "spec_decode_num_accepted_tokens_per_pos", "Accepted draft tokens by depth, from 0.", "position"
        )
        self.by_drafter = self.counter(
            "spec_decode_num_accepted_tokens_by_drafter", "Accepted draft tokens that a drafter proposed.", "drafter"
        )
        self.head_loads = self.counter("head_loads", "Attempts to load a head while serving.", "result")
        for result in ("succeeded", "failed"):  # An alert on a rise needs the series before its first event.
            self.head_loads.labels(result)
        self.first_token = self._histogram("time_to_first_token_seconds", "Time from arrival to the first token.")
        self.duration = self._histogram("request_duration_seconds", "Time from arrival to the end of a request.")
        self.per_token = self._histogram(
            "request_time_per_output_token_seconds",
            "A request's mean time for each token after its first.",
            TOKEN_BUCKETS_SECONDS,
        )

    @property
    def engine(self) -> Engine:
        """Returns the present engine. A server that gains its first head changes to another."""
        return self.engine_thread.engine

    def record(self, output: RequestOutput, arrived_at: float) -> None:
        """Counts a prompt whose replies have all ended."""
        now = monotonic()
        self.duration.observe(now - arrived_at)
        if output.first_token_at is not None:
            self.first_token.observe(output.first_token_at - arrived_at)
            longest_reply = max(len(request.tokens) - request.prompt_length for request in output.requests)
            if longest_reply > 1:
                self.per_token.observe((now - output.first_token_at) / (longest_reply - 1))
        self.preemptions.inc(self.engine.scheduler.preemptions - self.preemptions_seen)
        self.preemptions_seen = self.engine.scheduler.preemptions
        self.prompt_tokens.inc(len(output.prompt_token_ids))
        self.cached_tokens.inc(output.requests[0].num_cached_tokens)
        for request in output.requests:
            self._record_reply(request)

    def _record_reply(self, request: Request) -> None:
        stats = request.acceptance
        self.replies.labels(request.finish_reason).inc()
        self.generation_tokens.inc(len(request.reply))
        self.drafts.inc(stats.drafts)
        self.drafted.inc(stats.drafted)
        self.accepted.inc(stats.accepted)
        drafters = self.engine.drafter.parts
        by_drafter = {0: stats.accepted} if len(drafters) == 1 and stats.drafts else stats.by_drafter
        for index, num_accepted in by_drafter.items():
            self.by_drafter.labels(drafters[index].label).inc(num_accepted)
        # A step that emits n tokens has accepted a draft token at each of the first n - 1 positions.
        for num_emitted, num_steps in stats.steps.items():
            for position in range(num_emitted - 1):
                self.by_position.labels(position).inc(num_steps)

    def _add_gauges(self) -> None:
        def num_running() -> int:
            return len(self.engine.scheduler.running)

        def num_waiting() -> int:
            return max(0, self.engine_thread.load - num_running())

        def num_graphs() -> int:
            graphs = self.engine.graphs
            return len(graphs.captured) if graphs else 0

        self.gauge("requests_running", "Replies in the batch.", num_running)
        self.gauge("requests_waiting", "Replies in the queue.", num_waiting)
        self.gauge("kv_cache_pages", "Pages in the KV cache.", lambda: self.engine.cache.pool.capacity)
        self.gauge("kv_cache_free_pages", "Pages that no request holds.", lambda: self.engine.cache.pool.free)
        self.gauge("draft_size", "Max draft tokens per reply in the latest step.", lambda: self.engine.draft_size - 1)
        self.gauge("cuda_graphs", "Captured CUDA graphs.", num_graphs)
        self.gauge("steps_out_of_memory", "Steps that ran out of memory.", lambda: self.engine.num_steps_out_of_memory)

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(name, description, namespace=PREFIX, registry=self.registry).set_function(read)

    def counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, namespace=PREFIX, registry=self.registry)

    def _histogram(self, name: str, description: str, buckets: Sequence[float] = LATENCY_BUCKETS_SECONDS) -> Histogram:
        return Histogram(name, description, namespace=PREFIX, registry=self.registry, buckets=buckets)
