"""Runs a server on a free local port."""

import json
import socket
from contextlib import contextmanager
from threading import Thread

import httpx
import openai

from benchmarks.serve_load import KEY, MODEL
from decode.cli.serve import listen
from decode.server.config import Settings
from decode.server.launch import HttpServer
from tests.support.gate import PATIENCE

BATCH = 4
QUEUE = 2
BODY_BYTES = 40_000
LOGPROB_TOKENS = 100
CHAT = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True}


def connect(url, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=direct)


@contextmanager
def serving(llm, **options):
    """Serves an LLM from a thread of this process, and yields the address and the server."""
    settings = Settings(
        served_model_name=MODEL,
        api_key=KEY,
        max_body_bytes=BODY_BYTES,
        max_queue=QUEUE,
        max_logprob_tokens=LOGPROB_TOKENS,
        **options,
    )
    server = HttpServer(llm.engine_thread, settings)
    with listen("127.0.0.1", 0) as sock:
        thread = Thread(target=server.run, args=([sock],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{sock.getsockname()[1]}", server
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextmanager
def disconnecting_client(url, body):
    """Sends a completion request, and hangs up at the end of the block."""
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as sock:
        sock.sendall(f"{head}\r\n\r\n{content}".encode())
        yield
