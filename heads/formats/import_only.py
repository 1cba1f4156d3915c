"""Maps the formats that we read but do not write: DeepSpec's, SpecForge's DSpark, and one of NVIDIA's."""

from dataclasses import replace
from typing import Any

import torch

from heads.formats.mappings import (
    DFLASH,
    EAGLE3,
    SPECULATORS_DSPARK,
    FormatMapping,
    Key,
    Settings,
    Tensors,
    widen_confidence,
)
from heads.spec import TargetSpec
from spec_common.errors import require

DEEPSPEC_TAPS = Key("taps", "target_layer_ids", shift=-1)
AUX_SWITCH = "eagle_config.use_aux_hidden_state"

DEEPSPEC_EAGLE3 = replace(
    EAGLE3,
    keys=[DEEPSPEC_TAPS, Key("draft_vocab_size", "draft_vocab_size")],
    required_values={"num_hidden_layers": 1, "draft_num_hidden_layers": 1},
    other_known_keys=["ttt_length", "step_loss_decay"],
)


def _infer_final_state(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    """Replaces the projection, which engines skip for such a head, with the identity."""
    tensors["fc.weight"] = torch.eye(settings["hidden_size"], dtype=tensors.get("norm.weight", torch.ones(())).dtype)
    return EAGLE3.infer_options(settings, tensors, target) | {"taps": [target.num_layers]}


# This head reads only the target's final hidden state, after the norm. Its config may still list taps.
EAGLE3_FINAL_STATE = replace(
    EAGLE3,
    keys=[key for key in EAGLE3.keys if key.ours != "taps"],
    required_values={
        **EAGLE3.required_values,
        **dict.fromkeys((AUX_SWITCH, "fc_norm", "norm_before_fc", "eagle_config.norm_before_fc"), False),
    },
    other_known_keys=[*EAGLE3.other_known_keys, *(key.theirs for key in EAGLE3.keys if key.ours == "taps")],
    infer_options=_infer_final_state,
)


def _dspark(prefix: str, keys: list[Key], required_values: dict[str, Any]) -> FormatMapping:
    """Returns a format of DSpark, whose own options are the keys with this prefix."""

    def infer_options(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
        require(settings.get(f"{prefix}target_layer_ids"), f"it has no {prefix}target_layer_ids")
        if not settings.get(f"{prefix}confidence_head_with_markov"):
            widen_confidence(tensors)
        has_confidence = "confidence_head.proj.weight" in tensors
        return DFLASH.infer_options(settings, tensors, target) | {"anchor_predicts": True, "confidence": has_confidence}

    return FormatMapping(
        "dflash",
        keys=[
            *keys,
            Key("anchor_predicts", "sample_from_anchor"),
            Key("markov_rank", f"{prefix}markov_rank"),
            Key("confidence", f"{prefix}enable_confidence_head"),
        ],
        renames=SPECULATORS_DSPARK.renames,
        required_values={f"{prefix}markov_head_type": "vanilla", **required_values},
        other_known_keys=[f"{prefix}confidence_head_with_markov", f"{prefix}confidence_head_alpha", "num_anchors"],
        infer_options=infer_options,
    )


# DeepSpec's DFlash is this with neither a Markov table nor a confidence head.
DEEPSPEC_DSPARK = _dspark(
    "",
    [
        DEEPSPEC_TAPS,
        Key("layers", "num_hidden_layers"),
        *(Key(name, name) for name in ("block_size", "mask_token_id", "draft_vocab_size")),
    ],
    {},
)
SPECFORGE_DSPARK = _dspark(
    "dflash_config.",
    list(DFLASH.keys),
    {
        "dflash_config.projector_type": "dspark",
        "dflash_config.attention_mode": "gqa",
        "dflash_config.confidence_head_input": "post_norm",
        "dflash_config.confidence_head_bias": True,
    },
)


def detect(config: dict[str, Any], architectures: str) -> FormatMapping | None:
    """Returns the one of these formats that a config is in, if any. `architectures` is in lower case."""
    if "dspark" in architectures:
        return SPECFORGE_DSPARK if "dflash_config" in config else DEEPSPEC_DSPARK
    if "eagle3" in architectures and "target_layer_ids" in config:
        return DEEPSPEC_EAGLE3
    eagle_config = config.get("eagle_config")
    if isinstance(eagle_config, dict) and eagle_config.get("use_aux_hidden_state") is False:
        return EAGLE3_FINAL_STATE
    return None
