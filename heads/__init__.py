"""Draft heads: plain modules that know nothing of Lightning, caches or trees."""

from heads.base import Attend, Head, HeadConfig, ParallelHead, SequentialHead, TargetSpec
from heads.registry import HEADS, build_head

__all__ = ["HEADS", "Attend", "Head", "HeadConfig", "ParallelHead", "SequentialHead", "TargetSpec", "build_head"]
