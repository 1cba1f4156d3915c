"""A head's sizes and rope, as a Llama config states them."""

from dataclasses import replace
from typing import Any

from heads.base import Head
from heads.formats.mappings import Settings
from heads.spec import STATIC_ROPES, TargetSpec
from spec_common.errors import require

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
DEFAULT_THETA = 10000.0
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings")
# What transformers reads inside `rope_scaling` or `rope_parameters`, for the rope types that heads have.
ROPE_OPTIONS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


def write_layer_keys(head: Head) -> Settings:
    spec = head.target
    scaling = {key: value for key, value in spec.rope.items() if key != "rope_theta"}
    return {
        **{theirs: getattr(spec, ours) for ours, theirs in SIZES.items()},
        "intermediate_size": getattr(head.config, "intermediate_size", None) or spec.intermediate_size,
        "num_hidden_layers": head.kv_shape.layers,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,  # or SGLang would score with the embeddings
        # As transformers 5 reads it, and as transformers 4 does.
        "rope_parameters": spec.rope,
        "rope_theta": spec.rope["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
    }


def read_layer_keys(keys: dict[str, Any], target: TargetSpec) -> TargetSpec:
    """A head inherits none of these from its target. Where a key is missing, it has Llama's default."""
    defaults = {
        "num_key_value_heads": keys["num_attention_heads"],
        "head_dim": keys["hidden_size"] // keys["num_attention_heads"],
        "rms_norm_eps": 1e-6,
    }
    sizes = defaults | {key: value for key, value in keys.items() if value is not None}
    # Rope has no table to outgrow here. A published 2,048 is only what it was trained on, and SGLang would refuse it.
    sizes["max_position_embeddings"] = max(sizes.get("max_position_embeddings", 0), target.max_positions)
    return replace(target, rope=_rope(keys, target), **{ours: sizes[theirs] for ours, theirs in SIZES.items()})


def _rope(keys: dict[str, Any], target: TargetSpec) -> dict[str, Any]:
    rope = dict(keys.get("rope_scaling") or keys.get("rope_parameters") or {})  # in transformers' order
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    require(kind in STATIC_ROPES, f"its rope type is {kind}, and heads here have {', '.join(STATIC_ROPES)}")
    share = rope.get("partial_rotary_factor")
    require(share in (None, 1), f"its partial_rotary_factor is {share}, so its rope turns only some channels")
    # A head's config repeats its target's rope, with options that only the target's own code reads.
    unknown = [name for name in rope if name not in ROPE_OPTIONS and rope[name] not in (None, target.rope.get(name))]
    require(not unknown, f"its rope has {', '.join(unknown)}, which we do not implement")
    outer, inner = keys.get("rope_theta"), (keys.get("rope_parameters") or rope).get("rope_theta")
    require(
        not (outer and inner) or outer == inner,
        f"its rope base is {outer} in rope_theta, and {inner} in rope_parameters",
    )
    rope["rope_theta"] = inner or outer or DEFAULT_THETA
    if kind in ("yarn", "llama3"):
        _pin_lengths(rope, keys, target)
    return rope


def _pin_lengths(rope: dict[str, Any], keys: dict[str, Any], target: TargetSpec) -> None:
    """Fills in what transformers derives from max_position_embeddings, since we raise that to the target's."""
    stated = keys.get("max_position_embeddings")
    original = keys.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings") or stated
    require(original, f"its {rope['rope_type']} rope has no original_max_position_embeddings")
    rope["original_max_position_embeddings"] = original
    if rope.get("factor") is None and stated and stated < target.max_positions:
        rope["factor"] = stated / original
