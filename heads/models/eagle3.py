"""Implements EAGLE-3 (Li et al., 2025): one decoder layer over hidden states from several of the target's layers.

With `fc_norm` and `norm_output` it is EAGLE-3.1.
"""

from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor, nn

from heads.base import INITIAL_LOGIT_SCALE, HeadConfig, HiddenStatesFn, SequentialHead, StepParts
from heads.layers import (
    MLP,
    Attention,
    LayerInputs,
    LlamaStyleLayer,
    Norm,
    check_taps,
    concat_projection,
    deep_taps,
    kv_shape,
)
from heads.models.eagle3_init import fit_embedding_map, init_induction_head
from heads.spec import Attend, HiddenStates, TargetSpec
from spec_common.errors import require
from spec_common.typed_config import Number, Positive, Range, config

HEAD_DIMS = (32, 64, 128, 256)


@config
class Eagle3Config(HeadConfig):
    """Configures an EAGLE-3 head.

    Args:
        taps: The target layers whose inputs the head reads, ascending; L is the final hidden state, after the norm.
            The default for L layers is 1, L // 2, L - 3 and L - 1, and the paper's is 2, L // 2 and L - 3.
            With tap 0 or 1, fc_norm and two KV heads, the head starts out able to copy from its context.
            Other engines cannot supply taps 0 and L.
        intermediate_size: Width of the head's MLP. The default is the target's.
        attention_heads: How many attention heads it has, each with its own keys and values. The default is the
            target's heads and groups.
        head_dim: The width of an attention head. A wide one copies rare tokens better. The default is the target's.
        rope_theta: The base of an unscaled RoPE, in place of the target's RoPE. With a very large one, most channels
            match a token at any distance.
        sliding_window: How many of the latest positions a token attends to, its own included. null is all.
        fc_norm: Normalise each tap before they are joined, as EAGLE-3.1 does.
        norm_output: Feed the normalised state to the next step, as EAGLE-3.1 does.
        norm_before_fc: Normalise the taps together, in place of fc_norm, as heads for gpt-oss do.
        norm_before_residual: Add attention's output to the normalised state, as most speculators heads do.
        qk_norm: Normalise queries and keys, as Qwen3 does.
        own_lm_head: Train a copy of the target's output matrix, rather than use it frozen.
        keep_embeddings: Keep the embeddings that train.warm_start came with, frozen, in place of the target's.
    """

    kind: str = "eagle3"
    draft_vocab_size: Positive[int] | None = 32000
    taps: list[Number[int]] | None = None
    intermediate_size: Positive[int] | None = None
    fc_norm: bool = True
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    qk_norm: bool = False
    own_lm_head: bool = True
    keep_embeddings: bool = False
    attention_heads: Positive[int] | None = None
    head_dim: Positive[int] | None = None
    rope_theta: Annotated[float, Range(ge=2, le=1e30)] | None = None
    sliding_window: Positive[int] | None = None

    def __post_init__(self) -> None:
        require(not (self.fc_norm and self.norm_before_fc), "head.norm_before_fc replaces head.fc_norm. Turn one off.")
        require(
            self.head_dim in (None, *HEAD_DIMS),
            f"head.head_dim is {self.head_dim}. Choose one of {', '.join(map(str, HEAD_DIMS))}, which engines support.",
        )

    def sizes_for(self, target: TargetSpec) -> TargetSpec:
        """Returns `target` with the attention that this head has."""
        if self.attention_heads:
            target = replace(target, num_heads=self.attention_heads, num_kv_heads=self.attention_heads)
        if self.rope_theta:
            target = replace(target, rope={"rope_type": "default", "rope_theta": self.rope_theta})
        return replace(target, head_dim=self.head_dim or target.head_dim)


class Eagle3Layer(LlamaStyleLayer):
    """Attends over the token's embedding and the state, concatenated. Only the state is in the residual."""

    def __init__(self, config: Eagle3Config, target: TargetSpec) -> None:
        super().__init__()
        self.norm_before_residual = config.norm_before_residual
        self.input_layernorm = Norm(target)
        self.hidden_norm = Norm(target)
        self.self_attn = Attention(target, 2 * target.hidden_size, config.qk_norm, window=config.sliding_window)
        self.post_attention_layernorm = Norm(target)
        self.mlp = MLP(target.hidden_size, config.intermediate_size or target.intermediate_size)
        self._attend_to_own_token(target)

    @torch.no_grad()
    def _attend_to_own_token(self, target: TargetSpec) -> None:
        """Initialises attention so that each row attends to itself.

        The token reaches the state through attention alone, so a head would otherwise have to learn this first.
        It holds when the queries equal the keys, and the values read only the embedding.
        """
        attention = self.self_attn
        width = target.hidden_size
        attention.k_proj.weight.normal_(std=(2 * width) ** -0.5)
        keys = attention.k_proj.weight.unflatten(0, (target.num_kv_heads, -1))
        group_size = target.num_heads // target.num_kv_heads
        attention.q_proj.weight.copy_(keys.repeat_interleave(group_size, dim=0).flatten(0, 1))
        attention.v_proj.weight.normal_(std=width**-0.5)
        attention.v_proj.weight[:, width:] = 0

    def inputs(self) -> LayerInputs:
        if self.norm_before_residual:
            return LayerInputs(residual_norm=self.hidden_norm, embedding_norm=self.input_layernorm)
        return LayerInputs(attention_norm=self.hidden_norm, embedding_norm=self.input_layernorm)


class Eagle3(SequentialHead):
    """Projects the tapped hidden states to one state, and advances that with one decoder layer."""

    def __init__(self, config: Eagle3Config, target: TargetSpec) -> None:
        target = config.sizes_for(target)
        layers = target.num_layers
        taps = sorted({1, *deep_taps(layers)}) if config.taps is None else check_taps(config.taps, layers)
        super().__init__(replace(config, taps=taps), target)
        self.taps = taps
        self.kv_shape = kv_shape(target)
        self.norm_output = config.norm_output
        self.lm_head = nn.Linear(target.hidden_size, len(self.d2t), bias=False) if config.own_lm_head else None
        self.fc_norm = nn.ModuleList(Norm(target) if config.fc_norm else nn.Identity() for _ in taps)
        self.input_norm = Norm(target, len(taps) * target.hidden_size) if config.norm_before_fc else nn.Identity()
        self.fc = concat_projection(len(taps), target)
        self.midlayer = Eagle3Layer(config, target)
        self.norm = Norm(target)
        if self.lm_head is None:
            nn.init.constant_(self.norm.weight, INITIAL_LOGIT_SCALE)

    def adapt_to(self, typical_ids: Tensor, embeddings: Tensor, read: HiddenStatesFn) -> None:
        # Copying takes one KV head, and another must go on attending to the row's own token.
        fits = self.target.num_kv_heads > 1 and self.target.head_dim <= self.target.hidden_size
        if fits and self.taps[0] <= 1 and isinstance(self.fc_norm[0], Norm):
            to_embedding = fit_embedding_map(lambda text: read(text, self.taps[0]), typical_ids, embeddings)
            init_induction_head(self.fc, self.midlayer.self_attn, embeddings, to_embedding)

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        taps = [norm(hidden_states[tap]) for norm, tap in zip(self.fc_norm, self.taps, strict=True)]
        return self.step(self.fc(self.input_norm(torch.cat(taps, dim=2))), embeddings, positions, attend)

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        states = self.midlayer(states, positions, attend, embeddings)
        return self.norm(states) if self.norm_output else states

    def readout(self, states: Tensor, depth: int) -> Tensor:
        return states if self.norm_output else self.norm(states)

    def step_parts(self) -> StepParts:
        return StepParts(
            layers=[self.midlayer],
            tap_norms=list(self.fc_norm),
            joined_taps_norm=self.input_norm,
            tap_join=self.fc,
            final_norm=self.norm,
            feeds_back_normed=self.norm_output,
        )

    def own_outputs(self) -> list[nn.Linear]:
        return [] if self.lm_head is None else [self.lm_head]
