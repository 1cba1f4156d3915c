"""Defines the model shapes at which the self-test can run."""

from transformers import LlamaConfig


def _llama(layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int, vocab_size: int) -> LlamaConfig:
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab_size,
        max_position_embeddings=8192,
    )


MODELS = {
    "8b": _llama(32, 4096, 14336, 32, 8, 128256),  # Llama-3.1-8B
    "135m": _llama(30, 576, 1536, 9, 3, 49152),  # SmolLM2-135M
    "tiny": _llama(2, 64, 96, 4, 2, 512),
}
