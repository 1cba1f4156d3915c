"""Gives a head the shape that a layout demands, and takes that back, without changing what it drafts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heads.base import Head
from heads.registry import build_head

TargetModel = Callable[[], Any]  # gives the transformers model, and is called only where a layout needs a copy


def refit(
    head: Head, options: Mapping[str, Any], token_ids: Tensor, scale: float, model: TargetModel | None = None
) -> Head:
    """A copy with other `options`, that drafts `token_ids`, and scales embeddings by `scale` if it scales them."""
    made: Any = build_head(replace(head.config, **options), head.target)
    have, dtype = head.state_dict(), next(head.parameters()).dtype

    def tensor(name: str, like: Tensor) -> Tensor:
        if name == "d2t":
            return token_ids - torch.arange(len(token_ids))
        if name in have:
            values = have[name].clone()
        elif name.endswith(".bias"):
            values = torch.zeros(len(head.d2t) if name.startswith("lm_head") else len(like), dtype=dtype)
        elif model is None:
            raise ValueError(f"{name} is missing")
        else:
            values = model().get_output_embeddings().weight[head.token_ids].to(dtype)
        return _rows_for(token_ids, values, head) if name.startswith("lm_head") else values

    made.load_state_dict({name: tensor(name, like) for name, like in made.state_dict().items()}, assign=True)
    if hasattr(made, "embedding_scale"):
        made.rescale_embeddings(scale)
    return made


def embedding_scale(head: Any) -> float:
    return head.embedding_scale.factor.item() if hasattr(head, "embedding_scale") else 1.0


def _rows_for(token_ids: Tensor, rows: Tensor, head: Head) -> Tensor:
    """A token that the head lacks gets the mean row. Its logit is then the mean of the others, and never the best."""
    if torch.equal(token_ids, head.token_ids):
        return rows
    table = rows.float().mean(dim=0).to(rows.dtype).expand(head.target.vocab_size, *rows.shape[1:]).clone()
    table[head.token_ids] = rows
    return table[token_ids]
