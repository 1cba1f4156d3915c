"""Describes what each attention layer of a model keeps in the KV cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from heads.spec import KVShape


@dataclass(frozen=True)
class KVLayer:
    """Describes one call of attention. A model's layers may differ in every field."""

    heads: int
    key_width: int
    value_width: int
    device: torch.device
    window: int | None = None
    shared_from: int | None = None  # the earlier layer whose entries it reads, in place of any of its own

    @property
    def elements_per_token(self) -> int:
        return self.heads * (self.key_width + self.value_width) if self.shared_from is None else 0


def layers_of(shape: KVShape | Sequence[KVLayer], device: torch.device) -> Sequence[KVLayer]:
    """A `KVShape` stands for layers that are all alike, as a head's are. They go on `device`."""
    if not isinstance(shape, KVShape):
        return shape
    return [KVLayer(shape.heads, shape.key_width, shape.value_width, device)] * shape.layers


def elements_per_token(layers: Iterable[KVLayer]) -> int:
    return sum(layer.elements_per_token for layer in layers)
