"""Spreads a target's layers over several devices, in order."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn

from spec_common.errors import InputError, require

# The home device's share of layers, where each other's is 1. It also holds the embedding, the output
# layer and the head, and in training the head's optimizer and activations.
HOME_SHARE = 0.5


def layer_devices(num_layers: int, devices: int) -> list[int]:
    """The index of each layer's device. The first device is home, and may get none of a few layers."""
    require(
        1 <= devices <= num_layers,
        f"A model of {num_layers} layers cannot be spread over {devices} GPUs. Ask for 1 to {num_layers}.",
    )
    if devices == 1:
        return [0] * num_layers
    at_home = int(num_layers * HOME_SHARE / (devices - 1 + HOME_SHARE))
    away = num_layers - at_home
    return [0] * at_home + [1 + layer * (devices - 1) // away for layer in range(away)]


def find_decoder(model: Any, num_layers: int) -> tuple[nn.Module, nn.ModuleList] | None:
    """The module that maps tokens to final states, and its stack of layers."""
    for module in model.get_decoder().modules():
        for child in module.children():
            if isinstance(child, nn.ModuleList) and len(child) == num_layers:
                return module, child
    return None


def device_map(model: Any, num_layers: int, devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """For accelerate. All but the layers stays at home, so tied embeddings stay one tensor.

    No entry lies inside another: given one for the whole model, accelerate would first move all of it there.
    """
    decoder = find_decoder(model, num_layers)
    if decoder is None:
        raise InputError(f"{type(model).__name__} has no stack of {num_layers} layers to spread. Use one GPU.")
    stack = next(name for name, module in model.named_modules() if module is decoder[1])
    places: dict[str, torch.device] = {}
    module, prefix = model, ""
    for step in stack.split("."):
        parts = chain(module.named_children(), module.named_parameters("", False), module.named_buffers("", False))
        places |= {prefix + name: devices[0] for name, _ in parts if name != step}
        module, prefix = getattr(module, step), f"{prefix}{step}."
    indices = layer_devices(num_layers, len(devices))
    return places | {f"{prefix}{layer}": devices[index] for layer, index in enumerate(indices)}


def drop_inner_hooks(layers: nn.ModuleList) -> None:
    """Accelerate checks the inputs of every module, though only a whole layer's can lie on another device."""
    for layer in layers:
        for part in layer.children():
            remove_hook_from_module(part, recurse=True)
