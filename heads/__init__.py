"""Draft heads: plain modules that know nothing of Lightning, caches or trees."""

from heads.base import Attend, Head, TargetSpec
from heads.eagle3 import Eagle3, Eagle3Config
from heads.registry import HeadConfig, build_head

__all__ = ["Attend", "Eagle3", "Eagle3Config", "Head", "HeadConfig", "TargetSpec", "build_head"]
