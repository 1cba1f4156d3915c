"""Lists every kind of head under the name that recipes and saved heads use."""

from collections.abc import Callable

from heads.base import Head, HeadConfig
from heads.models import dflash, draft_model, eagle, eagle3, hydra, medusa, mtp
from heads.spec import TargetSpec

HEADS: dict[str, tuple[type[HeadConfig], Callable[..., Head]]] = {
    "medusa": (medusa.MedusaConfig, medusa.Medusa),
    "hydra": (hydra.HydraConfig, hydra.Hydra),
    "eagle": (eagle.EagleConfig, eagle.Eagle),
    "eagle3": (eagle3.Eagle3Config, eagle3.Eagle3),
    "mtp": (mtp.MTPConfig, mtp.MTP),
    "dflash": (dflash.DFlashConfig, dflash.DFlash),
    "draft_model": (draft_model.DraftModelConfig, draft_model.DraftModel),
}


def build_head(config: HeadConfig, target: TargetSpec) -> Head:
    return HEADS[config.kind][1](config, target)
