"""Trains draft heads for a frozen target model.

The public names, `fit` and `prepare`, are imported on first use, so that --help does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.api import fit, prepare

__all__ = ["fit", "prepare"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("trainer.api"), name)
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")
