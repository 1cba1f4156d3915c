"""Lets a step start before the host has read the one before it, by keeping that step's tokens on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.batch import VerifyBatch
from decode.engine.runner.step_plan import RequestTable
from decode.verify.base import VerifyOutput


class LatestTokens:
    """Holds, for each row, the context length after its latest step, the last token, and all that the step emitted."""

    def __init__(self, num_rows: int, max_emitted: int, device: torch.device) -> None:
        self.max_emitted = max_emitted
        self.table = torch.zeros((num_rows, 2 + max_emitted), dtype=torch.int64, device=device)

    def update(self, batch: VerifyBatch, verified: VerifyOutput) -> None:
        lengths = verified.lengths[:, None]
        width = verified.tokens.shape[1]
        emitted = torch.where(torch.arange(width, device=lengths.device) < lengths, verified.tokens, -1)
        columns = [
            batch.context_lens[:, None] + lengths,
            verified.tokens.gather(1, lengths - 1),
            F.pad(emitted, (0, self.max_emitted - width), value=-1),
        ]
        self.table[batch.rows] = torch.cat(columns, dim=1)

    def current(self, requests: RequestTable) -> tuple[Tensor, Tensor]:
        """Returns the context lengths and the last tokens [B], with the stale ones brought up to date."""
        assert requests.is_stale is not None
        context_lens, last_token_ids = self.table[requests.rows, :2].unbind(1)
        return (
            torch.where(requests.is_stale, context_lens, requests.context_lens),
            torch.where(requests.is_stale, last_token_ids, requests.last_token_ids),
        )

    def unread(self, requests: RequestTable) -> Tensor:
        """Returns [B, any], padded with -1: the tokens that the host did not know of when it planned the step."""
        assert requests.is_stale is not None
        return torch.where(requests.is_stale[:, None], self.table[requests.rows, 2:], -1)
