"""Every kind of head, by the name that recipes and saved heads use."""

from typing import TypeAlias

from heads.base import Head, TargetSpec
from heads.eagle3 import Eagle3, Eagle3Config

HEADS = {"eagle3": (Eagle3Config, Eagle3)}
HeadConfig: TypeAlias = Eagle3Config


def build_head(config: HeadConfig, target: TargetSpec) -> Head:
    return HEADS[config.kind][1](config, target)
