"""Lists the model families that the tests build."""

from tests.support import tiny

NO_GQA = {"num_key_value_heads": None, "head_dim": None}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA_4 = {
    **{"sliding_window": 8, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    **{"vocab_size_per_layer_input": tiny.VOCAB_SIZE, "hidden_size_per_layer_input": 8},
}
SUPPORTED = {
    "qwen2": {},
    "qwen3": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {"sliding_window": 8},
    "phi3": {},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 2.0},
    "cohere": {},
    "gpt2": NO_GQA,
    "gpt_neox": NO_GQA,
    "gpt_bigcode": NO_GQA,
    "opt": {"ffn_dim": 96, **NO_GQA},
    "deepseek_v3": tiny.DEEPSEEK,
    "gemma3": {"sliding_window": 8},
    "gemma4_text": GEMMA_4,
    "gemma4": GEMMA_4 | {"final_logit_softcapping": 3.0},
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral3": {},
    "qwen3_vl": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
}
