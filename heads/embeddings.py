"""Checks, resizes and compares tables with a row for each token, such as the embeddings that a head came with."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from heads.base import MAX_PADDING
from heads.spec import TargetSpec
from heads.weights import dtype_name, is_quantized
from spec_common.errors import require

ROWS_PER_CHUNK = 4096
# A row that differs by less than this share of its norm is a copy that was stored in another precision.
ROUNDING_TOLERANCE = 0.02


def check_table(name: str, table: Tensor, target: TargetSpec) -> None:
    """Refuses a table that cannot stand in for the target's embeddings."""
    needed = [target.vocab_size, target.hidden_size]
    fits = table.ndim == 2 and table.shape[1] == needed[1] and abs(len(table) - needed[0]) <= MAX_PADDING
    require(fits and len(table), f"its {name} is {list(table.shape)}, not {needed}")
    require(not is_quantized(table), f"its {name} is of the type {dtype_name(table.dtype)}")


def resized(table: Tensor, num_rows: int) -> Tensor:
    """Returns a copy that is cut, or padded with zeros. Models with one tokenizer may differ in their padding."""
    return F.pad(table, (0, 0, 0, num_rows - len(table)))


@torch.no_grad()
def is_copy_of(table: Tensor, embed: Any) -> bool:
    """Tells whether every row of `table` is what the target's embedding module gives for that token."""
    weight = next(embed.parameters())
    # Gemma scales its embeddings in the module, and a copy may have been taken before or after that.
    scale = float(getattr(embed, "embed_scale", 1))
    for ids in torch.arange(min(len(table), len(weight))).split(ROWS_PER_CHUNK):
        wanted = embed(ids.to(weight.device)).float().cpu()
        found = table[ids.to(table.device)].float().cpu()
        if not (same_rows(found, wanted) or same_rows(found * scale, wanted)):
            return False
    return True


def same_rows(found: Tensor, wanted: Tensor) -> bool:
    """Tells whether two matrices are equal apart from rounding."""
    norms = wanted.norm(dim=1)
    # The rows of unused tokens can be so small that float16 stores them as zeros.
    allowed = ROUNDING_TOLERANCE * norms.clamp(min=ROUNDING_TOLERANCE * norms.mean().item())
    return bool(((found - wanted).norm(dim=1) <= allowed).all())
