"""Converts a head to the options and vocabulary that a format requires, and back, without changing what it drafts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heads.base import Head
from heads.embeddings import resized
from heads.registry import build_head

# Returns the target's transformers model. It is called only if a format needs a copy of the target's weights.
TargetLoader = Callable[[], Any]


def convert_head(
    head: Head, options: Mapping[str, Any], token_ids: Tensor, scale: float, load_target: TargetLoader | None = None
) -> Head:
    """Returns a copy of the head with other `options`, whose draft vocabulary is `token_ids`.

    If this kind of head scales its embeddings, the copy scales them by `scale`. A bias that the head lacks is zero,
    an output matrix that it lacks is the target's, and embeddings to keep are those that it came with.
    """
    converted: Any = build_head(replace(head.config, **options), head.target)
    original = head.state_dict()
    dtype = next(head.parameters()).dtype

    def tensor_for(name: str, placeholder: Tensor) -> Tensor:
        if name == "d2t":
            return token_ids - torch.arange(len(token_ids))
        is_output = name.startswith(("lm_head", "markov.output"))
        if name in original:
            values = original[name].clone()
        elif name == "embed_tokens" and head.own_embeddings is not None:
            values = resized(head.own_embeddings, len(placeholder))
        elif name.endswith(".bias"):
            values = torch.zeros(len(head.d2t) if is_output else len(placeholder), dtype=dtype)
        elif load_target is None:
            raise ValueError(f"{name} is missing")
        else:
            # The head may have been trained with more padding rows than this target has.
            output_matrix = load_target().get_output_embeddings().weight
            values = output_matrix[head.token_ids.clamp(max=len(output_matrix) - 1)].to(dtype)
        return _rows_for(token_ids, values, head) if is_output else values

    tensors = {name: tensor_for(name, placeholder) for name, placeholder in converted.state_dict().items()}
    converted.load_state_dict(tensors, assign=True)
    if hasattr(converted, "embedding_scale"):
        converted.rescale_embeddings(scale)
    return converted


def keeping_embeddings(head: Head) -> Head:
    """Returns a copy of a published head, in which the embeddings that it came with are saved like its weights."""
    return convert_head(head, {"keep_embeddings": True}, head.token_ids, scale=1)


def embedding_scale(head: Any) -> float:
    """Returns the factor by which the head multiplies the target's embeddings."""
    return head.embedding_scale.factor.item() if hasattr(head, "embedding_scale") else 1.0


def _rows_for(token_ids: Tensor, rows: Tensor, head: Head) -> Tensor:
    """Returns the rows of an output layer for `token_ids`, given its `rows` for the head's draft vocabulary.

    A token that the head lacks gets the mean row. Its logit is then the mean of the others, and never the highest.
    """
    if torch.equal(token_ids, head.token_ids):
        return rows
    mean_row = rows.float().mean(dim=0).to(rows.dtype)
    table = mean_row.expand(head.target.vocab_size, *rows.shape[1:]).clone()
    table[head.token_ids] = rows
    return table[token_ids]
