"""An unmodified transformers model whose attention is handed in with each forward pass."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from decode.source import ModelSource
from heads.base import KVShape, Projection
from spec_kernels.linear import pack_linear
from spec_kernels.packed_attention import Spans, packed_attention

ATTENTION = "headstart"

# Not a keyword argument of the forward pass, because some families drop those on the way down.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def _attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> tuple:
    scale = options.get("scaling") or q.shape[3] ** -0.5
    out = _attend.get()(q, k, v, scale, options.get("sliding_window"), options.get("softcap"))
    return out.contiguous(), None


def _mask(*_: Any, local_size: int | None = None, **__: Any) -> None:
    """No mask is built. The probe alone wants to know of the windows that the model asks for."""
    if local_size and isinstance(probe := _attend.get(), _Probe):
        probe.mask_windows.add(local_size)


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)


class _Probe:
    """An attention function that only notes how it is called."""

    def __init__(self) -> None:
        self.shapes: list[tuple[int, int, int]] = []
        self.windows: set[int | None] = set()
        self.mask_windows: set[int] = set()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, _: Any) -> Tensor:
        self.shapes.append((k.shape[1], k.shape[3], v.shape[3]))
        self.windows.add(window)
        return v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


class _FarEnough(Exception):
    """Ends a pass at its deepest tap."""


class Unsupported(Exception):
    """Why a model cannot be decoded as a tree."""


def _find_decoder(model: Any, num_layers: int) -> tuple[nn.Module, nn.ModuleList]:
    """The stack of layers, and the module around it, which maps tokens to final states."""
    for module in model.get_decoder().modules():
        for child in module.children():
            if isinstance(child, nn.ModuleList) and len(child) == num_layers:
                return module, child
    raise Unsupported(f"it has no stack of {num_layers} layers")


class Target:
    """Built by `decode.selfcheck.load_target`, which proves it against the model's own forward pass."""

    def __init__(self, source: ModelSource, model: Any) -> None:
        self.source, self.model = source, model
        self.num_layers: int = source.config.num_hidden_layers
        self.embed: nn.Module = model.get_input_embeddings()
        self.lm_head: nn.Linear = model.get_output_embeddings()
        stops = [model.generation_config.eos_token_id, source.tokenizer.eos_token_id]
        self.eos_ids = {i for ids in stops if ids is not None for i in ([ids] if isinstance(ids, int) else ids)}
        self._body, self._layers = _find_decoder(model, self.num_layers)

        model.set_attn_implementation(ATTENTION)
        self.max_positions = source.max_positions
        probe, zero = _Probe(), torch.zeros((1, 1), dtype=torch.int64, device=self.device)
        self.forward(zero, zero, probe)
        if len(probe.shapes) < self.num_layers:
            raise Unsupported(f"only {len(probe.shapes)} of its {self.num_layers} layers use our attention")
        if len(set(probe.shapes)) > 1:
            raise Unsupported("its layers have keys of different shapes")
        self.kv_shape = KVShape(len(probe.shapes), *probe.shapes[0])
        # A window or chunk that a model applies only through its mask is out of our sight. Stay within it.
        self.max_positions = min([self.max_positions, *(probe.mask_windows - probe.windows)])

    @property
    def device(self) -> torch.device:
        return self.lm_head.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.lm_head.weight.dtype

    @torch.no_grad()
    def forward(
        self,
        tokens: Tensor,  # [B, T]
        positions: Tensor,  # [B, T]
        attend: Callable[..., Tensor],  # a head's `Attend`, which also takes a window and a soft cap
        taps: Iterable[int] = (),
        to_the_end: bool = True,
    ) -> dict[int, Tensor]:  # each [B, T, D]
        """The features at `taps`, and the final state under the key `num_layers` if the pass gets there."""
        features: dict[int, Tensor] = {}
        wanted = {*taps, self.num_layers} if to_the_end else set(taps)

        def keep_input(tap: int, layer: nn.Module, args: tuple, kwargs: dict) -> None:
            features[tap] = args[0] if args else kwargs["hidden_states"]
            if tap == max(wanted):
                raise _FarEnough

        with ExitStack() as stack, suppress(_FarEnough):
            stack.callback(_attend.reset, _attend.set(attend))
            for tap in wanted - {self.num_layers}:
                hook = partial(keep_input, tap)
                stack.enter_context(self._layers[tap].register_forward_pre_hook(hook, with_kwargs=True))
            # Padding, and nodes too deep to be accepted, may lie past a table of learned positions.
            positions = positions.clamp(max=self.max_positions - 1)
            # Given no mask, transformers looks for packed documents in the positions: a host sync.
            mask = torch.ones_like(tokens, dtype=torch.bool)
            features[self.num_layers] = self._body(
                input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=False
            ).last_hidden_state
        return features

    def read(self, tokens: Tensor, lengths: Sequence[int], taps: Iterable[int]) -> dict[int, Tensor]:  # each [R, D]
        """The features of whole texts that lie end to end in `tokens` [R]. No layer past the deepest tap runs."""
        spans = Spans.causal(lengths, tokens.device)

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None) -> Tensor:
            return packed_attention(q[0], k[0], v[0], spans, scale, None, window, softcap)[None]

        features = self.forward(tokens[None], spans.positions[None], attend, taps, to_the_end=False)
        return {tap: states[0] for tap, states in features.items()}

    def logits(self, final_states: Tensor) -> Tensor:
        return self._rescale(self.lm_head(final_states))

    @property
    def output_matrix(self) -> Tensor:
        """[V, D], with the scale that some families apply after it."""
        scale, _ = self._logit_scale_and_cap
        return self.lm_head.weight if scale == 1 else self.lm_head.weight * scale

    def output_for(self, token_ids: Tensor, packed: bool, dtype: torch.dtype | None = None) -> Projection:
        """`logits` for some ascending tokens. Packed weights are faster for a few rows, but pass no gradient."""
        weight: Tensor = self.lm_head.weight
        bias: Tensor | None = self.lm_head.bias
        if len(token_ids) < len(weight):
            weight, bias = weight[token_ids], None if bias is None else bias[token_ids]
        elif packed:
            return self.logits
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        product = pack_linear(weight, bias) if packed else partial(F.linear, weight=weight, bias=bias)
        return lambda states: self._rescale(product(states.to(weight.dtype)))

    def _rescale(self, logits: Tensor) -> Tensor:
        """What some families do after their output matrix."""
        scale, cap = self._logit_scale_and_cap
        if scale != 1:
            logits = logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    @cached_property
    def _logit_scale_and_cap(self) -> tuple[float, float | None]:
        settings = self.source.config.to_dict()
        scale = (settings.get("logit_scale") or 1) / (settings.get("logits_scaling") or 1)
        return scale, settings.get("final_logit_softcapping")

    @cached_property
    def weights_hash(self) -> str:
        """Of a sample of the weights' signs, which a change of dtype keeps and a fine-tune does not."""
        signs = torch.cat([weight.flatten()[:4096].signbit() for weight in self.model.parameters()])
        return hashlib.sha256(signs.cpu().numpy().tobytes()).hexdigest()[:16]
