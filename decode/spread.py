"""Spreads a target's layers over several devices, in order."""

from heads.errors import require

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
