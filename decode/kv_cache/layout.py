"""Describes what each attention layer of a model keeps in the KV cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil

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


@dataclass(frozen=True)
class WindowSize:
    """Says how much of the cache a model's sliding-window layers need, which keep only each request's latest pages."""

    window: int  # the largest of any layer
    reach: int  # how many entries after its context and its chunk a request may write
    pages: int  # enough for a full batch

    @classmethod
    def of(
        cls, layers: Iterable[KVLayer], reach: int, page_size: int, max_batch_size: int, max_num_tokens: int
    ) -> "WindowSize | None":
        """Returns None for a model without such layers."""
        window = max((layer.window or 0 for layer in layers), default=0)
        if not window:
            return None
        # The context and a chunk may each end inside a page.
        per_request = ceil(window / page_size) + ceil(reach / page_size) + 2
        return cls(window, reach, max_batch_size * per_request + ceil(max_num_tokens / page_size))


def layers_of(shape: KVShape | Sequence[KVLayer], device: torch.device) -> Sequence[KVLayer]:
    """A `KVShape` stands for layers that are all alike, as a head's are. They go on `device`."""
    if not isinstance(shape, KVShape):
        return shape
    return [KVLayer(shape.heads, shape.key_width, shape.value_width, device)] * shape.layers


def elements_per_token(layers: Iterable[KVLayer]) -> int:
    return sum(layer.elements_per_token for layer in layers)
