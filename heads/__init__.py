"""Defines the draft heads: plain torch modules that know nothing of Lightning, KV caches or trees.

The names here are imported on first use, so that importing one small module does not load every head.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from heads.base import Head, HeadConfig, ParallelHead, SequentialHead
    from heads.registry import HEADS, build_head
    from heads.spec import Attend, TargetSpec

__all__ = ["HEADS", "Attend", "Head", "HeadConfig", "ParallelHead", "SequentialHead", "TargetSpec", "build_head"]


def __getattr__(name: str) -> Any:
    if name in ("HEADS", "build_head"):
        return getattr(import_module("heads.registry"), name)
    if name in __all__:
        return getattr(import_module("heads.base"), name)
    raise AttributeError(f"module 'heads' has no attribute {name!r}")
