"""Launches decode steps: from a CUDA graph where it can, and with overlap before the last step's results are read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import AsyncCopy, GraphStager, Stager
from decode.engine.cuda_graphs import CudaGraphRunner
from decode.engine.model_runner import ModelRunner
from decode.engine.step_output import PendingStep, StepResults


class StepExecutor:
    def __init__(self, runner: ModelRunner, graphs: CudaGraphRunner | None, overlap: bool) -> None:
        self.runner = runner
        self.graphs = graphs
        self.overlap = overlap
        # For each row, this holds how many tokens its latest step emitted, and the last of them.
        self.latest = torch.zeros((runner.padding_request.row + 1, 2), dtype=torch.int64, device=runner.device)

    def launch(self, requests: Sequence[Request], draft_size: int, pending: PendingStep | None) -> PendingStep:
        """Gives the device a step. `pending` is the step before it, if the host has not read its results yet."""
        timer = AsyncCopy(self.runner.device)
        graph_rows = None
        if self.graphs and self.runner.capturable(requests, draft_size):
            graph_rows = self.graphs.rows_for(len(requests))
        stager = self.graphs.stager() if self.graphs and graph_rows else Stager(self.runner.device)
        num_pad_rows = graph_rows - len(requests) if graph_rows else 0
        ahead = pending.max_tokens if pending else 0
        batch = self.runner.prepare_inputs(requests, draft_size, stager, ahead, num_pad_rows)

        is_stale = None
        if self.overlap:  # This is also staged when nothing is pending, so that one graph serves both cases.
            in_pending_step = set(pending.requests if pending else ())
            is_stale = stager.send([request in in_pending_step for request in requests] + [False] * num_pad_rows)

        step = partial(self._step, batch, is_stale)
        if self.graphs and isinstance(stager, GraphStager):
            results, was_captured = self.graphs.run(step, stager, batch.graph_key)
            return PendingStep(batch, results, timer, was_captured)
        return PendingStep(batch, step(), timer, was_captured=False)

    @torch.inference_mode()
    def _step(self, batch: Batch, is_stale: Tensor | None) -> StepResults:
        """Runs what a graph holds. `is_stale` [B] marks the rows that were staged without their last step's results."""
        if is_stale is None:
            return StepResults.of(*self.runner.step(batch))
        emitted, last_token_ids = self.latest[batch.rows].unbind(1)
        emitted = emitted * is_stale
        current = replace(
            batch,
            context_lens=batch.context_lens + emitted,
            last_token_ids=torch.where(is_stale, last_token_ids, batch.last_token_ids),
            # A request that the pending step ends takes one more step, whose tokens are dropped.
            remaining_tokens=(batch.remaining_tokens - emitted).clamp(min=1),
        )
        tree, verified = self.runner.step(current)
        lengths = verified.lengths[:, None]
        self.latest[batch.rows] = torch.cat([lengths, verified.tokens.gather(1, lengths - 1)], dim=1)
        return StepResults.of(tree, verified)
