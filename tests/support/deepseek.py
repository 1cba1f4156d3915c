"""Saves a tiny DeepSeek-V3 checkpoint with an MTP module, under the names and in the shards of the released one."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

LAYERS = 2
PREFIX = f"model.layers.{LAYERS}."
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 80}


def module_tensors():
    def mlp(stem):
        return {f"{stem}.gate_proj": (16, 64), f"{stem}.up_proj": (16, 64), f"{stem}.down_proj": (64, 16)}

    norms = ("enorm", "hnorm", "input_layernorm", "post_attention_layernorm", "shared_head.norm")
    shapes = {
        **dict.fromkeys(norms, (64,)),
        **dict.fromkeys(("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"), (16,)),
        **dict.fromkeys(("embed_tokens", "shared_head.head"), (tiny.VOCAB_SIZE, 64)),
        "eh_proj": (64, 128),
        "self_attn.q_a_proj": (16, 64),
        "self_attn.q_b_proj": (4 * 24, 16),
        "self_attn.kv_a_proj_with_mqa": (24, 64),
        "self_attn.kv_b_proj": (4 * 28, 16),
        "self_attn.o_proj": (64, 4 * 12),
        "mlp.gate": (4, 64),
        **mlp("mlp.shared_experts"),
        **{name: shape for expert in range(4) for name, shape in mlp(f"mlp.experts.{expert}").items()},
    }
    torch.manual_seed(2)
    tensors = {f"{name}.weight": 0.15 * torch.randn(shape) + (len(shape) == 1) for name, shape in shapes.items()}
    tensors["mlp.gate.e_score_correction_bias"] = 0.1 * torch.randn(4)
    return {PREFIX + name: tensor for name, tensor in tensors.items()}


def save(folder, module=None, **options):
    rope = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    tiny.save_model(folder, "deepseek_v3", num_hidden_layers=LAYERS, rope_parameters=rope, **tiny.DEEPSEEK, **options)
    (folder / "model.safetensors").rename(folder / SHARDS[0])
    save_file(module_tensors() if module is None else module, folder / SHARDS[1], {"format": "pt"})
    weight_map = {name: shard for shard in SHARDS for name in load_file(folder / shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder
