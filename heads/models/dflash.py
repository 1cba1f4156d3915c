"""Implements DFlash (Chen et al., 2026): a few layers that fill in a block of mask tokens in one forward pass.

DSpark and DFlash 2 are the same head with some options set.
"""

from dataclasses import replace
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from heads.base import INITIAL_LOGIT_SCALE, HeadConfig, Markov, ParallelHead
from heads.layers import DecoderLayer, Norm, check_taps, deep_taps, kv_shape
from heads.models.block_convolution import ConvolvedLayer
from heads.spec import Attend, HiddenStates, TargetSpec
from spec_common.errors import require
from spec_common.typed_config import NonNegative, Number, Positive, Range, config


@config
class DFlashConfig(HeadConfig):
    """Configures a DFlash head. DSpark and DFlash 2 set the keys that name them.

    Args:
        taps: The target layers whose inputs the head reads, ascending; L is the final hidden state, after the norm.
            The default is one for each of its layers, spread from 2 to L - 2. With fewer than three
            layers, it is L // 2, L - 3 and L - 1. Other engines cannot supply taps 0 and L.
        layers: How many decoder layers the head has.
        block_size: Slots in a block. The first holds the last token, and the others hold masks.
        mask_token_id: The token whose embedding fills a mask. The default is the last of the vocabulary.
        own_lm_head: Train a copy of the target's output matrix, rather than use it frozen.
        keep_embeddings: Keep the embeddings that train.warm_start came with, frozen, in place of the target's.
        anchor_predicts: For DSpark. Every slot predicts the token after it, the first too, so a block drafts one more.
        markov_rank: For DSpark. Above 0, a table of this rank adjusts each draft token's logits for the previous token.
        confidence: For DSpark. Predict how likely each draft token is to be accepted, and verify the likeliest.
        conv_kernel_size: For DFlash 2, which has 2. Above 0, convolutions of this many slots wrap each sublayer.
        conv_group_size: How many channels share the part of a convolution's kernel that depends on its input.
        selector_rank: For DFlash 2, which has 256. Above 0, a selector of this rank rescores each slot's best tokens
            for the previous token.
        selector_top_k: How many of a slot's tokens the selector chooses among.
        sliding_window: How many of the latest positions a slot attends to, its own included. null is all.
        full_attention_layers: The layers that do not have the window, counted from 0.
        sliding_window_non_causal: Let a slot see the later slots of its block in the layers with the window too.
    """

    kind: str = "dflash"
    taps: list[Number[int]] | None = None
    layers: Positive[int] = 5
    block_size: Annotated[int, Range(ge=2)] = 16
    mask_token_id: NonNegative[int] | None = None
    own_lm_head: bool = False
    keep_embeddings: bool = False
    anchor_predicts: bool = False
    markov_rank: NonNegative[int] = 0
    confidence: bool = False
    conv_kernel_size: NonNegative[int] = 0
    conv_group_size: Positive[int] = 16
    selector_rank: NonNegative[int] = 0
    selector_top_k: Positive[int] = 16
    sliding_window: Positive[int] | None = None
    full_attention_layers: list[NonNegative[int]] | None = None
    sliding_window_non_causal: bool = False

    def __post_init__(self) -> None:
        require(
            not (self.selector_rank and self.markov_rank), "head.selector_rank replaces head.markov_rank. Set one to 0."
        )
        require(
            self.conv_kernel_size or self.conv_group_size == DFlashConfig.conv_group_size,
            "head.conv_group_size needs a convolution. Set head.conv_kernel_size to 2.",
        )
        require(
            self.selector_rank or self.selector_top_k == DFlashConfig.selector_top_k,
            "head.selector_top_k needs a selector. Set head.selector_rank.",
        )
        self._check_window()

    def _check_window(self) -> None:
        if self.sliding_window is None:
            for name in ("full_attention_layers", "sliding_window_non_causal"):
                require(not getattr(self, name), f"head.{name} needs a window. Set head.sliding_window.")
            return
        require(
            self.sliding_window > self.block_size,
            f"head.sliding_window is {self.sliding_window}, so a block's last slot would see no context. "
            f"Make it larger than head.block_size, which is {self.block_size}.",
        )
        full_layers = self.full_attention_layers
        is_valid = full_layers and full_layers == sorted(set(full_layers)) and full_layers[-1] < self.layers
        require(
            full_layers is None or (is_valid and len(full_layers) < self.layers),
            f"head.full_attention_layers is {full_layers}. List some but not all of the layers 0 to {self.layers - 1}, "
            "ascending, or set the key to null.",
        )

    def window_of(self, layer: int) -> int | None:
        return None if layer in (self.full_attention_layers or ()) else self.sliding_window

    def added_to(self, earlier: Any) -> dict[str, Any]:
        added: dict[str, Any] = {}
        if self.conv_kernel_size and not earlier.conv_kernel_size:
            added |= {"conv_kernel_size": self.conv_kernel_size, "conv_group_size": self.conv_group_size}
        if self.selector_rank and not (earlier.selector_rank or earlier.markov_rank or earlier.confidence):
            added |= {"selector_rank": self.selector_rank, "selector_top_k": self.selector_top_k}
        return added

    @property
    def max_depth(self) -> int:
        return self.block_size - 1 + self.anchor_predicts


def spread_taps(count: int, layers: int) -> list[int]:
    """Returns the authors' `count` evenly spaced taps. They number a layer's output, which is its tap minus 1."""
    if count == 1:
        return [min(layers // 2 + 1, layers)]
    outputs = [round(1 + index * (layers - 4) / (count - 1)) for index in range(count)]
    return sorted({min(max(output + 1, 0), layers) for output in outputs})


def _new_layer(config: DFlashConfig, target: TargetSpec, window: int | None) -> nn.Module:
    if not config.conv_kernel_size:
        return DecoderLayer(target, qk_norm=True, window=window)
    require(
        target.hidden_size % config.conv_group_size == 0,
        f"head.conv_group_size is {config.conv_group_size}. Choose a divisor of the hidden size, {target.hidden_size}.",
    )
    return ConvolvedLayer(target, config.block_size, config.conv_kernel_size, config.conv_group_size, window)


class DFlash(ParallelHead):
    """Keeps as its state only the embedding of the token after a row. A block gets the context through attention."""

    mask_embedding: Tensor

    def __init__(self, config: DFlashConfig, target: TargetSpec) -> None:
        width = target.hidden_size
        last_token = target.vocab_size - 1
        taps = config.taps
        if taps is None:
            taps = spread_taps(config.layers, target.num_layers) if config.layers > 2 else deep_taps(target.num_layers)
        mask_id = last_token if config.mask_token_id is None else config.mask_token_id
        require(mask_id <= last_token, f"head.mask_token_id is {mask_id}. Choose a token from 0 to {last_token}.")
        super().__init__(replace(config, taps=taps, mask_token_id=mask_id), target)
        self.taps = check_taps(taps, target.num_layers)
        self.kv_shape = kv_shape(target, config.layers)
        self.slots = config.block_size
        self.drafts = config.max_depth
        self.mask_id = mask_id
        self.register_buffer("mask_embedding", torch.zeros(width), persistent=False)
        self.fc = nn.Linear(len(taps) * width, width, bias=False)
        self.hidden_norm = Norm(target)
        self.norm = Norm(target)
        nn.init.constant_(self.norm.weight, INITIAL_LOGIT_SCALE)
        windows = [config.window_of(layer) for layer in range(config.layers)]
        self.layers: Any = nn.ModuleList(_new_layer(config, target, window) for window in windows)
        if not config.sliding_window_non_causal:
            self.causal_layers = [layer for layer, window in enumerate(windows) if window]
        self.lm_head = nn.Linear(width, len(self.d2t), bias=False) if config.own_lm_head else None
        if config.markov_rank:
            self.markov = Markov(target.vocab_size, config.markov_rank, len(self.d2t))
        if config.selector_rank:
            self.markov = Markov(target.vocab_size, config.selector_rank, len(self.d2t))
            self.markov.gate = nn.Linear(width, config.selector_rank, bias=False)
            self.markov.shortlist = config.selector_top_k
        if config.confidence:
            self.confidence = nn.Linear(width + config.markov_rank + config.selector_rank, 1)

    def copy_embeddings(self, embed: Any) -> None:
        if self.embed_tokens is not None:
            self.mask_embedding = self.embed_tokens[self.mask_id].to(self.mask_embedding.device)
            return
        table = next(embed.parameters())  # It may have fewer padding rows than the one the head was trained with.
        mask = embed(torch.tensor(min(self.mask_id, len(table) - 1), device=table.device))
        self.mask_embedding = mask.detach().to(self.mask_embedding.device)

    def own_outputs(self) -> list[nn.Linear]:
        return [] if self.lm_head is None else [self.lm_head]

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        context = self.hidden_norm(self.fc(torch.cat([hidden_states[tap] for tap in self.taps], dim=2)))
        for layer in self.layers:
            layer.self_attn.store(context, positions, attend)
        return embeddings

    def block(self, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        masks = self.mask_embedding.to(states.dtype).expand(*positions.shape, self.slots - 1, -1)
        x = torch.cat([states[:, :, None], masks], dim=2).flatten(1, 2)
        # The first slot holds the token after the row, at that token's own position.
        positions = (positions[:, :, None] + torch.arange(1, self.slots + 1, device=x.device)).flatten(1)
        for layer in self.layers:
            x = layer(x, positions, attend)
        return self.norm(x.unflatten(1, (-1, self.slots))[:, :, -self.drafts :])
