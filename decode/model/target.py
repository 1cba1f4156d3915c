"""Wraps a transformers model as a target, whose attention function is handed in with each forward pass."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from decode.batch import BatchRows
from decode.grammar.compiler import GrammarCompiler
from decode.kv_cache.cache import CachedAttention, KVStore
from decode.model.checkpoint import ModelCheckpoint
from decode.model.device_map import drop_inner_hooks, find_decoder
from decode.model.layers.fused_llama import FusedLlama, reason_not_to_fuse
from decode.model.layers.hf_attention import ATTENTION, Probe, Unsupported, attend_to_nothing, attending_with
from decode.model.layers.linear import bytes_read, linear_method, pack_linears
from decode.model.layers.recurrent_layers import RecurrentLayers
from decode.model.layers.skipped_layer import skipping_layers
from heads.weights import dtype_name
from spec_kernels import AttentionMetadata, AttentionOptions
from spec_kernels.inference.layers.linear import pack_linear
from spec_kernels.inference.layers.linear_method import DenseLinear, LinearMethod
from spec_kernels.training.varlen_attention import VarlenMetadata, varlen_attention

logger = logging.getLogger(__name__)


class _DeepestTapReached(Exception):
    """Ends a forward pass early, once its deepest tap has been captured."""


@dataclass(frozen=True)
class OutputLayer:
    """Turns final hidden states into logits, for some or all of the vocabulary."""

    method: LinearMethod
    dtype: torch.dtype
    scale: float
    softcap: float | None

    def __call__(self, states: Tensor) -> Tensor:
        return _rescale(self.method(states.to(self.dtype)), self.scale, self.softcap)

    @property
    def plain_method(self) -> LinearMethod | None:
        """Returns the matrix, if nothing follows it."""
        return self.method if self.scale == 1 and not self.softcap else None


class Target:
    """Runs the target model. `load_target` builds it, and checks it against the model's own forward pass."""

    prompt_suffix: Sequence[int] = ()  # the tokens that follow every prompt, such as T5's decoder start token
    own_attention_options: Sequence[str] = ()  # those that a subclass implements beyond the usual ones
    capturable = True  # whether a pass may be padded to the shapes of a CUDA graph at little cost

    def __init__(self, source: ModelCheckpoint, model: Any) -> None:
        self.source = source
        self.model = model
        self.num_layers = source.num_layers
        self.embed: nn.Module = model.get_input_embeddings()
        self.lm_head: Any = model.get_output_embeddings()  # It may be packed or quantised: see `output_matrix`.
        self.vocab_size: int = source.config.vocab_size
        # This is the primary device. Tokens come from it, and hidden states return to it.
        self.device = next(self.embed.parameters()).device
        self.eos_ids = source.eos_ids
        decoder = find_decoder(model, self.num_layers)
        if decoder is None:
            raise Unsupported(f"it has no stack of {self.num_layers} layers")
        self._body, self._layers = decoder
        if len(source.devices) > 1:
            drop_inner_hooks(self._layers)

        self._take_over_attention()
        self.recurrent = RecurrentLayers(source.config, self._layers)
        self.max_positions = source.max_positions
        probe = Probe(self.own_attention_options)
        zero = torch.zeros((1, 1), dtype=torch.int64, device=self.device)
        with self._layers[0].register_forward_hook(probe.note_output):
            self.dtype = self.forward(zero, zero, probe)[self.num_layers].dtype  # quantised weights do not tell it
        self._extra_outputs = probe.extra_outputs
        probe.check_layers(self.recurrent.with_attention(self._layers))
        self.kv_layers = probe.layers
        # We cannot see a window or chunk that a model applies only through its mask, so the context stays within it.
        self.max_positions = min([self.max_positions, *probe.context_limits])
        self._attention_options = probe.options
        self.fused: FusedLlama | None = None
        self._skipped: set[int] = set()

    def pack_and_fuse(self) -> None:
        """Packs the model's linear layers, and switches decoding to the fused layers where they apply."""
        obstacle = reason_not_to_fuse(self._body.config, self.dtype, len(self.source.devices), self._layers)
        if obstacle is None:
            self.fused = FusedLlama(self._body, self._attention_options, self.source.weight_dtype)
        if self.device.type == "cpu":  # On a GPU, the parts would leave holes in its memory.
            for mixer in self.recurrent.mixers:
                mixer.merge_projections(self.source.weight_dtype)
        pack_linears(self.model, self.source.weight_dtype)
        self.lm_head = self.model.get_output_embeddings()
        shard = self.source.shard
        if shard:
            shard.connect(self.model)
            if self.fused:
                self.fused.sum_over_ranks(self._body, shard.summed_modules(self.model), shard.all_reduce)
        path = f"transformers' own layers, because {obstacle}" if obstacle else "fused layers"
        logger.info(f"{self.source.name} runs on {path}.")
        has_expert_stacks = any(weight.ndim == 3 and weight.shape[1] > 1 for weight in self.model.parameters())
        if self.source.weights and has_expert_stacks:
            logger.warning(
                f"weights={self.source.weights} does not apply to the experts of {self.source.name}, which stay in "
                f"{dtype_name(self.dtype)}. It saves much less memory and time than for a dense model."
            )

    @property
    def kv_devices(self) -> list[torch.device]:
        return [layer.device for layer in self.kv_layers]

    @property
    def weight_bytes(self) -> int:
        """Returns the bytes of weights that a decode step reads, if it uses every expert."""
        return bytes_read(self._body, self.lm_head)

    @property
    def weights_hash(self) -> str:
        return self.source.weights_hash

    @property
    def non_finite_advice(self) -> str:
        """Tells a user what to do about logits that hold NaN or infinity."""
        if self.dtype == torch.float16:
            return "The model probably overflows in float16. Set dtype to bfloat16 or float32."
        return "Its weights may be damaged or badly quantised. Download or convert them again."

    @torch.no_grad()
    def forward(
        self,
        tokens: Tensor,  # [B, T]
        positions: Tensor,  # [B, T]
        attend: Callable[..., Tensor],  # a head's `Attend`, which also takes a window and a soft cap
        taps: Iterable[int] = (),
        to_the_end: bool = True,
        recurrence: AbstractContextManager[None] | None = None,  # By default, a text starts at each position 0.
    ) -> dict[int, Tensor]:  # each [B, T, D]
        """Returns the inputs of the layers `taps`, and with `to_the_end` the final state under the key `num_layers`."""
        hidden_states: dict[int, Tensor] = {}
        wanted = {*taps, self.num_layers} if to_the_end else set(taps)

        def keep_input(tap: int, layer: nn.Module, args: tuple, kwargs: dict) -> None:
            hidden_states[tap] = args[0] if args else kwargs["hidden_states"]
            if tap == max(wanted):
                raise _DeepestTapReached

        with ExitStack() as stack, suppress(_DeepestTapReached):
            stack.enter_context(attending_with(attend))
            stack.enter_context(recurrence or self.recurrent.over_texts(positions))
            for tap in wanted - {self.num_layers}:
                hook = partial(keep_input, tap)
                stack.enter_context(self._layers[tap].register_forward_pre_hook(hook, with_kwargs=True))
            inputs = self._inputs(tokens, positions)
            hidden_states[self.num_layers] = self._body(input_ids=tokens, use_cache=False, **inputs).last_hidden_state
        # The copies come last, because a copy makes each of its two devices wait for the other.
        return {tap: states.to(self.device) for tap, states in hidden_states.items()}

    def score(
        self, batch: BatchRows, tokens: Tensor, metadata: AttentionMetadata, store: KVStore, taps: Iterable[int] = ()
    ) -> dict[int, Tensor]:
        """Runs `forward` over the paged KV cache, on the fused layers if the model has them.

        The rows of the pass are `tokens` [1, T], or [B, N] with B * N = T. The hidden states come in the same shape.
        """
        if self.fused:
            return self.fused(tokens, metadata, store, taps, self._skipped)
        positions = metadata.positions.view(tokens.shape)
        recurrence = self.recurrent.over_store(store, batch, metadata)
        return self.forward(tokens, positions, CachedAttention(store, metadata), taps, recurrence=recurrence)

    def encoder_len(self, prompt: Sequence[int]) -> int:
        """Returns how many of a request's first tokens are the input of an encoder."""
        return 0

    def encode(self, prompt: Tensor, metadata: AttentionMetadata, store: KVStore) -> None:
        """Runs the encoder, in a model that has one, on a request's `prompt` [T]. It caches what the decoder needs."""

    @contextmanager
    def skipping(self, layers: Collection[int]) -> Iterator[None]:
        """Inside this block, these layers pass their input on, and call no attention function."""
        self._skipped = set(layers)
        try:
            with skipping_layers(self._layers, () if self.fused else layers, self._extra_outputs):
                yield
        finally:
            self._skipped = set()

    def can_skip(self, layers: Collection[int]) -> bool:
        """Tells whether the model runs without these layers. In some families, later layers reuse their keys."""
        zero = torch.zeros((1, 1), dtype=torch.int64, device=self.device)
        with self.skipping(layers), suppress(KeyError):
            return self.num_layers in self.forward(zero, zero, Probe(self.own_attention_options))
        return False

    def read(
        self, tokens: Tensor, lengths: Sequence[int], taps: Iterable[int], fused: bool = False
    ) -> dict[int, Tensor]:  # each [R, D]
        """Returns the hidden states of texts packed end to end in `tokens` [R]. No layer past the deepest tap runs.

        `fused` takes the fused layers if the model has them. transformers' own layers are the reference for those.
        """
        if fused and self.fused:
            causal = VarlenMetadata.causal(lengths, tokens.device)
            return self.fused.read(tokens, causal, set(taps), self.kv_layers[0].heads)
        if len(lengths) > 1 and len(tokens) >= (self.source.query_scaling_start or math.inf):
            taps = list(taps)
            texts = [self.read(text, [len(text)], taps) for text in tokens.split(list(lengths))]
            return {tap: torch.cat([hidden_states[tap] for hidden_states in texts]) for tap in texts[0]}
        metadata = {device: VarlenMetadata.causal(lengths, device) for device in {tokens.device, *self.kv_devices}}

        def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
            return varlen_attention(q[0], k[0], v[0], metadata[q.device], options)[None]

        positions = metadata[tokens.device].positions
        hidden_states = self.forward(tokens[None], positions[None], attend, taps, to_the_end=False)
        return {tap: states[0] for tap, states in hidden_states.items()}

    def hidden_states_of_one(self, text: Tensor, tap: int) -> Tensor:
        """Returns the hidden states [T, D] of one text at one tap."""
        return self.read(text, [len(text)], [tap])[tap]

    @torch.no_grad()
    def logits_both_ways(self, final_states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns our logits for some final states [1, T, D], and those that the model's own code makes of them."""

        def replace_states(body: nn.Module, args: tuple, output: Any) -> None:
            output.last_hidden_state = final_states

        tokens = torch.zeros(final_states.shape[:2], dtype=torch.int64, device=self.device)
        with (
            self._body.register_forward_hook(replace_states),
            attending_with(attend_to_nothing),
            self.recurrent.over_texts(tokens),
        ):
            own = self.model(input_ids=tokens, use_cache=False, **self._inputs(tokens, tokens)).logits
        return self.logits(final_states), own

    def logits(self, final_states: Tensor) -> Tensor:
        return _rescale(self.lm_head(final_states), *self._logit_scale_and_cap)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.source.tokenizer, self.vocab_size, self.eos_ids)

    @property
    def output_matrix(self) -> Tensor:
        """Returns the weight [V, D] of `lm_head`, times the scale that some families apply to their logits."""
        scale, _ = self._logit_scale_and_cap
        weight, _ = self._output_weights
        return weight if scale == 1 else weight * scale

    def output_for(self, token_ids: Tensor, packed: bool, dtype: torch.dtype | None = None) -> OutputLayer:
        """Returns a function like `logits` that covers only `token_ids`, which must be in ascending order.

        Packed weights are faster, and pass no gradient. `dtype` is the type in which the weights may be stored.
        """
        own_method = linear_method(self.lm_head, self.dtype, self.device)
        covers_all = len(token_ids) == self.vocab_size
        if packed and covers_all and dtype in (None, self.source.weight_dtype):
            return OutputLayer(own_method, self.dtype, *self._logit_scale_and_cap)
        # Decoding keeps no plain copy of the whole matrix, while training has use for one.
        weight, bias = (own_method.dense_weight(), own_method.bias) if packed else self._output_weights
        if not covers_all:
            weight = weight[token_ids]
            bias = None if bias is None else bias[token_ids]
        if packed:
            return OutputLayer(pack_linear(weight, bias, dtype), weight.dtype, *self._logit_scale_and_cap)
        method = DenseLinear(weight.to(dtype), None if bias is None else bias.to(dtype))
        return OutputLayer(method, method.weight.dtype, *self._logit_scale_and_cap)

    def _take_over_attention(self) -> None:
        self.model.set_attn_implementation(ATTENTION)

    def _inputs(self, tokens: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """Returns the arguments that the decoder takes beside the tokens."""
        return {
            # Padding, and nodes too deep to be accepted, may lie past a table of learned positions.
            "position_ids": positions.clamp(max=self.max_positions - 1),
            "attention_mask": self.recurrent.mask(tokens),
        }

    @cached_property
    def _logit_scale_and_cap(self) -> tuple[float, float | None]:
        settings = self.source.config.to_dict()
        scale = (settings.get("logit_scale") or 1) / (settings.get("logits_scaling") or 1)
        return scale, settings.get("final_logit_softcapping")

    @cached_property
    def _output_weights(self) -> tuple[Tensor, Tensor | None]:
        """Returns the weight and bias of `lm_head` as plain tensors."""
        method = linear_method(self.lm_head, self.dtype, self.device)
        # The first caller may be validating or training, and the result must serve both.
        with torch.inference_mode(False):
            return method.dense_weight(), method.bias


def _rescale(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Applies the scale and the soft cap that some families have after `lm_head`."""
    if scale != 1:
        logits = logits * scale
    return torch.tanh(logits / softcap) * softcap if softcap else logits
