"""Shrinks the default config of any transformers family, and keeps its kinds of layers and its other settings."""

from typing import Any

from transformers import CONFIG_MAPPING

from tests.support.tiny import VOCAB_SIZE

WINDOW = 16
NUM_LAYERS = 4
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
# A setting that is larger than its number is cut to it.
NAMES_BY_LIMIT = {
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_kv_shared_layers max_window_layers zero_expert_num",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_kv_heads swa_num_attention_heads swa_num_key_value_heads num_query_groups
        linear_num_key_heads linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts
        moe_num_experts num_blocks conf_num_hidden_layers""",
    8: "mamba_n_heads mamba_num_heads rotary_dim hidden_size_per_layer_input",
    WINDOW: """sliding_window sliding_window_size window_size local_attention attention_window_size attention_chunk_size
        floor_scale original_max_position_embeddings""",
    32: """head_dim swa_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_d_state
        ssm_state_size d_head dim_head query_pre_attn_scalar""",
    64: """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim
        decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp dff d_inner dim_ff
        shared_experts_intermediate_size moe_shared_expert_intermediate_size dense_intermediate_size mlp_dim
        first_dense_intermediate_size mlp_only_intermediate_size prefix_dense_intermediate_size qk_head_dim""",
    128: """hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        out_hidden_size adapter_out_dim lru_width text_hidden_size adapter_in_dim adapter_input_size""",
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
}
LIMITS = {name: limit for limit, names in NAMES_BY_LIMIT.items() for name in names.split()}
LIMITS |= dict.fromkeys(LAYER_COUNTS, NUM_LAYERS)


def _mrope(sections: list[int]) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}}


# The defaults of these families need more than smaller sizes.
CHANGES: dict[str, dict[str, Any]] = {
    **{family: {"head_dim": 32} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"], _mrope([4, 6, 6])),
    **dict.fromkeys(["glm4v_text", "glm_ocr_text"], _mrope([4, 6, 6])),
    "glm4v_moe_text": _mrope([2, 3, 3]),
    "ernie4_5_vl_moe_text": _mrope([6, 6, 4]),
    "cosmos3_edge_text": _mrope([4, 6, 6]),
    "cohere_compass_text": {"rope_parameters": {"full_attention": _mrope([6, 6, 4])["rope_parameters"]}},
    "hunyuan_vl_text": {"head_dim": 32, **_mrope([4, 4, 4, 4])},
    "mistral4": {"head_dim": 64},
    "kolibri1_1": {"index_num_heads": 1},
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32},
    "chameleon": {"vocabulary_map": {}},
    "reformer": {"axial_pos_embds_dim": [64, 64]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_d_head": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 2},
}
# This family has no valid default config.
REQUIRED = {"gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}}


def tiny_config(family: str) -> Any:
    config_class: Any = CONFIG_MAPPING[family]
    return config_class(**_small_settings(config_class(**REQUIRED.get(family, {}))))


def _small_settings(config: Any) -> dict[str, Any]:
    """Returns only what must change, so that the config derives the rest again."""
    stated = config.to_dict()
    num_layers = next((stated[name] for name in LAYER_COUNTS if stated.get(name)), 0)
    by_layer = {
        name: value for name, value in stated.items() if isinstance(value, list | tuple) and len(value) == num_layers
    }
    kept = _layers_to_keep(list(by_layer.values()))
    small: dict[str, Any] = {}
    for name, value in stated.items():
        if name in config.sub_configs and value is not None:
            inner = getattr(config, name)
            small[name] = {"model_type": inner.model_type} | _small_settings(inner)
        elif name in by_layer and num_layers > NUM_LAYERS:
            small[name] = [_cut(name, value[index]) for index in kept]
        elif name in LIMITS:
            small[name] = _cut(name, value)
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            small[name] = int(name == "eos_token_id")
        elif name in ("initializer_range", "init_std"):
            small[name] = 0.1  # With smaller weights, attention would hardly change the text.
        elif name == "is_decoder":
            small[name] = True
        elif name == "rope_parameters" and value:
            small[name] = {key: _cut(key, setting) for key, setting in value.items()}
    if config.model_type == "gemma4_assistant":  # All its layers must be shared.
        small["text_config"]["num_kv_shared_layers"] = NUM_LAYERS
    return small | CHANGES.get(config.model_type, {})


def _cut(name: str, value: Any) -> Any:
    limit = LIMITS.get(name.removesuffix("_per_layer") if name not in LIMITS else name)
    return min(value, limit) if limit and type(value) is int else value


def _layers_to_keep(settings: list[Any]) -> list[int]:
    """Picks the first layer of each kind, and then the last layers."""
    kinds = [repr(kind) for kind in zip(*settings, strict=True)]
    firsts = sorted({kinds.index(kind) for kind in kinds})[:NUM_LAYERS]
    others = [index for index in reversed(range(len(kinds))) if index not in firsts]
    return sorted([*firsts, *others][:NUM_LAYERS])
