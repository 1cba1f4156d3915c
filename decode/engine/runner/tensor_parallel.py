"""Runs an engine's steps on all the ranks of a sharded target.

The first rank runs the whole step. The others get only the target's share of it: the changes to the page table, the
rows of the pass, and the accepted paths. So they need no drafter, verifier or grammar, and no rounding can make two
ranks choose different tokens. All of it goes in one message before each pass, and a hybrid's commit in a second.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from decode.batch import Batch
from decode.drafters.base import Drafter
from decode.engine.config import EngineConfig
from decode.engine.cuda_graphs import CudaGraphs
from decode.engine.runner.model_runner import ModelRunner
from decode.engine.runner.packed_pass import TargetInputs
from decode.engine.runner.recurrent_states import RecurrentStates
from decode.engine.runner.step_plan import StepPlan
from decode.kv_cache.page_table import PageUpdates
from decode.kv_cache.recurrent_store import RecurrentLayout
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.target import Target
from decode.parallel.leader import Leader, leader_of
from decode.parallel.ranks import OpenCheckpoint, sharded_target
from decode.verify.base import Verifier
from heads.spec import HiddenStates
from spec_common.errors import require
from spec_kernels.inference.recurrent.metadata import AcceptedPaths


@contextmanager
def target_on_ranks(
    source: ModelCheckpoint, reopen: OpenCheckpoint, size: int, drafters: Iterable[Drafter]
) -> Iterator[Target]:
    """Loads a target on `size` ranks, which may be 1. What cannot be sharded is refused before any rank starts."""
    if size == 1:
        yield load_target(source)
        return
    source.plan_shards(size)
    for drafter in drafters:
        _check_drafter(drafter)
    with sharded_target(reopen, size) as target:
        target.source.chat = source.chat
        yield target


def default_runner(target: Target, drafter: Drafter, config: EngineConfig) -> ModelRunner:
    leader = leader_of(target)
    return LeadingRunner(leader, drafter, config) if leader else ModelRunner(target, drafter, config)


def _check_drafter(drafter: Drafter) -> None:
    """Refuses a drafter that would need the other ranks."""
    require(
        not any(part.runs_target for part in drafter.parts),
        "A drafter that runs the target's own layers, as self-speculation does, is not supported with tensor "
        "parallelism. Use a head, a draft model or n-grams.",
    )


class LeadingRunner(ModelRunner):
    """Has a `FollowingRunner` on each other rank repeat all that it does with the target's layers and their caches."""

    def __init__(self, leader: Leader, drafter: Drafter, config: EngineConfig) -> None:
        _check_drafter(drafter)
        if leader.target.device.type == "cpu":  # The ranks' caches may all take from one machine's memory.
            fraction = config.kv_cache.free_gpu_memory_fraction / leader.group.size
            config = replace(config, kv_cache=replace(config.kv_cache, free_gpu_memory_fraction=fraction))
        super().__init__(leader.target, drafter, config)
        self._leader = leader
        # A user's verifier or function may be defined where the other ranks cannot import it.
        own_config = replace(config, verifier=Verifier(), draft_limit=None)
        self._key = leader.create(self, FollowingRunner, own_config, drafter.size, drafter.num_lookahead_slots)
        leader.on_closing(self.drop_graphs)  # NCCL does not close while a graph holds one of its collectives.

    @property
    def rank_failure(self) -> str | None:
        return self._leader.failure

    def make_graphs(self, max_rows: int) -> None:
        super().make_graphs(max_rows)
        self._leader.queue(self._key, ModelRunner.make_graphs, max_rows)

    def drop_graphs(self) -> None:
        super().drop_graphs()
        self._leader.queue(self._key, ModelRunner.drop_graphs)

    def release_cached_memory(self) -> None:
        super().release_cached_memory()
        self._leader.queue(self._key, ModelRunner.release_cached_memory)

    def pages_that_fit(self) -> int:
        return min(super().pages_that_fit(), *self._leader.ask(self._key, ModelRunner.pages_that_fit))

    def allocate_cache(self, pages: int) -> None:
        super().allocate_cache(pages)
        self._leader.ask(self._key, ModelRunner.allocate_cache, pages)

    def _saved_states_that_fit(self, layout: RecurrentLayout) -> int:
        return min(super()._saved_states_that_fit(layout), *self._leader.ask(self._key, FollowingRunner.saved_states))

    def _make_states(self, layout: RecurrentLayout, num_saved: int, max_rows: int) -> RecurrentStates:
        states = _LeadingStates(self._leader, self._key, layout, self.config.max_batch_size, num_saved, max_rows)
        self._leader.ask(self._key, FollowingRunner.make_states, num_saved, max_rows)
        return states

    def _update_cache(self, plan: StepPlan) -> None:
        super()._update_cache(plan)
        self._leader.queue(self._key, FollowingRunner.update_pages, plan.page_updates)

    def _run_pass(self, inputs: TargetInputs, graphs: CudaGraphs | None) -> HiddenStates:
        # A collective must be captured on all ranks or on none.
        is_capturing = bool(graphs and graphs.target.capture)
        self._leader.queue(self._key, FollowingRunner.run_pass, inputs, graphs is not None, is_capturing)
        with self._leader.together():
            return super()._run_pass(inputs, graphs)

    def _move_paths(self, batch: Batch, root_positions: Tensor, starts: Tensor, offsets: Tensor) -> None:
        super()._move_paths(batch, root_positions, starts, offsets)
        max_context = batch.page_table.shape[1] * batch.page_size
        paths = root_positions, starts, offsets
        self._leader.queue(self._key, FollowingRunner.move_paths, batch.rows, max_context, *paths)


class _LeadingStates(RecurrentStates):
    def __init__(self, leader: Leader, key: int, layout: RecurrentLayout, *sizes: int) -> None:
        super().__init__(layout, *sizes)
        self._leader = leader
        self._key = key

    def begin_step(self) -> None:
        if self.copies:
            self._leader.queue(self._key, FollowingRunner.copy_states, self.copies.copy())
        super().begin_step()

    def _append(self, paths: AcceptedPaths) -> None:
        super()._append(paths)
        self._leader.queue(self._key, FollowingRunner.append_to_states, paths)
        self._leader.flush()  # This takes long enough that the others should do it while this rank drafts.


class FollowingRunner(ModelRunner):
    """Holds one rank's shard of the KV cache and of the recurrent states."""

    def __init__(self, target: Target, config: EngineConfig, draft_size: int, num_lookahead_slots: int) -> None:
        """The last two are the first rank's drafter's. They give the page table its shape."""
        stand_in = Drafter()
        stand_in.size = draft_size
        stand_in.num_lookahead_slots = num_lookahead_slots
        super().__init__(target, stand_in, config)

    def saved_states(self) -> int:
        assert self.target.recurrent.layout
        return self._saved_states_that_fit(self.target.recurrent.layout)

    def make_states(self, num_saved: int, max_rows: int) -> None:
        assert self.target.recurrent.layout
        self.states = self._make_states(self.target.recurrent.layout, num_saved, max_rows)

    def update_pages(self, updates: PageUpdates) -> None:
        self.page_table.update(updates)

    def run_pass(self, inputs: TargetInputs, uses_graphs: bool, is_capturing: bool) -> None:
        graphs = self.graphs if uses_graphs else None
        with graphs.capturing() if graphs and is_capturing else nullcontext():
            self._run_pass(inputs, graphs)

    def move_paths(self, rows: Tensor, max_context: int, *paths: Tensor) -> None:
        self.store.move(self.page_table.select(rows, max_context), *paths)

    def copy_states(self, copies: list[tuple[int, int]]) -> None:
        assert self.states
        self.states.copies += copies
        self.states.begin_step()

    def append_to_states(self, paths: AcceptedPaths) -> None:
        assert self.states
        self.states.store.commit(paths)
