"""Adds tokens to the draft vocabulary of a trained head."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from heads.base import Head, ParallelHead

NUM_FITTED_ROWS = 4096  # This many rows of an output layer are enough to compare it with the matrix that it began as.


def missing_tokens(head: Head, token_counts: Tensor) -> Tensor:
    """Returns the tokens that `token_counts` [V] has and the draft vocabulary lacks, the most frequent first."""
    counts = token_counts[: head.target.vocab_size].cpu()
    by_count = counts.argsort(descending=True, stable=True)[: int(counts.count_nonzero())]
    return by_count[~torch.isin(by_count, head.token_ids.cpu())]


@torch.no_grad()
def extend_vocabulary(head: Head, token_ids: Tensor, output_matrix: Tensor) -> Head:
    """Returns a copy of the head that can draft `token_ids` too. `output_matrix` [V, D] is the target's.

    The logits of the head's own tokens do not change. Their draft ids do, because those follow the order of the
    target's ids. So a loss or an optimizer must be built again for the copy. A new token's `token_counts` is 0.
    """
    old_ids = head.token_ids
    all_ids = torch.cat([old_ids, token_ids.to(old_ids)]).unique()
    if all_ids[0] < 0 or all_ids[-1] >= head.target.vocab_size:
        raise ValueError(f"Token ids must be from 0 to {head.target.vocab_size - 1}.")
    is_old = torch.isin(all_ids, old_ids)

    def with_rows(old_rows: Tensor, new_rows: Tensor | None = None) -> Tensor:
        rows = old_rows.new_zeros(len(all_ids), *old_rows.shape[1:])
        mask = is_old.to(rows.device)
        rows[mask] = old_rows
        if new_rows is not None:
            rows[~mask] = new_rows.to(rows)
        return rows

    def extend_layer(layer: Any, new_rows: Tensor | None) -> None:
        layer.out_features = len(all_ids)
        layer.weight = nn.Parameter(with_rows(layer.weight, new_rows), layer.weight.requires_grad)
        if layer.bias is not None:
            layer.bias = nn.Parameter(with_rows(layer.bias, layer.bias.mean()), layer.bias.requires_grad)

    extended = copy.deepcopy(head)
    extended.config = replace(head.config, draft_vocab_size=len(all_ids))
    extended.d2t = all_ids - torch.arange(len(all_ids), device=all_ids.device)
    extended.token_counts = with_rows(head.token_counts)
    for output in extended.own_outputs():
        extend_layer(output, _new_rows(head, output.weight, all_ids[~is_old], output_matrix))
    if isinstance(extended, ParallelHead) and extended.markov is not None:
        extend_layer(extended.markov.output, None)
    return extended


def _new_rows(head: Head, trained_rows: Tensor, new_ids: Tensor, output_matrix: Tensor) -> Tensor:
    """Returns a new head's rows for `new_ids`, scaled and shifted as best fits the head's `trained_rows`.

    A frozen output layer thus gets exactly a new head's rows. One that has nothing in common with the target's
    gets its own mean row, whose logit is never the highest.
    """
    stride = max(1, len(trained_rows) // NUM_FITTED_ROWS)
    trained = trained_rows[::stride].cpu().double()
    initial = head.initial_output_rows(head.token_ids[::stride], output_matrix).cpu().double()
    centred = initial - initial.mean(dim=0)
    spread = centred.square().sum()
    scale = (centred * trained).sum() / spread if spread else 1.0
    shift = trained.mean(dim=0) - scale * initial.mean(dim=0)
    return scale * head.initial_output_rows(new_ids, output_matrix).cpu().float() + shift.float()
