"""Leaves layers of a transformers model out, for self-speculative drafting."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class SkippedLayer(nn.Module):
    """Takes a layer's place, passes its input on, and calls no attention function."""

    def __init__(self, layer: nn.Module, extra_outputs: int | None) -> None:
        """`extra_outputs` is how many values follow the hidden states, in a family whose layers return a tuple."""
        super().__init__()
        self.layer = layer
        self.extra_outputs = extra_outputs

    def __getattr__(self, name: str) -> Any:
        """A model may read a layer's attributes, such as its type of attention, before it calls the layer."""
        layer = self._modules["layer"]
        return layer if name == "layer" else getattr(layer, name)

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        if self.extra_outputs is None:
            return hidden_states
        return hidden_states, *[None] * self.extra_outputs


@contextmanager
def skipping_layers(layers: nn.ModuleList, indices: Iterable[int], extra_outputs: int | None) -> Iterator[None]:
    """The skipped layers keep their places, since some families choose a layer's RoPE or window by its index."""
    originals = {index: layers[index] for index in indices}
    try:
        for index, layer in originals.items():
            layers[index] = SkippedLayer(layer, extra_outputs)
        yield
    finally:
        for index, layer in originals.items():
            layers[index] = layer
