"""Describes a model on disk or on the Hub, and refuses one that cannot run, before its weights are loaded."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig
from transformers.quantizers import AutoHfQuantizer

from decode.model.layers.fused_llama import FAMILIES
from decode.model.lora import base_and_adapter
from decode.model.revision import find_commit, pin_revision
from decode.model.supported import check_config, check_decoder_only, check_t5, refusing
from decode.model.tokenizer import ChatFormat, given_tokenizer, load_tokenizer
from decode.model.vision_language import model_classes
from decode.model.weight_loading import explaining_build_errors, explaining_load_errors
from heads.mtp_families import native_mtp_config
from heads.quantization.schemes import find_settings, read_schemes
from heads.spec import TargetSpec, rope_for_heads
from heads.weights import find_file, hash_json, hash_weights, weight_files
from spec_common.errors import InputError, require

# This limits a model that states no limit. T5's relative positions have none, and its encoder's memory is quadratic.
DEFAULT_POSITIONS = 2048
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class EncoderDecoderSpec(TargetSpec):
    """Describes an encoder-decoder model by the sizes of its decoder."""


def check_takes_heads(target: TargetSpec) -> None:
    require(
        not isinstance(target, EncoderDecoderSpec),
        f"{target.name} is an encoder-decoder, and heads are for decoder-only models. "
        "Draft for it with a smaller model of its family, or with n-grams.",
    )


class ModelDescription:
    """Holds what a model's files say of it, whatever its dtype and devices: its config, tokenizer and limits."""

    def __init__(self, name: str | Path, adapter: str | None, tokenizer: Any, revision: str | None) -> None:
        self.revision = revision
        # Whatever reads a file of the model must give this as its revision.
        self.pinned_commit = None if revision is None else pin_revision(str(name), revision)
        self.name, self._lora = base_and_adapter(str(name), adapter, self.pinned_commit)
        self.adapter = self._lora.name if self._lora else None
        with explaining_load_errors(self.name):
            self._whole_config = AutoConfig.from_pretrained(
                self.name, revision=self.pinned_commit, trust_remote_code=False
            )
        self.commit = self.pinned_commit or find_commit(self.name)
        self.tokenizer: Any = self._load_tokenizer(tokenizer)
        self.chat = ChatFormat(self.name, self.tokenizer)

        self.has_encoder: bool = self._whole_config.is_encoder_decoder
        self._auto_class, self._model_class = self._find_classes()
        self.config: Any = self._whole_config.get_text_config()
        self.num_layers: int = getattr(
            self.config, "num_decoder_layers" if self.has_encoder else "num_hidden_layers", 0
        )
        self._check_supported()

        stated = getattr(self._whole_config, "quantization_config", None)
        stated = stated or getattr(self.config, "quantization_config", None)
        self.quantization = find_settings(self.name, self.pinned_commit, stated)
        self.schemes = read_schemes(self.name, self.quantization)  # None if transformers reads the weights
        self._check_quantization()

    @cached_property
    def weights_hash(self) -> str:
        """Returns a hash that changes with a fine-tune, an adapter or quantisation, and not with dtype or devices."""
        parts = [hash_weights(weight_files(self.name, revision=self.pinned_commit), sample=True), self.quantization]
        if self._lora:
            parts += [hash_weights([self._lora.weights], sample=False), self._lora.settings]
        return hash_json(parts)

    @cached_property
    def eos_ids(self) -> set[int]:
        """Returns the EOS tokens of the generation config and of the tokenizer."""
        try:
            generation = GenerationConfig.from_pretrained(self.name, revision=self.pinned_commit or "main")
        except OSError:
            generation = GenerationConfig.from_model_config(self._whole_config)
        eos_ids: set[int] = set()
        stated: list[Any] = [generation.eos_token_id, self.tokenizer.eos_token_id]
        for ids in stated:
            if isinstance(ids, int):
                eos_ids.add(ids)
            elif ids is not None:
                eos_ids.update(ids)
        return eos_ids

    @cached_property
    def max_positions(self) -> int:
        """Returns the longest text that we decode, which may be less than the model states."""
        limits = [self._stated_positions]
        for rope in self._ropes.values():
            if rope.get("rope_type") == "longrope":  # Beyond this length, the cached keys would need a new rotation.
                limits.append(rope.get("original_max_position_embeddings", self._stated_positions))
        if self.query_scaling_start:
            limits.append(self.query_scaling_start)
        return min(limits)

    @property
    def query_scaling_start(self) -> int | None:
        """Returns the length from which Llama 4 scales its queries. It counts the rows of a pass, not positions."""
        return self.config.floor_scale if getattr(self.config, "attn_temperature_tuning", False) else None

    @property
    def _stated_positions(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or DEFAULT_POSITIONS

    @property
    def _ropes(self) -> dict[str, dict[str, Any]]:
        """Returns the RoPE settings by layer type. Most models state one for all layers."""
        stated = getattr(self.config, "rope_parameters", None) or {}
        by_type = {kind: rope for kind, rope in stated.items() if isinstance(rope, dict)}
        return by_type or {"full_attention": stated}

    @cached_property
    def spec(self) -> TargetSpec:
        """Returns what a head needs to know about this model."""
        setting = self._largest_setting
        hidden_size = self.config.hidden_size
        heads = setting("num_attention_heads", 1)
        # A head attends to the whole text, as the full-attention layers do.
        rope = self._ropes.get("full_attention") or next(iter(self._ropes.values()))
        spec_class = EncoderDecoderSpec if self.has_encoder else TargetSpec
        return spec_class(
            name=self.name,
            tokenizer_hash=hash_json(sorted(self.tokenizer.get_vocab().items())),
            vocab_size=self.config.vocab_size,
            num_layers=self.num_layers,
            hidden_size=hidden_size,
            intermediate_size=setting("intermediate_size", 4 * hidden_size),
            num_heads=heads,
            num_kv_heads=setting("num_key_value_heads", heads),
            head_dim=setting("head_dim", hidden_size // heads),
            norm_eps=setting("rms_norm_eps", 1e-6),
            max_positions=self._stated_positions,  # SGLang refuses a head that states less than its target
            rope=rope_for_heads(rope),
            native_mtp=native_mtp_config(self._whole_config),
            family=self.config.model_type,
            revision=self.revision,
            commit=self.commit,
        )

    def check_prompt(self, prompt: Sequence[int], room: int | None = None) -> None:
        """Refuses a prompt that cannot be continued. `room` is the context length, if it is below the model's."""
        if room is None:
            room = self.max_positions
        vocab_size = self.config.vocab_size
        require(prompt, "The prompt is empty. Give at least one token.")
        require(
            len(prompt) < room,
            f"The prompt has {len(prompt)} tokens, and the context holds {room}, the reply included. Shorten it.",
        )
        require(
            min(prompt) >= 0 and max(prompt) < vocab_size,
            f"The prompt has token ids outside 0 to {vocab_size - 1}. Encode it with this model's tokenizer.",
        )

    def _load_tokenizer(self, given: Any) -> Any:
        """Returns the given tokenizer, or else the adapter's or the model's. An adapter may bring a chat template."""
        with explaining_load_errors(self.name):
            if self.adapter and any(find_file(self.adapter, file) for file in TOKENIZER_FILES):
                return given_tokenizer(given) or load_tokenizer(self.adapter)
            tokenizer = given_tokenizer(given) or load_tokenizer(self.name, self.pinned_commit)
            template = find_file(self.adapter, "chat_template.jinja") if self.adapter else None
            if template:
                tokenizer = deepcopy(tokenizer)  # It may be the caller's.
                tokenizer.chat_template = template.read_text(encoding="utf-8")
            return tokenizer

    def _largest_setting(self, name: str, default: Any) -> Any:
        """Returns a setting of the config. Where the layers differ in it, a head takes the largest value."""
        layers = self.config.per_layer_config if self.config.is_heterogeneous else [self.config]
        values = [getattr(layer, name, None) or default for layer in layers]
        return max(max(value) if isinstance(value, list | tuple) else value for value in values)

    def _find_classes(self) -> tuple[Any, Any]:
        classes = model_classes(self._whole_config)
        if classes is None:
            raise InputError(
                f"{self.name} is a {self._whole_config.model_type} model, not a causal language model or a T5. "
                "Choose one of those."
            )
        return classes

    def _check_supported(self) -> None:
        with explaining_load_errors(self.name), refusing(self.name, self._model_class.__name__):
            check_config(self.config)
            if self.has_encoder:
                check_t5(self._skeleton())
            elif self._whole_config.model_type not in FAMILIES:  # For those families, the config check is enough.
                check_decoder_only(self._skeleton(), self.num_layers)

    def _skeleton(self) -> Any:
        """Builds the model on the meta device, which gives its modules and shapes without any weights."""
        with explaining_build_errors(self.name), torch.device("meta"):
            return self._auto_class.from_config(deepcopy(self._whole_config), trust_remote_code=False)

    def _check_quantization(self) -> None:
        found = self.quantization
        with explaining_load_errors(self.name):
            known = found is None or self.schemes or AutoHfQuantizer.supports_quant_method(found)
        # transformers would go on, and read the integers as weights or leave the layers random.
        require(
            known,
            f"{self.name} is quantised with {(found or {}).get('quant_method')}, which transformers cannot load. "
            "Upgrade transformers, or choose another checkpoint.",
        )
