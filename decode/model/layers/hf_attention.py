"""Registers our attention function with transformers, and finds out what a model asks of it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from decode.kv_cache.layout import KVLayer
from spec_kernels import AttentionOptions

ATTENTION = "headstart"

IMPLEMENTED_OPTIONS = ("scaling", "sliding_window", "softcap", "s_aux")
# These do not change what attention computes for a frozen model.
HARMLESS_OPTIONS = (
    "dropout",
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "logits_to_keep",
)
# Any other option is refused too. This table only gives the known ones a description.
OPTION_MEANINGS = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "position_bias": "a position bias in attention",
}

# It is not a keyword argument of the forward pass, because some families drop those on the way down.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


class Unsupported(Exception):
    """Says why a model cannot be decoded as a tree."""


@contextmanager
def attending_with(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Inside this block, a model whose attention implementation is ours calls `attend` in each layer."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


@dataclass
class WindowMask:
    """Stands for a sliding or chunked mask during a probe, so that we see which layers receive it."""

    size: int


def attend_to_nothing(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    return v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


class Probe:
    """Serves as an attention function that computes nothing. It records each call, and refuses unsupported options."""

    def __init__(self, also_implemented: Collection[str] = ()) -> None:
        self.allowed = {*IMPLEMENTED_OPTIONS, *HARMLESS_OPTIONS, *also_implemented}
        self.layers: list[KVLayer] = []
        self._entries: list[tuple[Tensor, Tensor]] = []  # the keys and values of each
        self.options: list[AttentionOptions] = []
        # Where a layer's mask and its `sliding_window` option disagree, we are only right within these lengths.
        self.context_limits: set[int] = set()
        self.extra_outputs: int | None = None  # in the tuple that some families' layers return

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        layer = KVLayer(k.shape[1], k.shape[3], v.shape[3], k.device, options.window or None)
        # A model shares an earlier layer's keys and values by handing the same tensors to attention again.
        for index, (keys, values) in enumerate(self._entries):
            if keys is k and values is v and self.layers[index] == layer:
                layer = replace(layer, shared_from=index)
                break
        self.layers.append(layer)
        self._entries.append((k, v))
        self.options.append(options)
        return attend_to_nothing(q, k, v, options)

    def inspect(self, module: nn.Module, mask: Any, options: dict[str, Any]) -> None:
        """Checks the mask and the options with which one layer calls the attention function."""
        for name, value in options.items():
            if value is not None and name != "is_causal" and name not in self.allowed:
                meaning = OPTION_MEANINGS.get(name, "an unknown attention option")
                raise Unsupported(f"it uses {meaning} (`{name}`), which we do not implement")
        is_causal = options.get("is_causal")
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        if not is_causal and "is_causal" not in self.allowed:
            raise Unsupported("its attention is not causal (`is_causal` is false)")
        if mask is not None and not isinstance(mask, WindowMask):
            raise Unsupported("it builds its own attention mask, which we do not apply")
        windows = {mask.size if mask else None, options.get("sliding_window") or None}
        if len(windows) > 1:
            self.context_limits.update(window for window in windows if window)

    def note_output(self, layer: nn.Module, args: tuple, output: Any) -> None:
        """Serves as a forward hook that records whether a layer returns a tuple, and how long it is."""
        self.extra_outputs = len(output) - 1 if isinstance(output, tuple) else None

    def check_layers(self, layers: nn.ModuleList) -> None:
        """After a whole pass, refuses layers that one paged KV cache cannot serve."""
        if len(self.layers) < len(layers):
            raise Unsupported(f"only {len(self.layers)} of its {len(layers)} layers use our attention")
        if any(isinstance(module, nn.Conv1d) for module in layers.modules()):
            raise Unsupported("its layers have a convolution over tokens, which we do not implement")


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    attend = _attend.get()
    if isinstance(attend, Probe):
        attend.inspect(module, attention_mask, options)
    scale = options.get("scaling") or q.shape[3] ** -0.5
    ours = AttentionOptions(scale, options.get("sliding_window"), options.get("softcap"), sinks=options.get("s_aux"))
    out = attend(q, k, v, ours)
    return out.contiguous(), None


def _mask(*_: Any, local_size: int | None = None, use_vmap: bool = False, **__: Any) -> WindowMask | None:
    """Builds no mask, since our attention functions know what each token may see."""
    if not isinstance(_attend.get(), Probe):
        return None
    if use_vmap:  # transformers sets this when a model adds a mask function of its own
        raise Unsupported("it adds a rule of its own to the attention mask, which we do not apply")
    return WindowMask(local_size) if local_size else None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
