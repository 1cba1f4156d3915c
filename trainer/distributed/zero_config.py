"""DeepSpeed's configuration, from the recipe and the user's own JSON. Checking it needs no DeepSpeed."""

import json
from pathlib import Path
from typing import Any

from spec_common.errors import InputError, first_line, require
from trainer.config.schema import ParallelConfig, Recipe

DEFAULT_STAGE = 2
# In elements. DeepSpeed's default is larger than most heads, and it keeps two.
BUCKET = 2**26
# Keys of DeepSpeed's that would fight with the recipe, and the recipe's own for each.
RECIPE_DECIDES = {
    **dict.fromkeys(("optimizer", "scheduler"), "train.optimizer and train.lr"),
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "amp", "torch_autocast"), "target.dtype"),
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "train.batch_tokens"),
    "gradient_accumulation_steps": "train.accumulate",
    "gradient_clipping": "train.max_gradient_norm",
    "activation_checkpointing": "train.checkpoint_activations",
}


def zero_config(recipe: Recipe, ranks: int) -> dict[str, Any] | None:
    """None for a run that needs no DeepSpeed."""
    parallel = recipe.parallel
    if ranks == 1 and parallel == ParallelConfig(ranks=parallel.ranks):
        return None
    require(recipe.target.dtype != "float64", "DeepSpeed has no float64. Set target.dtype to float32.")
    config = _read(parallel.deepspeed_config) if parallel.deepspeed_config else {}
    zero = {"reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET} | config.get("zero_optimization", {})
    stage = zero.setdefault("stage", parallel.zero_stage or DEFAULT_STAGE)
    require(stage in (1, 2, 3), f"{parallel.deepspeed_config} asks for ZeRO stage {stage!r}. Choose 1, 2 or 3.")
    require(
        parallel.zero_stage in (None, stage),
        f"parallel.zero_stage is {parallel.zero_stage}, and {parallel.deepspeed_config} has {stage}. Remove one.",
    )
    if parallel.offload_optimizer:
        zero["offload_optimizer"] = {"pin_memory": True} | zero.get("offload_optimizer", {}) | {"device": "cpu"}
    require(
        all(zero.get(key, {}).get("device") != "nvme" for key in ("offload_optimizer", "offload_param")),
        f"{parallel.deepspeed_config} offloads to NVMe, which our optimizer cannot. Offload to the CPU.",
    )
    return config | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # only for its own reports
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _read(name: str) -> dict[str, Any]:
    """Files made for transformers' Trainer say "auto" where the trainer is to decide."""
    try:
        text = Path(name).expanduser().read_bytes()
        config = json.loads(text, object_hook=lambda keys: {k: v for k, v in keys.items() if v != "auto"})
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {first_line(error)}. Check parallel.deepspeed_config.") from error
    zero = config.get("zero_optimization", {}) if isinstance(config, dict) else None
    require(
        isinstance(zero, dict) and all(isinstance(zero.get(f"offload_{x}", {}), dict) for x in ("optimizer", "param")),
        f'{name} is no DeepSpeed configuration. Write one like {{"zero_optimization": {{"stage": 2}}}}.',
    )
    for key, instead in RECIPE_DECIDES.items():
        value = config.pop(key, None)
        switched_off = (
            key in ("fp16", "bf16", "bfloat16", "amp") and isinstance(value, dict) and not value.get("enabled")
        )
        require(
            not value or switched_off, f"{name} sets {key}, which the recipe decides. Remove it, and set {instead}."
        )
    return config
