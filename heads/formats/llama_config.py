"""Converts a head's sizes and rope to and from the keys of a Llama config."""

from dataclasses import replace
from typing import Any

from heads.base import Head
from heads.formats.mappings import Settings
from heads.spec import DEFAULT_ROPE_THETA, STATIC_ROPES, TargetSpec
from spec_common.errors import require

# This maps each field of `TargetSpec` to its key in a Llama config.
SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}
DEFAULT_NORM_EPS = 1e-6
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings")
# transformers reads these inside `rope_scaling` or `rope_parameters`, for the rope types that heads support.
ROPE_OPTIONS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


def write_layer_keys(head: Head) -> Settings:
    """Returns the keys of a Llama config that describe the head's layers."""
    spec = head.target
    scaling = {key: value for key, value in spec.rope.items() if key != "rope_theta"}
    return {
        **{theirs: getattr(spec, ours) for ours, theirs in SIZES.items()},
        "intermediate_size": getattr(head.config, "intermediate_size", None) or spec.intermediate_size,
        "num_hidden_layers": head.kv_shape.layers,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,  # otherwise SGLang would use the embeddings as the output matrix
        # transformers 5 reads the first of these, and transformers 4 the other two.
        "rope_parameters": spec.rope,
        "rope_theta": spec.rope["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
    }


def read_layer_keys(keys: dict[str, Any], target: TargetSpec) -> TargetSpec:
    """Returns `target` with the sizes and rope of a head's config.

    A head inherits none of these from its target: a key that is missing has Llama's default.
    """
    defaults = {
        "num_key_value_heads": keys["num_attention_heads"],
        "head_dim": keys["hidden_size"] // keys["num_attention_heads"],
        "rms_norm_eps": DEFAULT_NORM_EPS,
    }
    sizes = defaults | {key: value for key, value in keys.items() if value is not None}
    # Our rope has no table, and so no limit. A published 2,048 is only the training length, and SGLang would refuse it.
    sizes["max_position_embeddings"] = max(sizes.get("max_position_embeddings", 0), target.max_positions)
    return replace(target, rope=_read_rope(keys, target), **{ours: sizes[theirs] for ours, theirs in SIZES.items()})


def _read_rope(keys: dict[str, Any], target: TargetSpec) -> dict[str, Any]:
    rope = dict(keys.get("rope_scaling") or keys.get("rope_parameters") or {})  # in transformers' order of precedence
    rope_type = rope.setdefault("rope_type", rope.get("type", "default"))
    require(rope_type in STATIC_ROPES, f"its rope type is {rope_type}, and we support only {', '.join(STATIC_ROPES)}")
    rotary_factor = rope.get("partial_rotary_factor")
    require(rotary_factor in (None, 1), f"its partial_rotary_factor is {rotary_factor}, and we support only 1")
    # A head's config repeats its target's rope, including options that only the target's own code reads.
    unknown = [name for name in rope if name not in ROPE_OPTIONS and rope[name] not in (None, target.rope.get(name))]
    require(not unknown, f"its rope has {', '.join(unknown)}, which we do not implement")

    top_level_theta = keys.get("rope_theta")
    nested_theta = (keys.get("rope_parameters") or rope).get("rope_theta")
    require(
        not (top_level_theta and nested_theta) or top_level_theta == nested_theta,
        f"its rope base is {top_level_theta} in rope_theta, and {nested_theta} in rope_parameters",
    )
    rope["rope_theta"] = nested_theta or top_level_theta or DEFAULT_ROPE_THETA
    if rope_type in ("yarn", "llama3"):
        _pin_lengths(rope, keys, target)
    return rope


def _pin_lengths(rope: dict[str, Any], keys: dict[str, Any], target: TargetSpec) -> None:
    """Fills in what transformers derives from max_position_embeddings, since we raise that to the target's."""
    name = "original_max_position_embeddings"
    max_positions = keys.get("max_position_embeddings")
    original_length = keys.get(name) or rope.get(name) or max_positions
    require(original_length, f"its {rope['rope_type']} rope has no {name}")
    rope[name] = original_length
    if rope.get("factor") is None and max_positions and max_positions < target.max_positions:
        rope["factor"] = max_positions / original_length
