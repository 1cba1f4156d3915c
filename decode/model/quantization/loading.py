"""Loads a checkpoint in one of the quantised formats that we read ourselves.

transformers loads the rest of the model on the host. Each quantised weight is then cut for this rank, and goes to its
device either as it is, for a kernel, or expanded.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import dispatch_model
from torch import nn
from transformers import GenerationConfig

from decode.model.layers.fused_llama import GATE_UP, QKV
from decode.model.layers.linear import replace_with_parts
from decode.model.quantization.expert_kernels import QuantizedExperts
from decode.model.quantization.kernel_choice import KernelChooser, build
from decode.model.quantization.placeholders import Weight, with_placeholders
from decode.model.sharding.shard import Shard
from decode.model.weight_loading import DOWNLOAD_AGAIN, load_pretrained, move_tensors
from heads.quantization.schemes import SchemeMap
from heads.quantization.tensors import SortedTensors, sort_tensors
from heads.weights import dtype_name, map_weights
from spec_common.errors import InputError

EXPERT_PROJECTIONS = ("gate_up_proj", "down_proj")
# Scales with these endings are of a module that no rule of the config names, or of a layout that we do not read.
OTHER_SCALES = ("weight_scale", ".qscale_weight", "_proj_scale", "_proj_scale_inv")
DeviceMap = torch.device | Mapping[str, torch.device]


@dataclass(frozen=True)
class _Product:
    """Holds the parameters that one module or one merged matrix needs together, and the kernels that run them."""

    names: Sequence[str]
    weights: Sequence[Weight]  # one for each of an expert's projections, or else just one
    kernels: Sequence[Any]
    device: torch.device


class QuantizedCheckpoint:
    """Holds a checkpoint's tensors, mapped from its files."""

    def __init__(self, name: str, revision: str | None, stored: SortedTensors) -> None:
        self.name = name
        self.revision = revision
        self.stored = stored

    @classmethod
    def open(cls, name: str, revision: str | None, schemes: SchemeMap, family: str) -> "QuantizedCheckpoint | None":
        """Returns None for a layout that only transformers may read."""
        stored = sort_tensors(name, map_weights(name, revision=revision), schemes)
        # Llama 4's quantised experts are stored one by one, and transformers builds other modules for them.
        if family == "llama4_text" or any(key.endswith(OTHER_SCALES) for key in stored.plain):
            return None
        for key, tensor in stored.plain.items():
            if tensor.itemsize == 1 and tensor.ndim > 1 and key.endswith((".weight", "_proj")):
                if f"{key.removesuffix('.weight')}.scale" in stored.plain:  # as in DeepSeek's own code
                    return None
                # transformers would take the stored values for the weights.
                raise InputError(f"In {name}, {key} is quantised and its scales are missing. {DOWNLOAD_AGAIN}")
        return cls(name, revision, stored)

    @property
    def has_mxfp4_experts(self) -> bool:
        return bool(self.stored.stacks)

    @torch.no_grad()
    def load(
        self,
        skeleton: Any,
        shard: Shard | None,
        reason_to_expand: str | None,  # given if the model must have plain weights on any device
        merges: bool,  # whether the model will run on the fused layers
        dtype: torch.dtype,
        device_map: DeviceMap,
        **options: Any,
    ) -> Any:
        """Returns the transformers model on its devices, or this rank's part of it."""
        model, weights = self._load_with_placeholders(skeleton, dtype, options)
        if shard:
            weights = _cut(weights, shard)
            shard.keep_parts(model)
        products: list[_Product] = []
        reasons = dict.fromkeys(weights, reason_to_expand or "")
        if not reason_to_expand:
            products, reasons = _plan_products(model, weights, device_map, dtype, merges)
        if not shard or shard.rank == 0:
            self._warn_of_expansion(weights, reasons, dtype, " on each rank" if shard else "")

        # Moving a placeholder would give it memory.
        move_tensors(model, partial(_device_of, device_map=device_map), but=weights)
        for product in products:
            _install(model, product, dtype)
        for name in reasons:
            module, _, last = name.rpartition(".")
            plain = weights[name].expand(_device_of(name, device_map), dtype)
            model.get_submodule(module).register_parameter(last, nn.Parameter(plain, requires_grad=False))
        if isinstance(device_map, Mapping):
            dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement)
        return model

    def _load_with_placeholders(
        self, skeleton: Any, dtype: torch.dtype, options: dict[str, Any]
    ) -> tuple[Any, dict[str, Weight]]:
        state, weights = with_placeholders(skeleton, self.stored, dtype)
        config = skeleton.config
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        with suppress(OSError):
            options["generation_config"] = GenerationConfig.from_pretrained(self.name, revision=self.revision or "main")
        model = load_pretrained(
            type(skeleton), self.name, None, config=config, state_dict=state, dtype=dtype, device_map="cpu", **options
        )
        return model, weights

    def _warn_of_expansion(
        self, weights: Mapping[str, Weight], reasons: Mapping[str, str], dtype: torch.dtype, where: str
    ) -> None:
        by_reason = defaultdict(list)
        for name, reason in reasons.items():
            by_reason[reason].append(weights[name])
        for reason, expanded in by_reason.items():
            schemes = " and ".join(sorted({scheme.name for weight in expanded for scheme in weight.schemes}))
            kind = "experts" if all(weight.is_stack for weight in expanded) else "weights"
            share = "The" if len(expanded) == len(weights) or kind == "experts" else "Some"
            size = sum(math.prod(weight.shape) for weight in expanded) * dtype.itemsize
            logging.getLogger(__name__).warning(
                f"{share} {schemes} {kind} of {self.name} are being expanded to {dtype_name(dtype)}, because {reason}. "
                f"They will take {_in_units(size)}{where}."
            )


def _in_units(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _cut(weights: Mapping[str, Weight], shard: Shard) -> dict[str, Weight]:
    cuts = shard.plan.cuts
    parts = {}
    for name, weight in weights.items():
        cut = cuts.get(name) or cuts.get(name.rpartition(".")[0])
        parts[name] = weight.part(cut, shard.index_in(cut)) if cut else weight
    return parts


def _plan_products(
    model: Any, weights: Mapping[str, Weight], device_map: DeviceMap, dtype: torch.dtype, merges: bool
) -> tuple[list[_Product], dict[str, str]]:
    """Returns the products that have kernels, and for each other weight the reason why it has none."""
    chooser = KernelChooser(dtype)
    products = []
    reasons = {}
    placed: set[str] = set()

    def plan(names: Sequence[str], its_weights: Sequence[Weight], is_replaceable: bool = True) -> None:
        device = _device_of(names[0], device_map)
        kernels = [chooser.choose(weight, device, is_replaceable) for weight in its_weights]
        reason = next((kernel for kernel in kernels if isinstance(kernel, str)), None)
        if reason:
            reasons.update(dict.fromkeys(names, reason))
        else:
            products.append(_Product(names, its_weights, kernels, device))
            placed.update(names)

    for path, module in model.named_modules():
        for siblings in (QKV, GATE_UP) if merges else ():
            names = [f"{path}.{sibling}.weight" for sibling in siblings]
            if set(names) <= weights.keys() and len({getattr(module, name).bias is None for name in siblings}) == 1:
                plan(names, [Weight([[part for name in names for part in weights[name].matrices[0]]])])
        names = [f"{path}.{projection}" for projection in EXPERT_PROJECTIONS]
        if set(names) <= weights.keys() and _has_plain_experts(module):
            plan(names, [weights[name] for name in names])
    for name, weight in weights.items():
        if name not in placed and not weight.is_stack:  # Siblings that cannot be merged may each have a kernel.
            plan([name], [weight])
        elif name not in placed and name not in reasons:
            plan([name], [weight], is_replaceable=False)
    return products, {name: reason for name, reason in reasons.items() if name not in placed}


def _has_plain_experts(module: Any) -> bool:
    """Tells whether `QuantizedExperts` computes what this module does."""
    extras = ("has_bias", "has_post_expert_norm", "is_transposed")
    return getattr(module, "has_gate", False) and not any(getattr(module, extra, False) for extra in extras)


def _install(model: Any, product: _Product, dtype: torch.dtype) -> None:
    """Puts the modules that call a product's kernels in place of those that hold its placeholders."""
    paths = [name.rpartition(".")[0] for name in product.names]
    modules = [model.get_submodule(path) for path in paths]
    bias = None
    if getattr(modules[0], "bias", None) is not None:
        bias = torch.cat([module.bias for module in modules])
    pairs = zip(product.kernels, product.weights, strict=True)
    methods = [build(kernel, weight, bias, product.device, dtype) for kernel, weight in pairs]
    if product.weights[0].is_stack:
        gate_up, down = methods
        model.set_submodule(paths[0], QuantizedExperts(gate_up, modules[0]._apply_gate, down))
    else:
        parent = model.get_submodule(paths[0].rpartition(".")[0])
        replace_with_parts(parent, [path.rpartition(".")[2] for path in paths], methods[0])


def _device_of(name: str, device_map: DeviceMap) -> torch.device:
    if not isinstance(device_map, Mapping):
        return device_map
    return next(device for prefix, device in device_map.items() if f"{name}.".startswith(f"{prefix}."))
