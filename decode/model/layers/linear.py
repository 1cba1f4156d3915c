"""Replaces a frozen model's linear modules with packed ones."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers.pytorch_utils import Conv1D

from spec_kernels.inference.layers.linear import pack_linear
from spec_kernels.inference.layers.linear_method import DenseLinear, LinearMethod

Packer = Callable[[Tensor, Tensor | None, torch.dtype | None], LinearMethod]


class PackedLinear(nn.Module):
    """Stands in for a frozen `nn.Linear`, and multiplies with a `LinearMethod`."""

    def __init__(self, method: LinearMethod, merged: LinearMethod | None = None) -> None:
        super().__init__()
        self.method = method
        self.merged = merged  # the matrix that it is a part of, if `replace_with_parts` made it
        self.in_features = method.inputs
        self.out_features = method.outputs
        self.bias = method.bias

    @cached_property
    def weight(self) -> Tensor:
        """Returns the plain weight, for the few families whose code reads it."""
        return self.method.dense_weight()

    def forward(self, x: Tensor) -> Tensor:
        return self.method(x)


class ForeignLinear(LinearMethod):
    """Wraps a quantised or adapted module, which multiplies in its own library's way."""

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.module = module
        self.dtype = dtype
        self.device = device
        self.inputs = module.in_features
        self.outputs = module.out_features
        self.bias = None if module.bias is None else module.bias.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module(x)

    def dense_weight(self) -> Tensor:
        return weight_of(self, self.dtype, self.device)

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.module.parameters())


class OutputRange(LinearMethod):
    """Gives some of the outputs of a matrix that cannot be cut. Only code outside the fused layers calls it."""

    def __init__(self, whole: LinearMethod, start: int, end: int) -> None:
        self.whole = whole
        self.range = slice(start, end)
        self.inputs = whole.inputs
        self.outputs = end - start
        self.bias = None if whole.bias is None else whole.bias[self.range]

    def __call__(self, x: Tensor) -> Tensor:
        return self.whole(x)[..., self.range].contiguous()

    def dense_weight(self) -> Tensor:
        return self.whole.dense_weight()[self.range]

    @property
    def nbytes(self) -> int:
        return self.whole.nbytes * self.outputs // self.whole.outputs


class SideBySide(LinearMethod):
    """Joins the outputs of sibling projections that no one kernel can run, such as those of different schemes."""

    def __init__(self, methods: Sequence[LinearMethod]) -> None:
        self.methods = methods
        self.inputs = methods[0].inputs
        self.outputs = sum(method.outputs for method in methods)
        biases = [method.bias for method in methods if method.bias is not None]
        self.bias = torch.cat(biases) if biases else None

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([method(x) for method in self.methods], dim=-1)

    def dense_weight(self) -> Tensor:
        return torch.cat([method.dense_weight() for method in self.methods])

    @property
    def nbytes(self) -> int:
        return sum(method.nbytes for method in self.methods)


def weight_of(method: LinearMethod, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Reads a weight off what its method does to unit vectors, which works for any format."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        columns = method(torch.eye(method.inputs, dtype=dtype, device=device))
        if method.bias is not None:
            columns = columns - method.bias
        return columns.T.contiguous()


def linear_method(module: Any, dtype: torch.dtype, device: torch.device) -> LinearMethod:
    """Returns the method of any linear module whose inputs have this dtype and device."""
    if isinstance(module, PackedLinear):
        return module.method
    if is_plain(module):
        return DenseLinear(module.weight, module.bias)
    return ForeignLinear(module, dtype, device)


@torch.no_grad()
def pack_linears(model: nn.Module, weight_dtype: torch.dtype | None = None) -> None:
    """Packs every plain linear module that is left. Call it last: a packed weight follows no later change."""
    for parent in list(model.modules()):
        for name in [name for name, _ in parent.named_children()]:
            module: Any = getattr(parent, name)
            is_conv1d = is_plain(module, Conv1D)
            # A module with one of accelerate's hooks must stay, since the hook fetches its input from another device.
            if not (is_plain(module) or is_conv1d) or hasattr(module, "_hf_hook"):
                continue
            method = pack_linear(module.weight.T if is_conv1d else module.weight, module.bias, weight_dtype)
            if type(method) is not DenseLinear:  # which is what the module does already
                parent.set_submodule(name, PackedLinear(method))


@torch.no_grad()
def merge_linears(
    parent: nn.Module, names: Sequence[str], weight_dtype: torch.dtype | None, pack: Packer = pack_linear
) -> LinearMethod:
    """Packs sibling projections of one input as a single matrix. Each sibling becomes a view of its part of that."""
    siblings = [getattr(parent, name) for name in names]
    if _is_merged(siblings):
        return siblings[0].merged
    if not all(map(is_plain, siblings)):
        methods = [each.method if _is_packed(each) else DenseLinear(each.weight, each.bias) for each in siblings]
        return SideBySide(methods)
    weight = _joined([sibling.weight for sibling in siblings])
    bias = None if siblings[0].bias is None else _joined([sibling.bias for sibling in siblings])
    merged = pack(weight, bias, weight_dtype)
    replace_with_parts(parent, names, merged)
    return merged


def replace_with_parts(parent: nn.Module, names: Sequence[str], merged: LinearMethod) -> None:
    """Replaces sibling projections with their parts of a matrix that has the outputs of all."""
    widths = [getattr(parent, name).out_features for name in names]
    for name, width, end in zip(names, widths, accumulate(widths), strict=True):
        part = merged if len(names) == 1 else merged.part(end - width, end)
        parent.set_submodule(name, PackedLinear(part, merged))


def can_merge(parent: nn.Module, names: Sequence[str]) -> bool:
    siblings = [getattr(parent, name) for name in names]
    are_alike = len({getattr(sibling, "bias", None) is None for sibling in siblings}) == 1
    return are_alike and all(_is_packed(sibling) or is_plain(sibling) for sibling in siblings)


def bytes_read(*models: nn.Module) -> int:
    """Returns the bytes of weights that a pass through these models reads. An embedding table is only looked up."""
    sizes: dict[int, int] = {}
    for model in models:
        for module in model.modules():
            if isinstance(module, PackedLinear):
                sizes[id(module.method)] = module.method.nbytes
            elif hasattr(module, "nbytes"):  # quantised experts
                sizes[id(module)] = cast(int, module.nbytes)
            elif not isinstance(module, nn.Embedding):
                sizes |= {id(weight): weight.nbytes for weight in module.parameters(recurse=False)}
    return sum(sizes.values())


def is_plain(module: Any, kind: Any = nn.Linear) -> bool:
    """Tells whether a module just multiplies by its `weight`. Quantisers change its class, weight or `forward`."""
    if type(module) is not kind:  # This comes first, since reading the weight of a `PackedLinear` unpacks it.
        return False
    weight = getattr(module, "weight", None)
    if weight is None or is_traceable_wrapper_subclass(weight):
        return False
    # A hook of accelerate's wraps `forward`, and keeps the original under this other name.
    forward = module._old_forward if hasattr(module, "_hf_hook") else module.forward
    has_stock_forward = getattr(forward, "__func__", None) is kind.forward
    return has_stock_forward and weight.is_floating_point() and weight.element_size() > 1


def _is_packed(module: Any) -> bool:
    return isinstance(module, PackedLinear)


def _is_merged(siblings: list[Any]) -> bool:
    merged = siblings[0].merged if _is_packed(siblings[0]) else None
    return merged is not None and all(_is_packed(sibling) and sibling.merged is merged for sibling in siblings)


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
