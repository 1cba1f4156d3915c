"""The published shapes of the models that the shipped recipes name."""

from transformers import DeepseekV3Config, LlamaConfig, Qwen3Config

CONFIGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
    "meta-llama/Llama-3.1-8B-Instruct": LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    ),
    "Qwen/Qwen3-8B": Qwen3Config(intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8),
    "deepseek-ai/DeepSeek-V3": DeepseekV3Config(),  # whose defaults are that model's
}
