"""Logs the server's throughput and acceptance length at intervals, with the replies under way counted in."""

import asyncio
import logging
import operator
from collections.abc import Iterable
from threading import Lock
from time import monotonic
from typing import NamedTuple, Self

from decode.engine.engine_thread import EngineThread
from decode.engine.outputs import RequestOutput

INTERVAL_SECONDS = 10

logger = logging.getLogger(__name__)


class TokenTotals(NamedTuple):
    """Counts the work that the engine has done on some requests."""

    prompt: int = 0  # the tokens of the prompts that have been prefilled
    cached: int = 0
    generated: int = 0
    steps: int = 0  # decode steps, counted once for each reply
    accepted: int = 0

    @classmethod
    def of(cls, outputs: Iterable[RequestOutput]) -> Self:
        """Any thread may call this while the engine runs."""
        prompt = cached = generated = steps = accepted = 0
        for output in outputs:
            if output.first_token_at is None:
                continue
            prompt += len(output.prompt_token_ids)
            cached += output.requests[0].num_cached_tokens
            for request in output.requests:
                generated += len(request.tokens) - request.prompt_length
                # `dict` copies in one operation, so the engine's thread cannot add a key halfway.
                for num_emitted, num_steps in dict(request.acceptance.steps).items():
                    steps += num_steps
                    accepted += (num_emitted - 1) * num_steps
        return cls(prompt, cached, generated, steps, accepted)

    def plus(self, other: "TokenTotals") -> "TokenTotals":
        return TokenTotals(*map(operator.add, self, other))

    def minus(self, other: "TokenTotals") -> "TokenTotals":
        return TokenTotals(*map(operator.sub, self, other))

    @property
    def acceptance_length(self) -> float:
        return 1 + self.accepted / max(self.steps, 1)


class ThroughputLog:
    """Reads the requests' own counts when a line is due, so that a decode step pays nothing."""

    def __init__(self, engine_thread: EngineThread) -> None:
        self.engine_thread = engine_thread
        self.lock = Lock()
        self.under_way: set[RequestOutput] = set()
        self.ended = TokenTotals()
        self.logged = TokenTotals()
        self.logged_at = monotonic()

    def start(self, output: RequestOutput) -> None:
        with self.lock:
            self.under_way.add(output)

    def end(self, output: RequestOutput) -> None:
        with self.lock:
            self.under_way.discard(output)
            self.ended = self.ended.plus(TokenTotals.of([output]))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            self.log()

    def log(self) -> None:
        """Logs the work since the last call. An idle server logs nothing."""
        with self.lock:
            totals = self.ended.plus(TokenTotals.of(self.under_way))
        now = monotonic()
        gained = totals.minus(self.logged)
        seconds = now - self.logged_at
        self.logged = totals
        self.logged_at = now
        load = self.engine_thread.load
        if not load and not any(gained):
            return
        engine = self.engine_thread.engine
        pool = engine.cache.pool
        num_running = len(engine.scheduler.running)
        logger.info(
            "Throughput prompt_tokens_per_second=%.1f generated_tokens_per_second=%.1f acceptance_length=%.2f "
            "running=%d waiting=%d kv_cache_used=%.1f%%",
            gained.prompt / seconds,
            gained.generated / seconds,
            gained.acceptance_length,
            num_running,
            max(0, load - num_running),
            100 * (pool.capacity - pool.free) / max(pool.capacity, 1),  # It has no pages while a head is being added.
        )
