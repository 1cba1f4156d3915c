"""A model on disk or on the Hub: all that can be known, and refused, before its weights load."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from jinja2 import TemplateError
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from heads import TargetSpec
from heads.errors import InputError, first_line, require

Message = dict[str, Any]

DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
# Rope types whose angles depend on the position alone. The others change with the length of the pass.
STATIC_ROPES = ("default", "linear", "llama3", "yarn")


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def check_prompt(prompt: Sequence[int], room: int, vocab_size: int) -> None:
    require(prompt, "The prompt is empty. Give at least one token.")
    require(
        len(prompt) < room,
        f"The prompt has {len(prompt)} tokens, and the context holds {room}, the reply included. Shorten it.",
    )
    require(
        min(prompt) >= 0 and max(prompt) < vocab_size,
        f"The prompt has token ids outside 0 to {vocab_size - 1}. Encode it with this model's tokenizer.",
    )


class ModelSource:
    def __init__(
        self,
        name: str | Path,
        dtype: str = "auto",
        adapter: str | None = None,
        devices: Sequence[torch.device] | None = None,
    ) -> None:
        require(dtype in DTYPES, f"dtype is {dtype!r}. Choose one of {', '.join(DTYPES)}.")
        self.name, self.adapter, self.devices = str(name), adapter, list(devices or [default_device()])
        self.device = self.devices[0]
        with self._explained():
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        require(
            type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder,
            f"{name} is a {config.model_type} model, not a causal language model. Choose a decoder-only one.",
        )
        self.config: Any = config.get_text_config()
        self.dtype: torch.dtype = self._auto_dtype() if dtype == "auto" else getattr(torch, dtype)

    def load_model(self, **options: Any) -> Any:
        """The stock transformers model."""
        with self._explained():
            model: Any = AutoModelForCausalLM.from_pretrained(
                self.name, dtype=self.dtype, device_map=self.device, trust_remote_code=False, **options
            )
        return model.eval().requires_grad_(False)

    @cached_property
    def max_positions(self) -> int:
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # beyond this it rotates the keys already cached anew
            return rope.get("original_max_position_embeddings", self.config.max_position_embeddings)
        return getattr(self.config, "max_position_embeddings", None) or 2048

    @cached_property
    def spec(self) -> TargetSpec:
        def setting(name: str, default: Any) -> Any:
            return getattr(self.config, name, None) or default

        hidden_size, heads = self.config.hidden_size, self.config.num_attention_heads
        rope = setting("rope_parameters", {})
        if rope.get("rope_type") not in STATIC_ROPES or rope.get("partial_rotary_factor", 1) != 1:
            rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
        has_mtp = self.config.model_type == "deepseek_v3" and setting("num_nextn_predict_layers", 0)
        vocabulary = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        return TargetSpec(
            name=self.name,
            tokenizer_hash=hashlib.sha256(vocabulary.encode()).hexdigest()[:16],
            vocab_size=self.config.vocab_size,
            num_layers=self.config.num_hidden_layers,
            hidden_size=hidden_size,
            intermediate_size=setting("intermediate_size", 4 * hidden_size),
            num_heads=heads,
            num_kv_heads=setting("num_key_value_heads", heads),
            head_dim=setting("head_dim", hidden_size // heads),
            norm_eps=setting("rms_norm_eps", 1e-6),
            max_positions=self.max_positions,
            rope=dict(rope),
            native_mtp=json.loads(self.config.to_json_string(use_diff=False)) if has_mtp else None,
        )

    def chat_text(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """A chat as the model should see it. One without a template gets the messages as plain text."""
        if self.tokenizer.chat_template is None:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The chat template of {self.name} refuses a chat: {first_line(error)}. Change its roles."
            ) from error

    def chat_ids(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for the next reply. A template writes its own special tokens."""
        untemplated = self.tokenizer.chat_template is None
        return self.tokenizer.encode(self.chat_text(messages), add_special_tokens=untemplated)

    def _auto_dtype(self) -> torch.dtype:
        if self.device.type == "cpu":
            return torch.float32
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 and self.config.dtype != torch.float16 else torch.float16

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
                advice = f"is gated. Ask for access at https://huggingface.co/{self.name}, then run"
                raise InputError(f"{self.name} {advice} `hf auth login`.") from error
            if Path(self.name).exists() or isinstance(error, ValueError):
                raise InputError(
                    f"{self.name} cannot be loaded: {first_line(error).rstrip('.')}. "
                    "Name a model with a config, weights and a tokenizer that transformers knows."
                ) from error
            raise InputError(
                f"There is no model at {self.name}: it is not a folder, and the Hub does not give it. "
                "Check the name and the network; for a private or gated model, run `hf auth login`."
            ) from error
