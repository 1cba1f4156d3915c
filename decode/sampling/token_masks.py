"""Applies grammars to the target's logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.core.staging import int_vector


@dataclass(frozen=True)
class TokenMasks:
    """Holds the tokens that are allowed in some rows of the logits. The other rows are free."""

    rows: Tensor  # [C]
    bits: Tensor  # [C, ceil(V / 8)] uint8: bit t % 8 of byte t // 8 allows token t

    @classmethod
    def of(cls, masks_by_row: Mapping[int, bytes]) -> "TokenMasks":
        bits = torch.frombuffer(bytearray().join(masks_by_row.values()), dtype=torch.uint8)
        return cls(int_vector(masks_by_row), bits.view(len(masks_by_row), -1))

    def apply(self, logits: Tensor) -> None:
        """Adds -inf to the logits [R, V] of the forbidden tokens."""
        penalties = F.embedding(self.bits.int(), _penalties_by_byte(logits.device, logits.dtype))
        logits.index_add_(0, self.rows, penalties.flatten(1)[:, : logits.shape[1]])


@cache
def _penalties_by_byte(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns [256, 8]: for each value of a mask's byte, what is added to its eight logits."""
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return bits.to(dtype).log()
