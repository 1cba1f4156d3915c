"""Decides a model's dtype and devices, and loads its weights as a transformers model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from decode.constants import DTYPES, WEIGHTS
from decode.core import hardware
from decode.core.hardware import can_round_weights, gpu_has_bf16
from decode.model.description import ModelDescription
from decode.model.device_map import device_map
from decode.model.layers.fused_llama import reason_not_to_fuse
from decode.model.quantization import mxfp4
from decode.model.quantization.loading import QuantizedCheckpoint
from decode.model.sharding.plan import ShardPlan, plan_shards
from decode.model.sharding.shard import Shard
from decode.model.vision_language import drop_towers
from decode.model.weight_loading import copy_mapped_tensors, load_pretrained
from spec_common.errors import InputError, require

ONE_RANK_QUANTIZATION = (
    "only transformers reads its quantisation. Choose a checkpoint in block FP8, compressed-tensors, ModelOpt or "
    "MXFP4, or use one rank."
)


class ModelCheckpoint(ModelDescription):
    """Adds the dtype and the placement to a model's description. Only `load_model` loads its weights."""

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
        super().__init__(name, adapter, tokenizer, revision)
        self.dtype: torch.dtype = self._auto_dtype() if dtype == "auto" else getattr(torch, dtype)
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
        MXFP4 experts need no module of ours, so they stay quantised wherever transformers can run them.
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
        reason_to_expand = None if keep_quantized else "they are loaded as a plain transformers model"
        if quantized.has_mxfp4_experts:
            reason_to_expand = mxfp4.reason_to_expand(self._skeleton(), self.device, options["dtype"], bool(self.shard))
            if reason_to_expand is None:
                model = self._load_pretrained(options)
                mxfp4.record_expert_bytes(model)
                return model
        if self.shard:
            options["device_map"] = self.device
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

    def _check_weight_dtype(self) -> None:
        weights = self.weights
        has_plain_weights = self.schemes or not self.quantization
        require(weights in (None, *WEIGHTS), f"weights is {weights!r}. Choose {' or '.join(WEIGHTS)}, or leave it out.")
        require(
            weights is None or (can_round_weights(self.device, self.dtype) and has_plain_weights),
            f"{weights} weights need a CPU, a C compiler, dtype float32 and a model that does not stay quantised. "
            "On a GPU, choose dtype bfloat16 or a quantised checkpoint.",
        )

    def _auto_dtype(self) -> torch.dtype:
        if self.device.type == "cpu":
            return torch.float32
        return torch.bfloat16 if gpu_has_bf16() and self.config.dtype != torch.float16 else torch.float16
