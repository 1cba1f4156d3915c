"""Replaces the modules that mix tokens by a recurrence or a convolution with ones that follow a tree's links.

Each keeps the weights of transformers' module under their own names. The rest of the layer stays transformers' code.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from decode.batch import BatchRows
from decode.kv_cache.cache import KVStore
from decode.kv_cache.recurrent_store import LayerTensors, RecurrentLayout, RecurrentPass, RecurrentShape, RecurrentStore
from decode.model.layers.hf_attention import Unsupported
from decode.model.layers.linear import can_merge, merge_linears
from spec_kernels import AttentionMetadata
from spec_kernels.inference.layers.linear_method import LinearMethod
from spec_kernels.inference.recurrent.convolution import ConvWeights, causal_conv
from spec_kernels.inference.recurrent.gated_norm import gated_rms_norm
from spec_kernels.inference.recurrent.metadata import RecurrentMetadata
from spec_kernels.inference.recurrent.scan import ScanWeights, recurrent_scan

_current_pass: ContextVar[RecurrentPass] = ContextVar("recurrent_pass")


@contextmanager
def _running(recurrent_pass: RecurrentPass) -> Iterator[None]:
    """Inside this block, the recurrent layers take their states and their links from this pass."""
    token = _current_pass.set(recurrent_pass)
    try:
        yield
    finally:
        _current_pass.reset(token)


class RecurrentMixer(nn.Module):
    """A subclass sets `shape`, and implements `mix`."""

    shape: RecurrentShape
    out_proj: nn.Module

    def __init__(self, original: Any, index: int, convolution: nn.Conv1d, activation: str | None) -> None:
        """`index` counts only the recurrent layers."""
        super().__init__()
        if activation not in (None, "silu", "swish"):
            raise Unsupported(f"its convolutions have the activation {activation}, and we implement only SiLU")
        for name, part in [*original.named_children(), *original.named_parameters(recurse=False)]:
            setattr(self, name, part)
        self.index = index
        self.device = convolution.weight.device
        self.dtype = convolution.weight.dtype
        taps = _widened(convolution.weight[:, 0].T)
        bias = torch.zeros_like(taps[0]) if convolution.bias is None else _widened(convolution.bias)
        self.conv_weights = ConvWeights(taps, bias, has_silu=activation is not None)

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        mixed = self.mix(hidden_states.flatten(0, 1), *_current_pass.get().for_layer(self.index))
        return self.out_proj(mixed).view(hidden_states.shape)

    def mix(self, x: Tensor, metadata: RecurrentMetadata, tensors: LayerTensors) -> Tensor:
        """Turns the layer's normed inputs [T, D] into those of its output projection."""
        raise NotImplementedError

    def merge_projections(self, weight_dtype: torch.dtype | None) -> None:
        """Packs the projections of the input as one matrix, in a family that has several."""

    def convolve(self, inputs: Tensor, metadata: RecurrentMetadata, tensors: LayerTensors) -> Tensor:
        return causal_conv(inputs, self.conv_weights, metadata, tensors.history, tensors.conv_record)


class ShortConvolution(RecurrentMixer):
    """LFM2's layer, which gates both the input and the output of a convolution."""

    in_proj: nn.Module

    def __init__(self, original: Any, index: int) -> None:
        super().__init__(original, index, original.conv, activation=None)
        self.shape = RecurrentShape(original.conv.in_channels, original.conv_kernel_size - 1)

    def mix(self, x: Tensor, metadata: RecurrentMetadata, tensors: LayerTensors) -> Tensor:
        input_gates, output_gates, inputs = self.in_proj(x).chunk(3, dim=1)
        return output_gates * self.convolve(input_gates * inputs, metadata, tensors)


class Mamba2(RecurrentMixer):
    in_proj: nn.Module

    def __init__(self, original: Any, index: int) -> None:
        super().__init__(original, index, original.conv1d, original.activation)
        heads = original.num_heads, original.n_groups, original.ssm_state_size, original.head_dim
        self.shape = RecurrentShape(original.conv_dim, original.conv_kernel_size - 1, *heads)
        lowest, highest = map(float, original.time_step_limit)
        rates = -_widened(original.A_log).exp()
        self.scan_weights = ScanWeights(rates, _widened(original.dt_bias), _widened(original.D), (lowest, highest))
        # In transformers 5.17, Granite's norm has no groups.
        group_size = getattr(original.norm, "group_size", original.intermediate_size)
        self.norm_weight = _widened(original.norm.weight).view(-1, group_size)
        self.norm_eps = original.norm.variance_epsilon

    def mix(self, x: Tensor, metadata: RecurrentMetadata, tensors: LayerTensors) -> Tensor:
        shape = self.shape
        keys_width = shape.key_heads * shape.key_width
        values_width = shape.heads * shape.value_width
        gates, inputs, time_steps = self.in_proj(x).split([values_width, shape.channels, shape.heads], dim=1)
        convolved = self.convolve(inputs, metadata, tensors)
        values, keys, queries = convolved.split([values_width, keys_width, keys_width], dim=1)
        scanned = recurrent_scan(
            queries, keys, values, time_steps, None, self.scan_weights, metadata, tensors.states, tensors.scan_record
        )
        return gated_rms_norm(scanned, gates, self.norm_weight, self.norm_eps, gates_first=True)


class GatedDeltaNet(RecurrentMixer):
    """Qwen3.5's layer."""

    PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    def __init__(self, original: Any, index: int) -> None:
        super().__init__(original, index, original.conv1d, original.activation)
        heads = original.num_v_heads, original.num_k_heads, original.head_k_dim, original.head_v_dim
        self.shape = RecurrentShape(original.conv_dim, original.conv_kernel_size - 1, *heads)
        self.keys_width = original.key_dim
        self.values_width = original.value_dim
        rates = -_widened(original.A_log).exp()
        self.scan_weights = ScanWeights(rates, _widened(original.dt_bias), skip=torch.zeros_like(rates))
        self.norm_weight = _widened(original.norm.weight).repeat(self.shape.heads, 1)
        self.norm_eps = original.norm.variance_epsilon
        self.merged: LinearMethod | None = None

    def merge_projections(self, weight_dtype: torch.dtype | None) -> None:
        if can_merge(self, self.PROJECTIONS):
            self.merged = merge_linears(self, self.PROJECTIONS, weight_dtype)

    def mix(self, x: Tensor, metadata: RecurrentMetadata, tensors: LayerTensors) -> Tensor:
        inputs, gates, betas, time_steps = self.project(x)
        convolved = self.convolve(inputs, metadata, tensors)
        queries, keys, values = convolved.split([self.keys_width, self.keys_width, self.values_width], dim=1)
        scanned = recurrent_scan(
            queries, keys, values, time_steps, betas, self.scan_weights, metadata, tensors.states, tensors.scan_record
        )
        return gated_rms_norm(scanned, gates, self.norm_weight, self.norm_eps, gates_first=False)

    def project(self, x: Tensor) -> Sequence[Tensor]:
        """Returns the inputs of the convolution, the gates of the norm, the betas and the time steps."""
        shape = self.shape
        if self.merged:
            return self.merged(x).split([shape.channels, self.values_width, shape.heads, shape.heads], dim=1)
        return [self.get_submodule(name)(x) for name in self.PROJECTIONS]


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's layer, whose two projections give all the outputs of one key head before those of the next."""

    in_proj_qkvz: nn.Module
    in_proj_ba: nn.Module

    def merge_projections(self, weight_dtype: torch.dtype | None) -> None:
        """Their outputs have to be reordered in any case, so they stay apart."""

    def project(self, x: Tensor) -> Sequence[Tensor]:
        key_heads, key_width = self.shape.key_heads, self.shape.key_width
        group_width = self.values_width // key_heads
        by_head = self.in_proj_qkvz(x).unflatten(1, (key_heads, -1))
        *inputs, gates = (part.flatten(1) for part in by_head.split([key_width] * 2 + [group_width] * 2, dim=2))
        by_head = self.in_proj_ba(x).unflatten(1, (key_heads, -1))
        betas, time_steps = (part.flatten(1).contiguous() for part in by_head.chunk(2, dim=2))
        return torch.cat(inputs, dim=1), gates, betas, time_steps


# For each family, this has the name of the module in a recurrent layer, and the class that replaces it.
# Families are listed by name, because their relatives differ in small ways, such as the activation of a gate.
MIXERS: dict[str, tuple[str, Callable[[Any, int], RecurrentMixer]]] = {
    "qwen3_5_text": ("linear_attn", GatedDeltaNet),
    "qwen3_5_moe_text": ("linear_attn", GatedDeltaNet),
    "qwen3_next": ("linear_attn", InterleavedGatedDeltaNet),
    "nemotron_h": ("mixer", Mamba2),
    "granitemoehybrid": ("mamba", Mamba2),
    "lfm2": ("conv", ShortConvolution),
    "lfm2_moe": ("conv", ShortConvolution),
}
RECURRENT_TYPES = ("linear_attention", "conv")
FEED_FORWARD_TYPES = ("mlp", "moe")  # Nemotron-H has these as layers of their own.


def hybrid_layer_types(config: Any) -> tuple[str, ...]:
    """Returns the types of layer without attention that we implement for this model's family."""
    return (*RECURRENT_TYPES, *FEED_FORWARD_TYPES) if config.model_type in MIXERS else ()


class RecurrentLayers:
    """Takes over the recurrent layers of a model. Most models have none, and then `layout` is None."""

    def __init__(self, config: Any, layers: nn.ModuleList) -> None:
        self.mixers: list[RecurrentMixer] = []
        self.attention_layers = list(range(len(layers)))
        self.layout: RecurrentLayout | None = None
        if config.model_type not in MIXERS:
            return
        name, mixer_class = MIXERS[config.model_type]
        for index, (layer, layer_type) in enumerate(zip(layers, config.layer_types, strict=True)):
            if layer_type in hybrid_layer_types(config):
                self.attention_layers.remove(index)
            if layer_type in RECURRENT_TYPES:
                original = layer.get_submodule(name)
                mixer = original if isinstance(original, RecurrentMixer) else mixer_class(original, len(self.mixers))
                layer.set_submodule(name, mixer)
                self.mixers.append(mixer)
        if not self.attention_layers:
            raise Unsupported("none of its layers has attention")
        if self.mixers:
            devices = [mixer.device for mixer in self.mixers]
            self.layout = RecurrentLayout(self.mixers[0].shape, devices, self.mixers[0].dtype)
            self._empty_store = RecurrentStore(self.layout, num_slots=1).read_only()

    def with_attention(self, layers: nn.ModuleList) -> nn.ModuleList:
        return nn.ModuleList(layers[index] for index in self.attention_layers)

    def mask(self, tokens: Tensor) -> Any:
        """Returns the `attention_mask` with which transformers builds no mask, and reads no value on the host."""
        if self.mixers:  # These families take a mask for each type of layer.
            return defaultdict(lambda: None)
        # Without a mask, transformers looks for packed documents in the positions.
        return torch.ones_like(tokens, dtype=torch.bool)

    def over_texts(self, positions: Tensor) -> AbstractContextManager[None]:
        """Inside this block, a pass is over whole texts, each of which starts from a zero state at position 0."""
        if not self.mixers:
            return nullcontext()
        return _running(RecurrentPass(self._empty_store, RecurrentMetadata.of_texts(positions.flatten())))

    def over_store(self, store: KVStore, batch: BatchRows, metadata: AttentionMetadata) -> AbstractContextManager[None]:
        """Inside this block, a pass goes on from the committed state of each request."""
        if not self.mixers:
            return nullcontext()
        assert store.recurrent, "a hybrid model needs a recurrent store beside its pages"
        return _running(RecurrentPass(store.recurrent, RecurrentMetadata.of_pass(metadata, batch.rows)))


def _widened(weight: Tensor) -> Tensor:
    """Returns a contiguous copy in at least float32, in which the kernels compute."""
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True).contiguous()
