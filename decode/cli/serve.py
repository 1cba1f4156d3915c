"""`python -m decode serve`: all that can be refused before the weights load."""

import gc
import ipaddress
import os
import socket
from argparse import Namespace
from collections.abc import Callable

from decode.constants import KEY_VARIABLE
from decode.llm import LLM
from decode.server.config import Settings
from spec_common.console import log
from spec_common.errors import InputError, require


def serve(make_llm: Callable[[], LLM], args: Namespace) -> None:
    name = args.model if args.served_model_name is None else args.served_model_name
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    settings = Settings(name, key, args.max_body_bytes, args.max_queue, args.drain_seconds, args.max_logprob_tokens)
    try:
        from decode.server.launch import Listener
    except ModuleNotFoundError as error:
        raise InputError(
            f"The server needs {error.name}. Run `pip install fastapi uvicorn prometheus-client`."
        ) from error

    with listen(args.host, args.port) as sock:
        host, port = sock.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            log.print(f"Anyone who can reach {host} can use this server. Set {KEY_VARIABLE} to require a key.")
        with make_llm() as llm:
            listener = Listener(llm.engine_thread, settings)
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
