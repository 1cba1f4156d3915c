"""DFlash (Chen et al., 2026): a few layers that fill in a block of masks in one pass. DSpark is its options."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from heads.base import FIRST_SHARPNESS, HeadConfig, Markov, ParallelHead
from heads.layers import DecoderLayer, Norm, check_taps, deep_taps, kv_shape
from heads.spec import Attend, HiddenStates, TargetSpec
from spec_common.errors import require, require_not_negative, require_positive


@dataclass
class DFlashConfig(HeadConfig):
    """A DFlash head. DSpark sets the last three keys.

    Args:
        taps: The layers whose inputs the head reads, ascending; L is the final, normed state.
            The default is one for each of its layers, spread from 2 to L - 2. With fewer than three
            layers, it is L // 2, L - 3 and L - 1. Other engines cannot give taps 0 and L.
        layers: Decoder layers.
        block_size: Slots in a block: the last token, and masks.
        mask_token_id: The token whose embedding fills a mask. The default is the last of the vocabulary.
        own_lm_head: Train a copy of the target's output matrix, rather than use it frozen.
        anchor_predicts: Every slot predicts the token after it, the first too, so a block drafts one more.
        markov_rank: Above 0, a table of this rank corrects each draft by the token before it.
        confidence: Learn how likely each draft is to be accepted, and choose by that which are verified.
    """

    kind: str = "dflash"
    taps: list[int] | None = None
    layers: int = 5
    block_size: int = 16
    mask_token_id: int | None = None
    own_lm_head: bool = False
    anchor_predicts: bool = False
    markov_rank: int = 0
    confidence: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "layers", prefix="head.")
        require_not_negative(self, "mask_token_id", "markov_rank", prefix="head.")
        require(self.block_size > 1, f"head.block_size is {self.block_size}. Set it to 2 or more.")

    @property
    def max_depth(self) -> int:
        return self.block_size - 1 + self.anchor_predicts


def spread_taps(count: int, layers: int) -> list[int]:
    """The authors' choice. They number a layer's output, which is one less than our tap."""
    outputs = [layers // 2] if count == 1 else [round(1 + n * (layers - 4) / (count - 1)) for n in range(count)]
    return sorted({min(max(output + 1, 0), layers) for output in outputs})


class DFlash(ParallelHead):
    """A state is only the embedding of the token after a row. What a block knows of the text, it attends to."""

    mask_embedding: Tensor

    def __init__(self, config: DFlashConfig, target: TargetSpec) -> None:
        width, last_token = target.hidden_size, target.vocab_size - 1
        if (taps := config.taps) is None:
            taps = spread_taps(config.layers, target.num_layers) if config.layers > 2 else deep_taps(target.num_layers)
        mask_id = last_token if config.mask_token_id is None else config.mask_token_id
        require(mask_id <= last_token, f"head.mask_token_id is {mask_id}. Choose a token from 0 to {last_token}.")
        super().__init__(replace(config, taps=taps, mask_token_id=mask_id), target)
        self.taps, self.kv_shape = check_taps(taps, target.num_layers), kv_shape(target, config.layers)
        self.slots, self.drafts, self.mask_id = config.block_size, config.max_depth, mask_id
        self.register_buffer("mask_embedding", torch.zeros(width), persistent=False)
        self.fc = nn.Linear(len(taps) * width, width, bias=False)
        self.hidden_norm, self.norm = Norm(target), Norm(target)
        nn.init.constant_(self.norm.weight, FIRST_SHARPNESS)
        self.layers: Any = nn.ModuleList(DecoderLayer(target, qk_norm=True) for _ in range(config.layers))
        self.lm_head = nn.Linear(width, len(self.d2t), bias=False) if config.own_lm_head else None
        if config.markov_rank:
            self.markov = Markov(target.vocab_size, config.markov_rank, len(self.d2t))
        if config.confidence:
            self.confidence = nn.Linear(width + config.markov_rank, 1)

    def borrow(self, embed: Any) -> None:
        table = next(embed.parameters())  # which may be padded less than that of the head's own target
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
