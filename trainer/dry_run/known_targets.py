"""Holds the published configs of the models in the shipped recipes, so that a dry run needs no network or login."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, models
from torch.distributed.device_mesh import DeviceMesh
from transformers import (
    DeepseekV3Config,
    GptOssConfig,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    Qwen3_5TextConfig,
    Qwen3Config,
)

from decode.model.checkpoint import ModelCheckpoint
from heads import HeadConfig
from heads.models.draft_model import DraftModelConfig

SMOLLM_2: dict = {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
LLAMA_3: dict = {
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN_3_5: dict = {
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
BLOCK_FP8: dict = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
CONFIGS: dict[str, PreTrainedConfig] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        **SMOLLM_2,
    ),
    "HuggingFaceTB/SmolLM2-360M-Instruct": LlamaConfig(
        hidden_size=960,
        intermediate_size=2560,
        num_hidden_layers=32,
        num_attention_heads=15,
        num_key_value_heads=5,
        **SMOLLM_2,
    ),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, num_attention_heads=32, **SMOLLM_2
    ),
    "meta-llama/Llama-3.1-8B-Instruct": LlamaConfig(intermediate_size=14336, **LLAMA_3),
    "meta-llama/Llama-3.3-70B-Instruct": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **LLAMA_3
    ),
    "Qwen/Qwen3-8B": Qwen3Config(
        intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, max_position_embeddings=40960
    ),
    # Of these two, only the language model is loaded.
    "Qwen/Qwen3.5-4B": Qwen3_5TextConfig(
        hidden_size=2560, intermediate_size=9216, tie_word_embeddings=True, **QWEN_3_5
    ),
    "Qwen/Qwen3.5-27B": Qwen3_5TextConfig(
        hidden_size=5120,
        intermediate_size=17408,
        num_hidden_layers=64,
        num_attention_heads=24,
        linear_num_value_heads=48,
        **QWEN_3_5,
    ),
    "openai/gpt-oss-20b": GptOssConfig(num_hidden_layers=24, num_local_experts=32),
    "deepseek-ai/DeepSeek-V3": DeepseekV3Config(**BLOCK_FP8),  # whose defaults are that model's
}


def with_known_shapes(head: HeadConfig) -> HeadConfig:
    """Fills in the architecture of a draft model that is known and is not a local path."""
    if isinstance(head, DraftModelConfig) and head.model in CONFIGS and not Path(head.model).exists():
        return replace(head, architecture=CONFIGS[head.model].to_diff_dict())
    return head


def shapes_of(
    name: str, dtype: str, adapter: str | None = None, revision: str | None = None, mesh: DeviceMesh | None = None
) -> ModelCheckpoint:
    """Returns a checkpoint for planning. For a known model that is not a local path, only its config is usable."""
    if name not in CONFIGS or Path(name).exists():
        return ModelCheckpoint(name, dtype, adapter, revision=revision, tensor_parallel=mesh)
    with TemporaryDirectory() as folder:
        CONFIGS[name].save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?"))).save_pretrained(folder)
        return ModelCheckpoint(folder, dtype, adapter, tensor_parallel=mesh)
