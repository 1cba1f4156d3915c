"""Generates text with speculative decoding: the `LLM` class, its engine, the drafters and the HTTP server.

The public names, which `decode.api` lists, are imported on first use, so that --help does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from decode.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name[0].isupper() or name == "__all__":
        return getattr(import_module("decode.api"), name)
    raise AttributeError(f"module 'decode' has no attribute {name!r}")
