"""Builds DeepSpeed's configuration from the recipe and the user's own JSON file, without importing DeepSpeed."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from spec_common.errors import InputError, first_line, require
from trainer.config.schema import ParallelConfig, Recipe

DEFAULT_STAGE = 2
# DeepSpeed's default bucket is larger than most heads, and it keeps two buckets.
BUCKET_ELEMENTS = 2**26
# Stage 3 leaves a weight of up to this many elements to DeepSpeed. The key and its default are DeepSpeed's own.
SMALL_WEIGHT_KEY = "stage3_param_persistence_threshold"
SMALL_WEIGHT_ELEMENTS = 100_000
OFFLOAD_KEYS = ("offload_optimizer", "offload_param")
# This maps each DeepSpeed key that would conflict with the recipe to the recipe keys to use instead.
CONFLICTING_KEYS = {
    **dict.fromkeys(("optimizer", "scheduler"), "train.optimizer and train.lr"),
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "amp", "torch_autocast"), "target.dtype"),
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "train.batch_tokens"),
    "gradient_accumulation_steps": "train.accumulate",
    "gradient_clipping": "train.max_gradient_norm",
    "activation_checkpointing": "train.checkpoint_activations",
}


def zero_config(recipe: Recipe, ranks: int) -> dict[str, Any] | None:
    """Returns the configuration, or None for a run that does not need DeepSpeed."""
    parallel = recipe.parallel
    if ranks == 1 and parallel == ParallelConfig(ranks=parallel.ranks):
        return None
    require(recipe.target.dtype != "float64", "DeepSpeed has no float64 support. Set target.dtype to float32.")
    config = _read(parallel.deepspeed_config) if parallel.deepspeed_config else {}
    defaults = {"reduce_bucket_size": BUCKET_ELEMENTS, "allgather_bucket_size": BUCKET_ELEMENTS}
    zero = defaults | config.get("zero_optimization", {})
    stage = zero.setdefault("stage", parallel.zero_stage or DEFAULT_STAGE)
    require(stage in (1, 2, 3), f"{parallel.deepspeed_config} asks for ZeRO stage {stage!r}. Choose 1, 2 or 3.")
    require(
        parallel.zero_stage in (None, stage),
        f"parallel.zero_stage is {parallel.zero_stage}, and {parallel.deepspeed_config} has {stage}. Remove one.",
    )
    if parallel.offload_optimizer:
        zero["offload_optimizer"] = {"pin_memory": True} | zero.get("offload_optimizer", {}) | {"device": "cpu"}
    require(
        all(zero.get(key, {}).get("device") != "nvme" for key in OFFLOAD_KEYS),
        f"{parallel.deepspeed_config} offloads to NVMe, which is not supported. Offload to the CPU instead.",
    )
    return config | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # only for its own reports
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


class LayerSharding(NamedTuple):
    """Says how stage 3 shards a head's large layers."""

    min_elements: int  # A layer is large if a weight has more.
    offloads: bool  # whether the shards stay in the host's memory


def layer_sharding(config: dict[str, Any] | None) -> LayerSharding | None:
    """Returns None unless the configuration is for stage 3."""
    if config is None or config["zero_optimization"]["stage"] != 3:
        return None
    zero = config["zero_optimization"]
    offloads = any(zero.get(key, {}).get("device") == "cpu" for key in OFFLOAD_KEYS)
    return LayerSharding(num_elements(zero, SMALL_WEIGHT_KEY, SMALL_WEIGHT_ELEMENTS), offloads)


def num_elements(zero: dict[str, Any], key: str, default: int) -> int:
    """Returns a size from the section `zero_optimization`, which the user's file may have set to anything."""
    size = zero.get(key, default)
    require(
        isinstance(size, int | float) and 0 <= size < math.inf,
        f"{key} is {size!r} in parallel.deepspeed_config. Give a number of elements.",
    )
    return int(size)


def _read(name: str) -> dict[str, Any]:
    """Reads the user's JSON file, and refuses keys that conflict with the recipe."""
    try:
        text = Path(name).expanduser().read_bytes()
        config = json.loads(text, object_hook=_without_auto)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {first_line(error)}. Check parallel.deepspeed_config.") from error
    zero = config.get("zero_optimization", {}) if isinstance(config, dict) else None
    require(
        isinstance(zero, dict) and all(isinstance(zero.get(key, {}), dict) for key in OFFLOAD_KEYS),
        f'{name} is not a DeepSpeed configuration. Write one like {{"zero_optimization": {{"stage": 2}}}}.',
    )
    for key, instead in CONFLICTING_KEYS.items():
        value = config.pop(key, None)
        switched_off = (
            key in ("fp16", "bf16", "bfloat16", "amp") and isinstance(value, dict) and not value.get("enabled")
        )
        require(
            not value or switched_off, f"{name} sets {key}, which the recipe decides. Remove it, and set {instead}."
        )
    return config


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Drops "auto" values, which files made for transformers' Trainer have wherever the trainer is to decide."""
    return {key: value for key, value in section.items() if value != "auto"}
