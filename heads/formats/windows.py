"""Converts a head's sliding window to and from the keys of a config.

A DFlash layer with a window is causal within its block, unless a key says otherwise. The other layers never are.
"""

from typing import Any

from heads.base import Head
from heads.formats.mappings import LAYER, FormatMapping, Settings
from heads.spec import TargetSpec
from spec_common.errors import require
from spec_common.typed_config import typed

FULL = "full_attention"
SLIDING = "sliding_attention"
WINDOW_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")
NON_CAUSAL = "sliding_window_non_causal"  # the speculators package's key, which is also our option's name
CAUSAL_KEYS = ("is_causal", "dflash_config.causal")  # Each applies to all layers. vLLM reads the first that is set.
BLOCK_KEYS = (NON_CAUSAL, *CAUSAL_KEYS)


def write_window(head: Head, mapping: FormatMapping) -> Settings:
    """Returns the keys that give the head's window, if it has one."""
    options = vars(head.config)
    if not options.get("sliding_window"):
        return {}
    full_layers = options.get("full_attention_layers") or ()
    prefix = mapping.layer_prefix
    settings = {
        f"{prefix}layer_types": [FULL if index in full_layers else SLIDING for index in range(head.kv_shape.layers)],
        f"{prefix}sliding_window": options["sliding_window"],
        f"{prefix}use_sliding_window": True,  # otherwise a Qwen3 config discards the size
    }
    if mapping.kind == "dflash" and prefix == LAYER:
        settings[NON_CAUSAL] = options[NON_CAUSAL]
    elif options.get(NON_CAUSAL):
        settings["is_causal"] = False
    return settings


def read_window(mapping: FormatMapping, settings: Settings, target: TargetSpec) -> dict[str, Any]:
    """Returns the head's options for its window. Refuses a window that this kind of head cannot have."""
    if mapping.kind == "medusa":  # it has no attention
        return {}
    given = {name: value for name, value in settings.items() if value is not None}
    prefix = mapping.layer_prefix or ""
    if prefix:
        misplaced = [name for name in WINDOW_KEYS if name in given]
        require(not misplaced, f"it sets {', '.join(misplaced)} outside its {prefix.removesuffix('.')}")
    window = given.get(f"{prefix}sliding_window", 0)
    is_sliding = _sliding_layers(given, prefix)
    require(window or not any(is_sliding), "its layer_types include layers with a sliding window, but it gives no size")
    if mapping.kind == "dflash":
        return _dflash_options(given, window, is_sliding)
    if not any(is_sliding) or window >= target.max_positions:  # no context is long enough to reach it
        return {}
    require(mapping.kind == "eagle3", f"its sliding_window is {window}, and only EAGLE-3 and DFlash heads can have one")
    return {"sliding_window": window}


def _sliding_layers(given: Settings, prefix: str) -> list[bool]:
    """Tells for each layer whether it has the window."""
    layer_types = given.get(f"{prefix}layer_types")
    if layer_types:
        unsupported = [name for name in layer_types if name not in (FULL, SLIDING)]
        require(not unsupported, f"its layer_types include {unsupported[:1]}, which is not full or sliding attention")
        is_sliding = [name == SLIDING for name in layer_types]
        num_layers = given.get(f"{prefix}num_hidden_layers", len(is_sliding))
        require(
            len(is_sliding) == num_layers or not any(is_sliding),
            f"it has {num_layers} layers, and {len(is_sliding)} layer_types",
        )
        require(
            given.get(f"{prefix}use_sliding_window", True) or not any(is_sliding),
            "its layer_types include layers with a sliding window, but its use_sliding_window is false",
        )
        return is_sliding
    # Mistral has no switch for its window, and Qwen gives a size even when the switch is off.
    has_window = bool(given.get(f"{prefix}sliding_window") and given.get(f"{prefix}use_sliding_window", True))
    require(
        not (has_window and given.get(f"{prefix}max_window_layers")),
        "its max_window_layers says which layers have a sliding window, and we read only layer_types for that",
    )
    return [has_window]


def _dflash_options(given: Settings, window: int, is_sliding: list[bool]) -> dict[str, Any]:
    causal_key = next((name for name in CAUSAL_KEYS if name in given), None)
    if causal_key:
        is_causal = typed(given[causal_key], bool, f"its {causal_key}")
        require(all(is_sliding) or not is_causal, f"its {causal_key} is True, and our full attention is never causal")
    else:
        is_causal = not typed(given.get(NON_CAUSAL, False), bool, f"its {NON_CAUSAL}")
    if not any(is_sliding):
        return {}
    require(
        "layer_types" in given or f"{LAYER}layer_types" in given,
        f"its sliding_window is {window}, and it has no layer_types to say which layers have it",
    )
    full_layers = [index for index, slides in enumerate(is_sliding) if not slides]
    return {"sliding_window": window, "full_attention_layers": full_layers or None, NON_CAUSAL: not is_causal}
