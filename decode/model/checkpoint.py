"""A model on disk or on the Hub: all that can be known, and refused, before its weights load."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
)
from transformers.quantizers import AutoHfQuantizer

from decode.constants import DTYPES, WEIGHTS
from decode.core import hardware
from decode.core.hardware import can_round_weights, gpu_has_bf16
from decode.model.device_map import device_map
from decode.model.fused_llama import FAMILIES
from decode.model.lora import CONFIG as ADAPTER_CONFIG
from decode.model.lora import Adapter, without_adapter
from decode.model.supported import check_config, check_decoder_only, check_t5, refusing
from decode.model.tokenizer import ChatFormat, given_tokenizer, load_tokenizer
from decode.model.weight_checks import check_not_modelopt, check_tensors, copy_mapped_tensors
from heads import TargetSpec
from heads.spec import STATIC_ROPES
from heads.weights import find_file, hash_json, hash_weights, weight_files
from spec_common.errors import InputError, first_line, require

# For a model that states no limit. T5's relative positions have none, and its encoder's memory grows with the square.
DEFAULT_POSITIONS = 2048
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class EncoderDecoderSpec(TargetSpec):
    """The sizes are the decoder's."""


def check_takes_heads(target: TargetSpec) -> None:
    require(
        not isinstance(target, EncoderDecoderSpec),
        f"{target.name} is an encoder-decoder, and heads are for decoder-only models. "
        "Draft for it with a smaller model of its family, or with n-grams.",
    )


def _base_and_adapter(name: str, adapter: str | None) -> tuple[str, Adapter | None]:
    if not find_file(name, ADAPTER_CONFIG):
        return name, None if adapter is None else Adapter(str(adapter))
    require(adapter is None, f"{name} is an adapter, and so is {adapter}. Name the base model and one of them.")
    lora = Adapter(name)
    base = name if (Path(name) / "config.json").exists() else lora.base
    if not base or not find_file(base, "config.json"):
        raise InputError(
            f"{name} is an adapter, and there is no model at the base that it names ({base or 'none'}). "
            "Name the base as the model and this as the adapter; for a gated base, run `hf auth login`."
        )
    require(
        base == name or not find_file(base, ADAPTER_CONFIG),
        f"{name} is an adapter of {base}, which is an adapter too. Merge that one first, and name it as the model.",
    )
    return base, lora


class ModelCheckpoint:
    def __init__(
        self,
        name: str | Path,
        dtype: str = "auto",
        adapter: str | None = None,
        devices: Sequence[torch.device] | None = None,
        tokenizer: Any = None,  # a folder, a Hub name or a transformers tokenizer; by default the model's
        weights: str | None = None,  # one of WEIGHTS: a CPU rounds the weights to it, and computes in float32
    ) -> None:
        """`name` may itself be an adapter. The first of `devices` is home: it holds all but the others' layers."""
        require(dtype in DTYPES, f"dtype is {dtype!r}. Choose one of {', '.join(DTYPES)}.")
        self.devices = [hardware.default_device()] if devices is None else list(devices)
        require(self.devices, "devices is empty. Give at least one, or None for the default.")
        self.device = self.devices[0]
        self.name, self._lora = _base_and_adapter(str(name), adapter)
        self.adapter = self._lora.name if self._lora else None
        # A fine-tune may have come with its own chat template or end of turn.
        has_tokenizer = self.adapter and any(find_file(self.adapter, file) for file in TOKENIZER_FILES)
        words = self.adapter if self.adapter and has_tokenizer else self.name
        with self._explained():
            self._whole_config = config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            self.tokenizer: Any = given_tokenizer(tokenizer) or load_tokenizer(words)
        if self.adapter and not has_tokenizer and (template := find_file(self.adapter, "chat_template.jinja")):
            with self._explained():
                self.tokenizer = deepcopy(self.tokenizer)  # The caller may have given it.
                self.tokenizer.chat_template = template.read_text(encoding="utf-8")
        self.chat = ChatFormat(self.name, self.tokenizer)
        self.has_encoder: bool = config.is_encoder_decoder
        like_t5 = type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and hasattr(config, "num_decoder_layers")
        require(
            like_t5 if self.has_encoder else type(config) in MODEL_FOR_CAUSAL_LM_MAPPING,
            f"{self.name} is a {config.model_type} model, not a causal language model or a T5. Choose one of those.",
        )
        self._auto_class: Any = AutoModelForSeq2SeqLM if self.has_encoder else AutoModelForCausalLM
        self.config: Any = config.get_text_config()
        self.num_layers: int = self.config.num_decoder_layers if self.has_encoder else self.config.num_hidden_layers
        self._check_supported()
        self.dtype: torch.dtype = self._auto_dtype() if dtype == "auto" else getattr(torch, dtype)
        self.quantization = self._read_quantization()
        self.weights = weights
        require(weights in (None, *WEIGHTS), f"weights is {weights!r}. Choose {' or '.join(WEIGHTS)}, or leave it out.")
        require(
            weights is None or (can_round_weights(self.device, self.dtype) and not self.quantization),
            f"{weights} weights need a CPU, a C compiler, dtype float32 and a model that is not quantised. "
            "On a GPU, choose dtype bfloat16 or a quantised checkpoint.",
        )
        self._device_map: torch.device | dict[str, torch.device] = self.device
        if len(self.devices) > 1:
            self._device_map = device_map(self._skeleton(), self.num_layers, self.devices)
        if self._lora:
            self._lora.check(self._skeleton(), self.name)

    @property
    def weight_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.weights) if self.weights else None

    def load_model(self, **options: Any) -> Any:
        """Returns the stock transformers model, with the adapter. It does not depend on its files afterwards."""
        with self.must_fit():
            model = self._load_base(options)
            if self._lora:
                # Merged into quantised weights, the adapter would be rounded with them.
                model = self._lora.apply(model, self.name, merge=not self.quantization)
        copy_mapped_tensors(model)
        # These are cached now, while the files still hold what was loaded.
        _ = self.eos_ids
        with suppress(InputError):  # weights under an unusual file name have no hash, which only heads need
            _ = self.weights_hash
        return model.eval().requires_grad_(False)

    def _load_base(self, options: dict[str, Any]) -> Any:
        if self.quantization and self.device.type == "cpu":
            # A backend may keep tensors where `copy_mapped_tensors` does not find them.
            options = {"disable_mmap": True} | options
        with (
            self._unreadable_explained(),
            self._explained(),
            self._backend_explained(),
            without_adapter(self.name) as place,
        ):
            model, report = self._auto_class.from_pretrained(
                place,
                dtype=self.dtype,
                device_map=self._device_map,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # `check_tensors` refuses them by name
                **options,
            )
        check_tensors(self.name, model, report, (self.quantization or {}).get("quant_method"))
        return model

    @contextmanager
    def must_fit(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.name} does not fit in the free memory of {', '.join(map(str, self.devices))}. "
                "Spread it over more GPUs with --gpus, pipeline_parallel_size or the recipe key target.gpus, "
                "or name a quantised checkpoint."
            ) from error

    @cached_property
    def weights_hash(self) -> str:
        """Changes with a fine-tune, an adapter or quantisation, but not with `dtype` or `devices`."""
        parts = [hash_weights(weight_files(self.name), sample=True), self.quantization]
        if self._lora:
            parts += [hash_weights([self._lora.weights], sample=False), self._lora.settings]
        return hash_json(parts)

    @cached_property
    def eos_ids(self) -> set[int]:
        try:
            generation = GenerationConfig.from_pretrained(self.name)
        except OSError:
            generation = GenerationConfig.from_model_config(self._whole_config)
        stops: list[Any] = [generation.eos_token_id, self.tokenizer.eos_token_id]
        return {i for ids in stops if ids is not None for i in ([ids] if isinstance(ids, int) else ids)}

    @cached_property
    def max_positions(self) -> int:
        """Returns the longest text that we decode, which may be less than the model states."""
        limits = [self._stated_positions]
        for rope in self._ropes.values():
            if rope.get("rope_type") == "longrope":  # beyond this it rotates the keys already cached anew
                limits.append(rope.get("original_max_position_embeddings", self._stated_positions))
        if self.query_scaling_start:
            limits.append(self.query_scaling_start)
        return min(limits)

    @property
    def query_scaling_start(self) -> int | None:
        """Llama 4 scales its queries from this many tokens on, and counts the rows of a pass, not the positions."""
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
        def setting(name: str, default: Any) -> Any:
            """Where the layers differ, a head takes the largest value."""
            layers = self.config.per_layer_config if self.config.is_heterogeneous else [self.config]
            values = [getattr(layer, name, None) or default for layer in layers]
            return max(max(value) if isinstance(value, list | tuple) else value for value in values)

        hidden_size, heads = self.config.hidden_size, setting("num_attention_heads", 1)
        # A head attends to the whole text, as the full-attention layers do.
        rope = self._ropes.get("full_attention") or next(iter(self._ropes.values()))
        if rope.get("rope_type") not in STATIC_ROPES or rope.get("partial_rotary_factor", 1) != 1:
            rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
        has_mtp = self.config.model_type == "deepseek_v3" and setting("num_nextn_predict_layers", 0)
        return (EncoderDecoderSpec if self.has_encoder else TargetSpec)(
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
            rope=dict(rope),
            native_mtp=json.loads(self.config.to_json_string(use_diff=False)) if has_mtp else None,
            family=self.config.model_type,
        )

    def check_prompt(self, prompt: Sequence[int], room: int | None = None) -> None:
        """`room` is the context, where it is less than the model's."""
        room, vocab_size = self.max_positions if room is None else room, self.config.vocab_size
        require(prompt, "The prompt is empty. Give at least one token.")
        require(
            len(prompt) < room,
            f"The prompt has {len(prompt)} tokens, and the context holds {room}, the reply included. Shorten it.",
        )
        require(
            min(prompt) >= 0 and max(prompt) < vocab_size,
            f"The prompt has token ids outside 0 to {vocab_size - 1}. Encode it with this model's tokenizer.",
        )

    def _check_supported(self) -> None:
        models: Any = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if self.has_encoder else MODEL_FOR_CAUSAL_LM_MAPPING
        with self._explained(), refusing(self.name, models[type(self._whole_config)].__name__):
            check_config(self.config)
            if self.has_encoder:
                check_t5(self._skeleton())
            elif self.config.model_type not in FAMILIES:  # of these we know that the config tells all
                check_decoder_only(self._skeleton(), self.num_layers)

    def _skeleton(self) -> Any:
        """The model's modules and shapes, without weights."""
        with torch.device("meta"):
            return self._auto_class.from_config(deepcopy(self._whole_config), trust_remote_code=False)

    def _read_quantization(self) -> dict[str, Any] | None:
        configs = (self._whole_config, self.config)
        found = next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None)
        if found is None:
            check_not_modelopt(self.name)
        with self._explained():
            known = found is None or AutoHfQuantizer.supports_quant_method(found)
        # transformers would go on, and read the integers as weights or leave the layers random.
        require(
            known,
            f"{self.name} is quantised with {(found or {}).get('quant_method')}, which transformers cannot load. "
            "Upgrade transformers, or choose another checkpoint.",
        )
        return found

    def _auto_dtype(self) -> torch.dtype:
        if self.device.type == "cpu":
            return torch.float32
        return torch.bfloat16 if gpu_has_bf16() and self.config.dtype != torch.float16 else torch.float16

    @contextmanager
    def _unreadable_explained(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, UnpicklingError, EOFError, KeyError) as error:
            raise InputError(
                f"The weights of {self.name} cannot be loaded: {first_line(error).rstrip('.')}. "
                "Fetch or save the model again, whole, with the config that belongs to it."
            ) from error

    @contextmanager
    def _backend_explained(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, RuntimeError) as error:
            if not self.quantization or isinstance(error, torch.OutOfMemoryError):
                raise
            advice = "Install that package" if isinstance(error, ImportError) else "Choose another checkpoint or device"
            raise InputError(
                f"{self.name} is quantised with {self.quantization.get('quant_method', 'bitsandbytes')}, "
                f"which cannot run here: {first_line(error).rstrip('.')}. {advice}."
            ) from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except StrictDataclassError as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise InputError(f"The config of {self.name} is not valid: {reason}. Correct its config.json.") from error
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
