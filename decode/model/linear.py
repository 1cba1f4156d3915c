"""Faster forward functions for a frozen model's modules. The self-check covers them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers.pytorch_utils import Conv1D

from spec_kernels.inference.layers.linear import Panels, Product, pack_linear

# Sibling projections that read the same input.
MERGED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q", "k", "v"), ("wi_0", "wi_1"))


class SharedProduct:
    """The first sibling that is called computes for all; the others collect their part."""

    def __init__(self, siblings: list[nn.Linear], storage: torch.dtype | None) -> None:
        self.sizes = [sibling.out_features for sibling in siblings]
        weight = torch.cat([sibling.weight for sibling in siblings])
        for sibling, part in zip(siblings, weight.split(self.sizes), strict=True):
            sibling.weight.data = part  # a view, so that the weights are held once
        bias = None if siblings[0].bias is None else torch.cat([sibling.bias for sibling in siblings])
        self.product = pack_linear(weight, bias, storage)
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if index not in self.waiting or self.waiting[index][0] is not x:
            parts = self.product(x).split_with_sizes(self.sizes, dim=-1)
            self.waiting = {i: (x, part) for i, part in enumerate(parts)}
        return self.waiting.pop(index)[1]


@torch.no_grad()
def speed_up(model: nn.Module, storage: torch.dtype | None = None) -> None:
    """Call it last: the packed copies do not follow later changes of weights, dtype or device.

    Each module that it changes gains a `product`, which merged siblings share.
    """
    swaps: dict[nn.Module, tuple[Product, Product]] = {}
    module: Any
    for module in model.modules():
        for names in MERGED:
            siblings: list[Any] = [getattr(module, name, None) for name in names]
            if _can_merge(siblings):
                shared = SharedProduct(siblings, storage)
                swaps.update({linear: (partial(shared.part, i), shared.product) for i, linear in enumerate(siblings)})
        if module not in swaps and (is_plain(module) or is_plain(module, Conv1D)):
            product = pack_linear(module.weight.T if type(module) is Conv1D else module.weight, module.bias, storage)
            swaps[module] = product, product
    for module, (forward, product) in swaps.items():
        setattr(module, _forward_name(module), forward)
        module.product = product


def bytes_read(*models: nn.Module) -> int:
    """Of weights, by a pass through all their modules. A table of embeddings is only looked up."""
    sizes: dict[int, int] = {}
    for module in (module for model in models for module in model.modules() if not isinstance(module, nn.Embedding)):
        product = getattr(module, "product", None)
        weights = [product.panels] if isinstance(product, Panels) else module.parameters(recurse=False)
        sizes |= {id(weight): weight.nbytes for weight in weights}
    return sum(sizes.values())


def is_plain(module: Any, kind: Any = nn.Linear) -> bool:
    """Whether a module just multiplies by its `weight`. Quantisers change its class, its weight or its `forward`."""
    weight = getattr(module, "weight", None)
    if type(module) is not kind or weight is None or is_traceable_wrapper_subclass(weight):
        return False
    stock = getattr(getattr(module, _forward_name(module)), "__func__", None) is kind.forward
    return weight.is_floating_point() and weight.element_size() > 1 and (stock or hasattr(module, "product"))


def _forward_name(module: nn.Module) -> str:
    """A hook of accelerate's takes the place of `forward`, and has to stay: it fetches inputs from other devices."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def _can_merge(siblings: list[Any]) -> bool:
    return (
        all(map(is_plain, siblings)) and len({(sibling.in_features, sibling.bias is None) for sibling in siblings}) == 1
    )
