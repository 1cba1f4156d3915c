"""Runs the routes under uvicorn, and ends them in good order."""

import asyncio
import signal
import socket

import uvicorn

from decode.engine.engine_thread import EngineThread
from decode.server.app import Service
from decode.server.config import Settings
from spec_common.console import log

# Longer than clients and load balancers keep an idle connection, or one of theirs would meet a closed one.
KEEP_ALIVE_SECONDS = 75
FAREWELL_SECONDS = 3  # after the drain, for the errors to reach their clients


class Listener(uvicorn.Server):
    def __init__(self, engine_thread: EngineThread, settings: Settings) -> None:
        self.engine_thread, self.drain_seconds = engine_thread, settings.drain_seconds
        config = uvicorn.Config(
            Service(engine_thread, settings).app(),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    def drain_on_sigterm(self) -> None:
        """uvicorn raises the signal again when it has drained, which would otherwise end the process as killed."""
        signal.signal(signal.SIGTERM, self.handle_exit)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn stops accepting, and waits for the answers. Replies that outlast the drain end with an error."""
        if self.engine_thread.load:
            log.print(f"Finishing {self.engine_thread.load} replies, for at most {self.drain_seconds:g} s.")
        asyncio.get_running_loop().call_later(self.drain_seconds, self._cut_short)
        await super().shutdown(sockets)

    def _cut_short(self) -> None:
        self.engine_thread.shutdown()
        asyncio.get_running_loop().call_later(FAREWELL_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        """On clients that have stopped sending, or reading."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
