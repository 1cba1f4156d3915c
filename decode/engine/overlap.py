"""Gives the device a step: from a graph where it can, and ahead of the last one's results if asked."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import AsyncCopy, to_device
from decode.engine.cuda_graphs import CudaGraphRunner
from decode.engine.model_runner import ModelRunner
from decode.engine.step_output import PendingStep, StepResults


class StepExecutor:
    def __init__(self, runner: ModelRunner, graphs: CudaGraphRunner | None, overlap: bool) -> None:
        self.runner, self.graphs, self.overlap = runner, graphs, overlap
        # For each row: how many tokens its latest step emitted, and the last of them.
        self.latest = torch.zeros((runner.blank.row + 1, 2), dtype=torch.int64, device=runner.device)

    def launch(self, requests: Sequence[Request], draft_size: int, unread: PendingStep | None) -> PendingStep:
        runner, span = self.runner, AsyncCopy(self.runner.device)
        rows = self.graphs.rows_for(len(requests)) if self.graphs and runner.capturable(requests, draft_size) else None
        graphs, behind = self.graphs if rows else None, None
        with graphs.inbox.filling() if graphs else nullcontext():
            batch = runner.prepare_inputs(requests, draft_size, unread.most_tokens if unread else 0, rows)
            if self.overlap:  # also with nothing unread, so that one graph serves both
                moved = set(unread.requests if unread else ())
                behind = to_device(
                    [request in moved for request in requests] + [False] * batch.num_pad_rows, runner.device
                )
        step = partial(self._step, batch, behind)
        results, captured = graphs.run(step, runner.graph_key(batch)) if graphs else (step(), False)
        return PendingStep(batch, results, span, captured)

    @torch.inference_mode()
    def _step(self, batch: Batch, behind: Tensor | None) -> StepResults:
        """What a graph holds. `behind` [B] marks the rows that were staged without their latest step's results."""
        if behind is None:
            return StepResults.of(*self.runner.step(batch))
        emitted, last = self.latest[batch.rows].unbind(1)
        emitted, roots = emitted * behind, torch.where(behind, last, batch.last_token_ids)
        # A request that the unread step ends takes one more, whose tokens are dropped.
        remaining_tokens = (batch.remaining_tokens - emitted).clamp(min=1)
        tree, verified = self.runner.step(
            replace(
                batch,
                context_lens=batch.context_lens + emitted,
                last_token_ids=roots,
                remaining_tokens=remaining_tokens,
            )
        )
        lengths = verified.lengths[:, None]
        self.latest[batch.rows] = torch.cat([lengths, verified.tokens.gather(1, lengths - 1)], dim=1)
        return StepResults.of(tree, verified)
