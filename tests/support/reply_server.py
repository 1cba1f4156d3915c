"""Runs an OpenAI-compatible server on a free local port, which generates with our engine and fails on demand."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from decode.core.sampling_params import SamplingParams
from tests.support import tiny

DROP, HANG = "drop", "hang"


@dataclass
class Served:
    """Holds the server's options, which may change while it runs. Those about replies do not apply to the probe."""

    target: Any
    models: list | None = None  # by default, the target's name
    key: str | None = None
    token_ids: bool = True
    tokenizer: Any = None  # another than the target's
    refused_fields: tuple = ()
    # One for each request to come: a status, (status, body), (status, body, headers), DROP, or HANG until the end.
    failures: list = field(default_factory=list)
    down_after: int | None = None  # replies, after which every connection is dropped
    together: int = 1  # no reply is sent until this many requests have been open at once

    url: str = ""
    requests: list = field(default_factory=list)  # bodies, the failed ones too
    replies: int = 0
    peak: int = 0

    def __post_init__(self):
        self.open = 0
        self.state = threading.Condition()
        self.engine_lock = threading.Lock()
        self.closed = threading.Event()

    def answer(self, path, authorization, body):
        if self.down:
            return DROP
        if self.key and authorization != f"Bearer {self.key}":
            return 401, {"error": {"message": f"Wrong key: {authorization}"}}
        if path == "/v1/models":
            names = [self.target.source.name] if self.models is None else self.models
            return 200, {"data": [{"id": name} for name in names]}
        if path != "/v1/completions":
            return 404, {"detail": "Not Found"}
        if refused := body.keys() & self.refused_fields:
            return 400, {"message": f"Extra inputs are not permitted: {refused}"}
        if isinstance(body["prompt"], str):
            with self.engine_lock:
                return self._completion(body)
        with self._counted(body) as failure:
            if failure == HANG:
                self.closed.wait()
                return DROP
            if failure:
                return (failure, {"error": {"message": "Told to fail"}}) if isinstance(failure, int) else failure
            with self.engine_lock:
                if self.down:
                    return DROP
                self.replies += 1
                return self._completion(body)

    @property
    def down(self):
        return self.closed.is_set() or (self.down_after is not None and self.replies >= self.down_after)

    @contextmanager
    def _counted(self, body):
        with self.state:
            self.requests.append(body)
            failure = self.failures.pop(0) if self.failures else None
            self.open += 1
            self.peak = max(self.peak, self.open)
            self.state.notify_all()
            self.state.wait_for(lambda: self.peak >= self.together, timeout=10)
        try:
            yield failure
        finally:
            with self.state:
                self.open -= 1

    def _completion(self, body):
        tokenizer, prompt = self.tokenizer or self.target.source.tokenizer, body["prompt"]
        prompt = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        params = SamplingParams(body["max_tokens"], body["temperature"], seed=body["seed"], skip_special_tokens=False)
        [request] = tiny.decode(self.target, None, [prompt], params, max_batch_size=1)
        choice = {"text": request.text, "finish_reason": request.finish_reason}
        if self.token_ids and body.get("return_token_ids"):
            choice |= {"token_ids": request.reply, "prompt_token_ids": prompt}
        elif self.token_ids and body.get("detokenize") is False:
            choice |= {"token_ids": request.reply, "text": ""}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        answer = self.server.served.answer(self.path, self.headers.get("Authorization"), body)
        if answer == DROP:
            return
        status, content, headers = (*answer, {})[:3]
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        with suppress(ConnectionError):  # the client may have left
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    daemon_threads = False  # so that closing waits, and no handler is left using the target


@contextmanager
def serve(target, **options):
    """Yields a `Served`. The target must not decode elsewhere while a request is open."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.served = served = Served(target, url=f"http://127.0.0.1:{server.server_port}", **options)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield served
        finally:
            served.closed.set()
            server.shutdown()
            thread.join()
