"""Saves tiny checkpoints of the Qwen and GLM families that ship an MTP module, under the released names."""

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

LAYERS = 2
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
QWEN = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"layer_types": ["full_attention", "full_attention"], "rope_parameters": QWEN_ROPE},
}
QWEN_EXPERTS = {"num_experts": 4, "shared_expert_intermediate_size": 16, **EXPERTS}
QWEN_3_5 = QWEN | {
    "rope_parameters": QWEN_ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    "mtp_num_hidden_layers": 1,
}
GLM = {"n_routed_experts": 4, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1, **EXPERTS}
FAMILIES = {
    "qwen3_5_text": QWEN_3_5,
    "qwen3_5_moe_text": QWEN_3_5 | QWEN_EXPERTS,
    "qwen3_next": QWEN | QWEN_EXPERTS,
    "glm4_moe": GLM | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": tiny.DEEPSEEK | GLM | {"mlp_layer_types": ["dense", "sparse"]},
}
# These give the stored names of a module's parts: two norms and a projection, then a layer and its final norm.
QWEN_PARTS = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")
GLM_PARTS = tuple(f"model.layers.{LAYERS}{part}" for part in (".enorm", ".hnorm", ".eh_proj", "", ".shared_head.norm"))


def parts_of(family):
    return QWEN_PARTS if family.startswith("qwen") else GLM_PARTS


def save_one_layer(folder, family):
    """Saves a model whose only layer is of the kind that the family's MTP module has."""
    kinds = {"layer_types": ["full_attention"], "mlp_layer_types": ["sparse"], "first_k_dense_replace": 0}
    options = {key: kinds.get(key, value) for key, value in FAMILIES[family].items()}
    return tiny.save_model(folder, family, seed=3, num_hidden_layers=1, **options)


def save(folder, family, **options):
    """Saves a target in `folder / "model"`. Its module's layer and final norm are those of `folder / "layer"`."""
    embedding_norm, hidden_norm, projection, layer, final_norm = parts_of(family)
    text_family = f"{family}_text" if family in tiny.VISION_LANGUAGE else family
    source = load_file(save_one_layer(folder / "layer", text_family) / "model.safetensors")
    module = {
        f"{layer}.{name.partition('.layers.0.')[2]}": tensor for name, tensor in source.items() if ".layers.0." in name
    }
    (module[f"{final_norm}.weight"],) = (
        tensor for name, tensor in source.items() if name.endswith("model.norm.weight")
    )
    module[f"{embedding_norm}.weight"] = 0.5 + 0.2 * torch.randn(64)
    module[f"{hidden_norm}.weight"] = 0.5 + 0.2 * torch.randn(64)
    module[f"{projection}.weight"] = 0.15 * torch.randn(64, 128)

    model = tiny.save_model(folder / "model", family, num_hidden_layers=LAYERS, **FAMILIES[text_family] | options)
    save_file(load_file(model / "model.safetensors") | module, model / "model.safetensors", {"format": "pt"})
    return model
