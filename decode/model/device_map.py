"""Spreads a target's layers over several devices, in order."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn

from spec_common.errors import InputError, require

# The primary device gets this many layers for each one that another device gets. It also holds the embedding, the
# output layer and the head, and in training the head's optimizer and activations.
PRIMARY_DEVICE_SHARE = 0.5


def layer_devices(num_layers: int, devices: int) -> list[int]:
    """Returns the index of each layer's device. Device 0 is the primary one, and may get none if layers are few."""
    require(
        1 <= devices <= num_layers,
        f"A model of {num_layers} layers cannot be spread over {devices} GPUs. Ask for 1 to {num_layers}.",
    )
    if devices == 1:
        return [0] * num_layers
    on_primary = int(num_layers * PRIMARY_DEVICE_SHARE / (devices - 1 + PRIMARY_DEVICE_SHARE))
    on_others = num_layers - on_primary
    return [0] * on_primary + [1 + layer * (devices - 1) // on_others for layer in range(on_others)]


def find_decoder(model: Any, num_layers: int) -> tuple[nn.Module, nn.ModuleList] | None:
    """Returns the module that maps tokens to final hidden states, and its list of layers."""
    for module in model.get_decoder().modules():
        for child in module.children():
            if isinstance(child, nn.ModuleList) and len(child) == num_layers:
                return module, child
    return None


def device_map(model: Any, num_layers: int, devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """Returns a map for accelerate. All but the layers stays on the primary device, so tied embeddings stay tied.

    No entry lies inside another: given one for the whole model, accelerate would first move all of it there.
    """
    decoder = find_decoder(model, num_layers)
    if decoder is None:
        raise InputError(f"{type(model).__name__} has no stack of {num_layers} layers to spread. Use one GPU.")
    stack = next(name for name, module in model.named_modules() if module is decoder[1])
    placement: dict[str, torch.device] = {}
    module = model
    prefix = ""
    for step in stack.split("."):
        parts = chain(module.named_children(), module.named_parameters("", False), module.named_buffers("", False))
        placement |= {prefix + name: devices[0] for name, _ in parts if name != step}
        module = getattr(module, step)
        prefix = f"{prefix}{step}."
    indices = layer_devices(num_layers, len(devices))
    return placement | {f"{prefix}{layer}": devices[index] for layer, index in enumerate(indices)}


def drop_inner_hooks(layers: nn.ModuleList) -> None:
    """Removes accelerate's hooks from inside the layers, since only a whole layer's input can be on another device."""
    for layer in layers:
        for part in layer.children():
            remove_hook_from_module(part, recurse=True)
