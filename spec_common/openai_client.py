"""What all clients of an OpenAI-compatible server share: its address, its key, and errors that keep the key secret."""

import os
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from spec_common.errors import InputError, require


def api_root(url: str, option: str) -> str:
    """No message here repeats the URL, which may hold a secret."""
    require(
        "@" not in url and "?" not in url,
        f"{option} has credentials or a query in it, which would be saved and logged. "
        "Remove them, and put the key in OPENAI_API_KEY.",
    )
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}/v1"
    raise InputError(f"{option} is not an HTTP URL. Write it like http://localhost:8000/v1.")


def api_key() -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    # The HTTP library would quote a header that it cannot send.
    require(key.isascii() and key.isprintable(), "OPENAI_API_KEY has odd characters. Set it again.")
    return key


def quote(said: Any, key: str) -> str:
    """A server's message. The key goes before the text is shortened, so that no part of it is left."""
    for field in ("error", "message", "detail"):
        said = said.get(field) or said if isinstance(said, dict) else said
    text = str(said).replace(key, "***") if key else str(said)
    return (text.strip() or "no message").splitlines()[0][:200]
