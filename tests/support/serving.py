"""A server on a free local port."""

from contextlib import contextmanager
from threading import Thread

from benchmarks.serve_load import KEY, MODEL
from decode.cli.serve import listen
from decode.server.config import Settings
from decode.server.launch import Listener
from tests.support.gate import PATIENCE

BATCH, QUEUE, BODY_BYTES = 4, 2, 40_000
LOGPROB_TOKENS = 100


@contextmanager
def serving(llm, **options):
    """The address, and the server."""
    listener = Listener(
        llm.engine_thread, Settings(MODEL, KEY, BODY_BYTES, QUEUE, max_logprob_tokens=LOGPROB_TOKENS, **options)
    )
    with listen("127.0.0.1", 0) as sock:
        thread = Thread(target=listener.run, args=([sock],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{sock.getsockname()[1]}", listener
        finally:
            listener.should_exit = True
            thread.join(PATIENCE)
