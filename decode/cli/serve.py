"""Runs the `serve` command. It checks the settings and binds the port before the weights load."""

import gc
import ipaddress
import json
import logging
import os
import socket
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from decode.cli.learning import Learning
from decode.cli.template_flags import chosen_chat_format
from decode.constants import KEY_VARIABLE, RESPONSE_TEMPLATES
from decode.llm import LLM, loaded_heads
from decode.server.chat.reply_format import ReplyFormat
from decode.server.config import Settings
from spec_common.console import log
from spec_common.errors import InputError, require

LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")


def run(make_llm: Callable[[], LLM], args: Namespace, learning: Learning) -> None:
    """Serves until SIGTERM or Ctrl-C. SIGHUP reads the head again."""
    name = args.model if args.served_model_name is None else args.served_model_name
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    settings = Settings(
        served_model_name=name,
        api_key=key,
        max_body_bytes=args.max_body_bytes,
        max_queue=args.max_queue,
        drain_seconds=args.drain_seconds,
        max_logprob_tokens=args.max_logprob_tokens,
        response_template=_response_template(args.response_template),
    )
    try:
        from decode.server.head_reload import reloading_on_sighup
        from decode.server.launch import HttpServer
    except ModuleNotFoundError as error:
        raise InputError(
            f"The server needs {error.name}. Run `pip install fastapi uvicorn prometheus-client`."
        ) from error

    _configure_logging(args.log_level)
    with listen(args.host, args.port) as sock:
        host, port = sock.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            log.print(f"Anyone who can reach {host} can use this server. Set {KEY_VARIABLE} to require a key.")
        with learning.claiming_folder(), make_llm() as llm:
            source = llm.engine_thread.engine.target.source
            source.chat = chosen_chat_format(args, source)
            server = HttpServer(llm.engine_thread, settings)
            server.drain_on_sigterm()
            # A full garbage collection would otherwise walk every object of the libraries, while every client waits.
            gc.freeze()
            url_host = f"[{host}]" if ":" in host else host
            for identity in loaded_heads(llm.engine_thread.engine.drafter):
                logging.getLogger(__name__).info("The head is %s, whose weights have the hash %s.", *identity)
            try:
                with reloading_on_sighup(llm.load_head, server.service.metrics), learning.running(llm, server.service):
                    log.print(f"Serving {name} at http://{url_host}:{port}/v1")
                    server.run([sock])
            finally:
                gc.unfreeze()
            if failure := llm.engine_thread.rank_failure:
                raise InputError(failure)


def _response_template(choice: str | None) -> str | dict[str, Any] | None:
    """Returns the name that --response-template gives, or what its file holds."""
    if choice is None or choice in RESPONSE_TEMPLATES:
        return choice
    advice = f"Give one of {', '.join(RESPONSE_TEMPLATES)}, or a file with a JSON object."
    try:
        template = json.loads(Path(choice).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"--response-template {choice} cannot be read: {error}. {advice}") from error
    require(isinstance(template, dict), f"--response-template {choice} does not hold an object. {advice}")
    ReplyFormat.of_template(f"--response-template {choice}", template)  # It refuses one that we cannot use.
    return template


def _configure_logging(level: str) -> None:
    """Sets the level of the runtime's log, and puts the time before each of its lines."""
    logger = logging.getLogger("decode")
    logger.setLevel(level.upper())
    for handler in logger.handlers:
        handler.setFormatter(LOG_FORMAT)


def listen(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on this address."""
    require(0 <= port < 2**16, f"--port is {port}. Choose one from 0 to 65535.")
    require(host, "--host is empty. Give 127.0.0.1 for this machine only, or 0.0.0.0 for every network.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        sock = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded gives a TypeError.
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    # Connections inherit this option. Without it, a chunk may wait 40 ms for the client to acknowledge the last one.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
