"""The training step as it is usually written: a padded batch, whole logits and a square mask.

It has our head, precision and loss, so that only the way of computing them differs.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from heads import SequentialHead
from spec_kernels import AttentionOptions
from trainer.config.schema import Recipe
from trainer.data.shards import Sample
from trainer.training.precision import autocast, mixes_precision


class SquareAttention:
    """For a head of one layer. Row t sees the first pass up to t, and row t of each later pass."""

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
        keys, values = torch.cat(self.keys, dim=2), torch.cat(self.values, dim=2)
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=options.scale, enable_gqa=True
        ).transpose(1, 2)


def plain_loss(head: SequentialHead, model: Any, samples: Sequence[Sample], recipe: Recipe) -> Tensor:
    """Forward KL, for a head with an output matrix of its own."""
    tokens = pad_sequence([sample.tokens for sample in samples], batch_first=True).long().to(model.device)
    is_label = pad_sequence([sample.is_label for sample in samples], batch_first=True).to(model.device)
    precise, ids = next(head.parameters()).dtype, head.token_ids
    with torch.no_grad():
        output = model(tokens[:, :-1], output_hidden_states=True, use_cache=False)
        hidden_states = {tap: output.hidden_states[tap].to(precise) for tap in head.taps}
        embeddings = model.get_input_embeddings()(tokens).to(precise)
        teacher = output.logits[:, :, ids].to(precise).softmax(dim=2)
        del output

    def ahead(x: Tensor, steps: int) -> Tensor:
        """Row t gets what row t + steps has."""
        return torch.cat([x[:, steps:], torch.zeros_like(x[:, :steps])], dim=1)[:, : tokens.shape[1] - 1]

    attend, positions = SquareAttention(), torch.arange(tokens.shape[1] - 1, device=model.device)[None]
    reached, draftable = torch.ones_like(is_label[:, 1:]), torch.isin(tokens, ids)
    sums, weights = [], []
    with autocast(model.device, mixes_precision(recipe.target.dtype, model.device)):
        states = head.read(hidden_states, ahead(embeddings, 1), positions, attend)
        for depth in range(1, recipe.depth + 1):
            if depth > 1:
                states = head.step(states, ahead(embeddings, depth), positions + depth - 1, attend)
            log_q = head.own_outputs()[0](head.readout(states, depth)).log_softmax(dim=2, dtype=precise)
            reached = reached & ahead(is_label, depth + 1)
            weights.append((reached & ahead(draftable, depth + 1)).to(precise) * recipe.loss.depth_decay ** (depth - 1))
            sums.append((F.kl_div(log_q, ahead(teacher, depth), reduction="none").sum(dim=2) * weights[-1]).sum())
    return torch.stack(sums).sum() / torch.stack(weights).sum()
