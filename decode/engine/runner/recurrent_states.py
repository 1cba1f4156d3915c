"""Runs the device's share of the work on a hybrid target's recurrent states: their commits and their copies."""

from dataclasses import replace

import torch

from decode.batch import VerifyBatch
from decode.engine.config import EngineConfig
from decode.engine.runner.packed_pass import PackedPass
from decode.engine.runner.step_plan import StepPlan
from decode.kv_cache.cache import free_bytes
from decode.kv_cache.recurrent_store import RecurrentLayout, RecurrentStore
from decode.verify.base import VerifyOutput
from spec_kernels.inference.recurrent.metadata import AcceptedPaths

MIN_SAVED_STATES = 16  # A CPU keeps no more than this.
SAVED_STATES_PER_ROW = 4  # One request saves up to this many.
SAVED_STATES_MEMORY_SHARE = 0.1  # of the memory that the weights leave


class RecurrentStates:
    def __init__(self, layout: RecurrentLayout, max_batch_size: int, num_saved: int, max_rows: int) -> None:
        num_rows = max_batch_size + 1  # One is for padding.
        self.saved_slots = range(num_rows, num_rows + num_saved)
        self.store = RecurrentStore(layout, self.saved_slots.stop)
        self.store.reserve(max_rows)
        self.max_rows = max_rows
        self.copies: list[tuple[int, int]] = []  # The scheduler queues a source and a destination for each.
        self.has_begun_commit = False  # in the latest step

    @torch.inference_mode()
    def begin_step(self) -> None:
        """Makes the queued copies, in order. They allocate nothing, so a step that fails need not repeat them."""
        for source, destination in self.copies:
            self.store.copy_slot(source, destination)
        self.copies.clear()
        self.has_begun_commit = False

    def commit(self, plan: StepPlan, packed: PackedPass, batch: VerifyBatch, verified: VerifyOutput) -> None:
        """Appends each request's chunk or accepted path to its state."""
        accepted, rows, _ = verified.packed(packed.nodes)
        paths = packed.accepted_paths(accepted, rows)
        if plan.requests.is_stale is not None:
            # With overlap, a request that has ended takes a spare step. Its state stays, for the prefix cache.
            has_stopped = (batch.last_token_ids[:, None] == batch.stop_ids).any(dim=1)
            is_full = batch.context_lens + 1 >= batch.max_lengths
            has_ended = plan.requests.is_stale & (has_stopped | is_full)
            paths = replace(paths, lengths=paths.lengths.masked_fill(has_ended, 0))
        if plan.state_saves:
            self._append(plan.state_saves)
        self.has_begun_commit = True
        self._append(paths)

    def _append(self, paths: AcceptedPaths) -> None:
        self.store.commit(paths)


def saved_states_that_fit(layout: RecurrentLayout, config: EngineConfig) -> int:
    if not config.kv_cache.enable_block_reuse:
        return 0
    wanted = MIN_SAVED_STATES
    if layout.devices[0].type != "cpu":
        wanted = max(wanted, SAVED_STATES_PER_ROW * config.max_batch_size)
    room = sum(map(free_bytes, set(layout.devices))) * SAVED_STATES_MEMORY_SHARE
    return min(wanted, int(room // layout.bytes_per_slot))
