"""Turns --chat-template and --chat-template-kwargs into the format in which a command renders its chats."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from decode.model.checkpoint import ModelCheckpoint
from decode.model.tokenizer import ChatFormat
from spec_common.errors import InputError, require


def chosen_chat_format(args: Namespace, source: ModelCheckpoint) -> ChatFormat:
    """Returns the model's own format, with whatever the flags change."""
    chat = source.chat
    if args.chat_template is not None:
        chat = ChatFormat(source.name, source.tokenizer, _read_template(args.chat_template))
    chat = chat.with_template_kwargs(_parse_kwargs(args.chat_template_kwargs))
    if args.chat_template is not None:
        chat.text([{"role": "user", "content": "Hi"}])  # This reports a mistake in the file at once.
    return chat


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise InputError(f"--chat-template {path} cannot be read: {error}. Give a Jinja file in UTF-8.") from error
    require("messages" in template, f"--chat-template {path} never reads `messages`. Give a Jinja chat template.")
    return template


def _parse_kwargs(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    problem = f"--chat-template-kwargs is {text!r:.80}. Give a JSON object, such as '{{\"enable_thinking\": false}}'."
    try:
        template_kwargs = json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(problem) from None
    require(isinstance(template_kwargs, dict), problem)
    return template_kwargs
