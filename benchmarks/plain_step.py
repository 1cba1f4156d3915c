"""Computes the training loss in the usual way, as a baseline: with a padded batch, full logits and a square mask.

It has our head, precision and loss, so that only the way of computing them differs.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from heads import SequentialHead
from spec_common.errors import require
from spec_kernels import AttentionOptions
from trainer.config.loss import LossConfig
from trainer.config.schema import Recipe
from trainer.data.shards import Sample
from trainer.training.precision import autocast, mixes_precision


class SquareAttention:
    """Computes attention for a one-layer head. Row t sees the first pass up to t, and row t of each later pass."""

    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def store(self, keys: Tensor, values: Tensor) -> None:
        self.keys.append(keys)
        self.values.append(values)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        self.store(keys, values)
        diagonal = torch.eye(queries.shape[2], dtype=torch.bool, device=queries.device)
        mask = torch.cat([torch.ones_like(diagonal).tril(), *[diagonal] * (len(self.keys) - 1)], dim=1)
        keys = torch.cat(self.keys, dim=2)
        values = torch.cat(self.values, dim=2)
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=options.scale, enable_gqa=True
        ).transpose(1, 2)


def check_same_work(recipe: Recipe) -> None:
    """Refuses a recipe with which our step would compute something other than the plain step does."""
    require(
        recipe.loss.vocabulary is None and not recipe.train.freeze_output,
        "The plain step trains on the whole draft vocabulary, so ours would do less work. "
        "Add --loss.vocabulary null --train.freeze_output false.",
    )
    require(
        recipe.loss.terms == LossConfig().terms,
        "The plain step's loss is the forward KL alone. Set loss.kl to 1, and the other terms of the loss to 0.",
    )


def plain_loss(head: SequentialHead, model: Any, samples: Sequence[Sample], recipe: Recipe) -> Tensor:
    """Returns the forward KL loss, for a head that has its own output matrix."""
    tokens = pad_sequence([sample.tokens for sample in samples], batch_first=True).long().to(model.device)
    is_label = pad_sequence([sample.is_label for sample in samples], batch_first=True).to(model.device)
    full_dtype = next(head.parameters()).dtype
    ids = head.token_ids
    with torch.no_grad():
        output = model(tokens[:, :-1], output_hidden_states=True, use_cache=False)
        hidden_states = {tap: output.hidden_states[tap].to(full_dtype) for tap in head.taps}
        embeddings = model.get_input_embeddings()(tokens).to(full_dtype)
        target_probs = output.logits[:, :, ids].to(full_dtype).softmax(dim=2)
        del output

    def ahead(rows: Tensor, steps: int) -> Tensor:
        """Shifts the rows, so that row t holds what row t + steps held."""
        return torch.cat([rows[:, steps:], torch.zeros_like(rows[:, :steps])], dim=1)[:, : tokens.shape[1] - 1]

    attend = SquareAttention()
    positions = torch.arange(tokens.shape[1] - 1, device=model.device)[None]
    reached = torch.ones_like(is_label[:, 1:])
    draftable = torch.isin(tokens, ids)
    sums = []
    weights = []
    with autocast(model.device, mixes_precision(recipe.target.dtype, model.device)):
        states = head.read(hidden_states, ahead(embeddings, 1), positions, attend)
        for depth in range(1, recipe.depth + 1):
            if depth > 1:
                states = head.step(states, ahead(embeddings, depth), positions + depth - 1, attend)
            draft_logprobs = head.own_outputs()[0](head.readout(states, depth)).log_softmax(dim=2, dtype=full_dtype)
            reached = reached & ahead(is_label, depth + 1)
            is_scored = reached & ahead(draftable, depth + 1)
            weight = is_scored.to(full_dtype) * recipe.loss.depth_decay ** (depth - 1)
            kl = F.kl_div(draft_logprobs, ahead(target_probs, depth), reduction="none").sum(dim=2)
            weights.append(weight)
            sums.append((kl * weight).sum())
    return torch.stack(sums).sum() / torch.stack(weights).sum()
