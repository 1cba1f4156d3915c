"""Lists the families whose checkpoints ship an MTP module, and says how each builds and stores it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from heads.spec import TargetSpec
from spec_common.errors import InputError


@dataclass(frozen=True)
class Layout:
    """Says where a checkpoint keeps its MTP module, and under which names."""

    prefix: str  # of all its tensors; `{layers}` is the target's number of layers
    names: Mapping[str, str]  # the stored prefix of each part of the head, by the part's own prefix
    has_centred_norms: bool  # whether its norms multiply by 1 + weight


DEEPSEEK = Layout("model.layers.{layers}.", {"norm.": "shared_head.norm.", "layer.stock.": ""}, has_centred_norms=False)
QWEN = Layout(
    "mtp.",
    {
        "enorm.": "pre_fc_norm_embedding.",
        "hnorm.": "pre_fc_norm_hidden.",
        "eh_proj.": "fc.",
        "layer.stock.": "layers.0.",
    },
    has_centred_norms=True,
)


@dataclass(frozen=True)
class MTPFamily:
    """Describes the MTP module of one family, whose layer is one more of the target's own."""

    layout: Layout
    layer_class: str  # in the family's modeling file in transformers
    rope_class: str
    count_key: str | None  # the key of the config that counts the modules, or None if the config does not say
    layer_kinds: Mapping[str, str] = field(default_factory=dict)  # the module's entry in each list by layer


FULL_ATTENTION = {"layer_types": "full_attention"}
# The keys are the model types of the text configs.
FAMILIES = {
    "deepseek_v3": MTPFamily(
        DEEPSEEK, "DeepseekV3DecoderLayer", "DeepseekV3RotaryEmbedding", "num_nextn_predict_layers"
    ),
    "glm4_moe": MTPFamily(DEEPSEEK, "Glm4MoeDecoderLayer", "Glm4MoeRotaryEmbedding", "num_nextn_predict_layers"),
    "glm4_moe_lite": MTPFamily(
        DEEPSEEK,
        "Glm4MoeLiteDecoderLayer",
        "Glm4MoeLiteRotaryEmbedding",
        "num_nextn_predict_layers",
        {"mlp_layer_types": "sparse"},
    ),
    "qwen3_next": MTPFamily(QWEN, "Qwen3NextDecoderLayer", "Qwen3NextRotaryEmbedding", None, FULL_ATTENTION),
    "qwen3_5_text": MTPFamily(
        QWEN, "Qwen3_5DecoderLayer", "Qwen3_5TextRotaryEmbedding", "mtp_num_hidden_layers", FULL_ATTENTION
    ),
    "qwen3_5_moe_text": MTPFamily(
        QWEN, "Qwen3_5MoeDecoderLayer", "Qwen3_5MoeTextRotaryEmbedding", "mtp_num_hidden_layers", FULL_ATTENTION
    ),
}


def native_mtp_config(whole_config: Any) -> dict[str, Any] | None:
    """Returns the value of `TargetSpec.native_mtp` for a transformers config."""
    config = whole_config.get_text_config()
    family = FAMILIES.get(config.model_type)
    if family is None or (family.count_key and not getattr(config, family.count_key, 0)):
        return None
    settings = json.loads(config.to_json_string(use_diff=False))
    quantisation = json.loads(whole_config.to_json_string()).get("quantization_config")
    if quantisation:  # A vision-language checkpoint states it outside its text config.
        settings["quantization_config"] = quantisation
    return settings


def family_of(target: TargetSpec) -> MTPFamily:
    """Returns the description of the target's own MTP module, or refuses a target that has none."""
    if target.native_mtp is None:
        raise InputError(
            f"{target.name} has no MTP module of its own that we can run: we know those of DeepSeek-V3, GLM-4.5 to "
            "4.7, Qwen3-Next and Qwen3.5. Train one from scratch: `fit` with head.kind mtp and head.native false."
        )
    return FAMILIES[target.native_mtp["model_type"]]
