"""Runs the routes under uvicorn, and shuts them down gracefully."""

import asyncio
import logging
import signal
import socket
import time

import uvicorn

from decode.engine.engine_thread import EngineThread
from decode.server.app import Service
from decode.server.config import Settings
from spec_common.console import log

# This is longer than clients and load balancers keep an idle connection, so they never reuse one that we have closed.
KEEP_ALIVE_SECONDS = 75
# After the drain, the errors of the cancelled replies have this long to reach their clients.
ERROR_DELIVERY_SECONDS = 3
# Once a rank has failed, /health says so for this long, and then the server ends.
FAILING_SECONDS = 5


class HttpServer(uvicorn.Server):
    """Extends uvicorn's server with a time limit on draining the replies under way."""

    def __init__(self, engine_thread: EngineThread, settings: Settings) -> None:
        self.engine_thread = engine_thread
        self.drain_seconds = settings.drain_seconds
        self.service = Service(engine_thread, settings)
        self.failed_at: float | None = None
        config = uvicorn.Config(
            self.service.app(),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    def drain_on_sigterm(self) -> None:
        """Lets SIGTERM end the process with status 0. uvicorn raises the signal again once it has drained."""
        signal.signal(signal.SIGTERM, self.handle_exit)

    async def main_loop(self) -> None:
        throughput_log = asyncio.create_task(self.service.throughput.run())
        try:
            await super().main_loop()
        finally:
            throughput_log.cancel()

    async def on_tick(self, counter: int) -> bool:
        """Tells whether the server should end."""
        if self.failed_at is None and (failure := self.engine_thread.rank_failure):
            self.failed_at = time.monotonic()
            logging.getLogger(__name__).error(failure)
        has_failed = self.failed_at is not None and time.monotonic() - self.failed_at >= FAILING_SECONDS
        return await super().on_tick(counter) or has_failed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops accepting, and waits for the responses. Replies that outlast the drain end with an error."""
        if self.engine_thread.load:
            log.print(f"Finishing {self.engine_thread.load} replies, for at most {self.drain_seconds:g} s.")
        asyncio.get_running_loop().call_later(self.drain_seconds, self._cancel_replies)
        await super().shutdown(sockets)

    def _cancel_replies(self) -> None:
        self.engine_thread.shutdown()
        asyncio.get_running_loop().call_later(ERROR_DELIVERY_SECONDS, self._close_connections)

    def _close_connections(self) -> None:
        """Drops the clients that have stopped sending or reading."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
