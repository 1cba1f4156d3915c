"""Builds tiny models that have recurrent layers beside attention."""

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.mtp_modules import EXPERTS, QWEN, QWEN_3_5, QWEN_EXPERTS

LAYERS = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention", "conv"]}
QWEN_ROPE = {"rope_parameters": QWEN_3_5["rope_parameters"]}
FAMILIES = {
    "qwen3_5_text": QWEN | QWEN_ROPE | LAYERS,
    "qwen3_5_moe_text": QWEN | QWEN_ROPE | QWEN_EXPERTS | LAYERS,
    "qwen3_next": QWEN | QWEN_EXPERTS | LAYERS,
    "nemotron_h": {
        **{"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"]},
        **{"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16},
        **{"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16, "num_hidden_layers": None, **EXPERTS},
    },
    "granitemoehybrid": {
        **{"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16, "head_dim": None},
        **{"num_local_experts": 4, "shared_intermediate_size": 32, "residual_multiplier": 0.7, **LAYERS},
    },
    "lfm2": {"conv_bias": True, **CONVOLUTIONS},
    "lfm2_moe": {"num_experts": 4, "num_dense_layers": 1, **EXPERTS, **CONVOLUTIONS},
}


def save(folder, family, seed=0, **changes):
    """In each layer, the first head forgets nearly nothing and the last nearly everything."""
    settings = FAMILIES[f"{family}_text" if family in tiny.VISION_LANGUAGE else family]
    tiny.save_model(folder, family, seed, **{"num_hidden_layers": 3} | settings | changes)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-6, 3, len(weight)))
        elif name.endswith(("dt_bias", ".D", "conv1d.weight", "conv1d.bias", "conv.weight", "conv.bias")):
            weight.normal_(std=0.5)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
