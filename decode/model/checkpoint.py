"""Describes a model on disk or on the Hub, and refuses one that cannot run, before its weights are loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, GenerationConfig
from transformers.quantizers import AutoHfQuantizer

from decode.constants import DTYPES, WEIGHTS
from decode.core import hardware
from decode.core.hardware import can_round_weights, gpu_has_bf16
from decode.model.device_map import device_map
from decode.model.layers.fused_llama import FAMILIES, reason_not_to_fuse
from decode.model.lora import CONFIG as ADAPTER_CONFIG
from decode.model.lora import Adapter
from decode.model.quantization.loading import QuantizedCheckpoint
from decode.model.revision import find_commit, pin_revision
from decode.model.sharding.plan import ShardPlan, plan_shards
from decode.model.sharding.shard import Shard
from decode.model.supported import check_config, check_decoder_only, check_t5, refusing
from decode.model.tokenizer import ChatFormat, given_tokenizer, load_tokenizer
from decode.model.vision_language import drop_towers, model_classes
from decode.model.weight_loading import (
    copy_mapped_tensors,
    explaining_build_errors,
    explaining_load_errors,
    load_pretrained,
)
from heads.mtp_families import native_mtp_config
from heads.quantization.schemes import find_settings, read_schemes
from heads.spec import TargetSpec, rope_for_heads
from heads.weights import find_file, hash_json, hash_weights, weight_files
from spec_common.errors import InputError, require

# This limits a model that states no limit. T5's relative positions have none, and its encoder's memory is quadratic.
DEFAULT_POSITIONS = 2048
ONE_RANK_QUANTIZATION = (
    "only transformers reads its quantisation. Choose a checkpoint in block FP8, compressed-tensors, ModelOpt or "
    "MXFP4, or use one rank."
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class EncoderDecoderSpec(TargetSpec):
    """Describes an encoder-decoder model by the sizes of its decoder."""


def check_takes_heads(target: TargetSpec) -> None:
    require(
        not isinstance(target, EncoderDecoderSpec),
        f"{target.name} is an encoder-decoder, and heads are for decoder-only models. "
        "Draft for it with a smaller model of its family, or with n-grams.",
    )


def _base_and_adapter(name: str, adapter: str | None, commit: str | None) -> tuple[str, Adapter | None]:
    """Returns the base model's name and the adapter, if there is one. `name` may itself be an adapter."""
    if not find_file(name, ADAPTER_CONFIG, commit):
        return name, None if adapter is None else Adapter(str(adapter))
    require(adapter is None, f"{name} is an adapter, and so is {adapter}. Give the base model and one of them.")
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
    """Holds a model's config, tokenizer, dtype and placement. Only `load_model` loads its weights."""

    def __init__(
        self,
        name: str | Path,
        dtype: str = "auto",
        adapter: str | None = None,
        devices: Sequence[torch.device] | None = None,
        tokenizer: Any = None,  # a folder, a Hub name or a transformers tokenizer; by default the model's
        weights: str | None = None,  # one of WEIGHTS: a CPU rounds the weights to it, and computes in float32
        revision: str | None = None,  # a branch, tag or commit of a model on the Hub
        tensor_parallel: DeviceMesh | None = None,  # the ranks that split the layers; each makes the same calls
    ) -> None:
        """`name` may itself be an adapter. The first of `devices` is the primary device."""
        require(dtype in DTYPES, f"dtype is {dtype!r}. Choose one of {', '.join(DTYPES)}.")
        self.devices = [hardware.default_device()] if devices is None else list(devices)
        require(self.devices, "devices is empty. Give at least one, or None for the default.")
        self.device = self.devices[0]
        self.revision = revision
        # Whatever reads a file of the model must give this as its revision.
        self.pinned_commit = None if revision is None else pin_revision(str(name), revision)
        self.name, self._lora = _base_and_adapter(str(name), adapter, self.pinned_commit)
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

        self.dtype: torch.dtype = self._auto_dtype() if dtype == "auto" else getattr(torch, dtype)
        stated = getattr(self._whole_config, "quantization_config", None)
        stated = stated or getattr(self.config, "quantization_config", None)
        self.quantization = find_settings(self.name, self.pinned_commit, stated)
        self.schemes = read_schemes(self.name, self.quantization)  # None if transformers reads the weights
        self._check_quantization()
        self.weights = weights
        self._check_weight_dtype()

        self.tensor_parallel = tensor_parallel
        self.shard: Shard | None = None
        if tensor_parallel is not None and tensor_parallel.size() > 1:
            self.shard = Shard(self.plan_shards(tensor_parallel.size()), tensor_parallel)

        # A shard is cut on the host, and then moved.
        self._device_map: torch.device | dict[str, torch.device] = torch.device("cpu") if self.shard else self.device
        if len(self.devices) > 1:
            self._device_map = device_map(self._skeleton(), self.num_layers, self.devices)
        if self._lora:
            self._lora.check(self._skeleton(), self.name)

    @property
    def weight_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.weights) if self.weights else None

    def plan_shards(self, size: int) -> ShardPlan:
        """Plans how `size` ranks split this model, or refuses. It needs no weights and no process group."""
        refused = f"{self.name} ({self.config.model_type}) cannot be split among {size} tensor-parallel ranks"
        require(
            len(self.devices) == 1,
            f"{refused}: its layers are also spread over {len(self.devices)} GPUs in turn. "
            "Choose either tensor parallelism or pipeline parallelism.",
        )
        require(not self.has_encoder, f"{refused}: it is an encoder-decoder. Use one rank.")
        require(self.schemes or not self.quantization, f"{refused}: {ONE_RANK_QUANTIZATION}")
        plan = plan_shards(self._skeleton(), self.num_layers, size)
        require(plan.blocks or plan.reasons, f"{refused}: transformers has no plan for its family. Use one rank.")
        require(plan.blocks, f"{refused}: {plan.explain_whole_blocks()}. Choose another number of ranks.")
        return plan

    def load_model(
        self, convert: Callable[[Any], None] | None = None, keep_quantized: bool = False, **options: Any
    ) -> Any:
        """Returns the stock transformers model, with the adapter. It does not depend on its files afterwards.

        `convert` may change the model while its weights are still mapped from those files.
        `keep_quantized` puts our own modules in place of those that have a GPU kernel for their quantised weights.
        With `tensor_parallel`, the model has this rank's part of the layers, and all ranks must run it together.
        """
        options.setdefault("dtype", self.dtype)
        options.setdefault("device_map", self._device_map)
        shard = self.shard
        quantized = None
        if self.schemes:
            quantized = QuantizedCheckpoint.open(self.name, self.pinned_commit, self.schemes, self.config.model_type)
        with self.explaining_out_of_memory():
            if quantized:
                model = self._load_quantized(quantized, keep_quantized, options)
            else:
                model = self._load_pretrained(options)
            if self._lora:
                # Merged into weights that stay quantised, the adapter would be rounded with them.
                model = self._lora.apply(model, self.name, merge=bool(quantized) or not self.quantization)
            drop_towers(model)
            if shard and (self._lora or not quantized):  # Otherwise the weights were cut with their scales.
                shard.keep_parts(model)
            if convert:
                convert(model)
            if shard:
                shard.connect(model.to(self.device))
        copy_mapped_tensors(model)
        # These are cached now, while the files still hold what was loaded.
        _ = self.eos_ids
        with suppress(InputError):  # weights under an unusual file name have no hash, which only heads need
            _ = self.weights_hash
        return model.eval().requires_grad_(False)

    def _load_pretrained(self, options: dict[str, Any]) -> Any:
        shard = self.shard
        require(
            (self.quantization or {}).get("quant_method") != "modelopt",
            f"{self.name} is quantised with NVIDIA ModelOpt, in a layout of tensors that we do not read, such as "
            "Llama 4's stacked experts. Choose another checkpoint.",
        )
        require(not (shard and self.quantization), f"{self.name} cannot be split among ranks: {ONE_RANK_QUANTIZATION}")
        if self.quantization and self.device.type == "cpu":
            # A quantisation backend may keep tensors where `copy_mapped_tensors` does not find them.
            options.setdefault("disable_mmap", True)
        reader = self._auto_class
        if shard and not self._lora:  # An adapter is merged into whole weights.
            reader = shard.reader_of(self._model_class, self._whole_config)
        return load_pretrained(reader, self.name, self.quantization, revision=self.pinned_commit, **options)

    def _load_quantized(self, quantized: QuantizedCheckpoint, keep_quantized: bool, options: dict[str, Any]) -> Any:
        if self._lora:
            return quantized.load(self._skeleton(), None, "an adapter is merged into them", False, **options)
        if self.shard:
            options["device_map"] = self.device
        reason_to_expand = None if keep_quantized else "they are loaded as a plain transformers model"
        merges = reason_not_to_fuse(self.config, self.dtype, len(self.devices)) is None
        return quantized.load(self._skeleton(), self.shard, reason_to_expand, merges, **options)

    def build_model(self) -> Any:
        """Returns what `load_model` does, with random weights on torch's default device."""
        model = self._auto_class.from_config(deepcopy(self._whole_config), dtype=self.dtype, trust_remote_code=False)
        drop_towers(model)
        if self.shard:
            self.shard.keep_parts(model)
            self.shard.connect(model)
        return model.eval().requires_grad_(False)

    @contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """Turns an out-of-memory error into advice on how to make the model fit."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            options = "--gpus, pipeline_parallel_size or the recipe key target.gpus"
            if self.shard:  # Those cannot be combined with tensor parallelism.
                options = "--tensor-parallel-size, tensor_parallel_size or the recipe key target.tensor_parallel"
            raise InputError(
                f"{self.name} does not fit in the free memory of {', '.join(map(str, self.devices))}. "
                f"Spread it over more GPUs with {options}, or name a quantised checkpoint."
            ) from error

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

    def _check_weight_dtype(self) -> None:
        weights = self.weights
        has_plain_weights = self.schemes or not self.quantization
        require(weights in (None, *WEIGHTS), f"weights is {weights!r}. Choose {' or '.join(WEIGHTS)}, or leave it out.")
        require(
            weights is None or (can_round_weights(self.device, self.dtype) and has_plain_weights),
            f"{weights} weights need a CPU, a C compiler, dtype float32 and a model that does not stay quantised. "
            "On a GPU, choose dtype bfloat16 or a quantised checkpoint.",
        )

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

    def _auto_dtype(self) -> torch.dtype:
        if self.device.type == "cpu":
            return torch.float32
        return torch.bfloat16 if gpu_has_bf16() and self.config.dtype != torch.float16 else torch.float16
