"""`python -m decode serve`: all that can be refused before the weights load."""

import gc
import ipaddress
import os
import socket
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field

from decode.flags import DRAIN_SECONDS, KEY_VARIABLE, MAX_BODY_BYTES, MAX_LOGPROB_TOKENS, MAX_QUEUE
from decode.llm import LLM
from spec_common.console import log
from spec_common.errors import InputError, require


@dataclass
class Settings:
    served_model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = MAX_BODY_BYTES
    max_queue: int = MAX_QUEUE
    drain_seconds: float = DRAIN_SECONDS
    max_logprob_tokens: int = MAX_LOGPROB_TOKENS

    def __post_init__(self) -> None:
        require(self.served_model_name, "--served-model-name is empty. Give a name, or drop the flag.")
        require(
            self.api_key is None or (self.api_key and all("!" <= character <= "~" for character in self.api_key)),
            f"The key in --api-key or {KEY_VARIABLE} is empty, or has spaces or characters beyond ASCII. Set another.",
        )
        require(self.max_body_bytes > 0, f"--max-body-bytes is {self.max_body_bytes}. Set it above 0.")
        require(self.max_queue >= 0, f"--max-queue is {self.max_queue}. Set it to 0 or more.")
        require(self.max_logprob_tokens > 0, f"--max-logprob-tokens is {self.max_logprob_tokens}. Set it above 0.")
        require(0 <= self.drain_seconds <= 86400, f"--drain-seconds is {self.drain_seconds}. Set it from 0 to 86400.")


def serve(make_llm: Callable[[], LLM], args: Namespace) -> None:
    name = args.model if args.served_model_name is None else args.served_model_name
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    settings = Settings(name, key, args.max_body_bytes, args.max_queue, args.drain_seconds, args.max_logprob_tokens)
    try:
        from decode.server.listener import Listener
    except ModuleNotFoundError as error:
        raise InputError(
            f"The server needs {error.name}. Run `pip install fastapi uvicorn prometheus-client`."
        ) from error

    with listen(args.host, args.port) as sock:
        host, port = sock.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            log.print(f"Anyone who can reach {host} can use this server. Set {KEY_VARIABLE} to require a key.")
        with make_llm() as llm:
            listener = Listener(llm.worker, settings)
            listener.drain_on_sigterm()
            # A full collection would otherwise walk all that the libraries hold, while every client waits.
            gc.freeze()
            log.print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            try:
                listener.run([sock])
            finally:
                gc.unfreeze()


def listen(host: str, port: int) -> socket.socket:
    require(0 <= port < 2**16, f"--port is {port}. Choose one from 0 to 65535.")
    require(host, "--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for every network.")
    try:
        sock = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second is a name that cannot be encoded
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    # Connections inherit it. Without it, a chunk may wait 40 ms for the client to acknowledge the last one.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
