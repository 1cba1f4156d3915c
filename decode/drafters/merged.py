"""Combines several drafters into one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice

from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import Staged, Stager
from decode.core.tree import Tree
from decode.drafters.base import Committed, Drafter
from decode.kv_cache.cache import KVStore
from decode.model.target import Target


class MergedDrafter(Drafter):
    """Merges the drafters' trees and keeps the likeliest nodes, as many as the largest drafter alone would propose."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self.drafters = drafters
        self.size = max(drafter.size for drafter in drafters)
        # A draft model caches the token after the accepted path, whichever drafter proposed that.
        self.num_lookahead_slots = max(self.size + 1, *(drafter.num_lookahead_slots for drafter in drafters))
        self.taps = [tap for drafter in drafters for tap in drafter.taps]
        self.needs_tokens = any(drafter.needs_tokens for drafter in drafters)
        self.supports_overlap = all(drafter.supports_overlap for drafter in drafters)
        self.can_replay = all(drafter.can_replay for drafter in drafters)
        self.max_request_draft_tokens = max(drafter.max_request_draft_tokens for drafter in drafters)

    def size_for(self, batch_size: int) -> int:
        return max(drafter.size_for(batch_size) for drafter in self.drafters)

    def prepare(self, target: Target, max_batch_size: int) -> None:
        for drafter in self.drafters:
            drafter.prepare(target, max_batch_size)
        self.kv_shapes = [shape for drafter in self.drafters for shape in drafter.kv_shapes]

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        remaining_stores = iter(stores)
        for drafter in self.drafters:
            drafter.attach(list(islice(remaining_stores, len(drafter.kv_shapes))), target_store)

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        parts = [drafter.prepare_inputs(batch, stager) for drafter in self.drafters]
        return Staged(parts, graph_key=tuple(part.graph_key for part in parts))

    def capturable(self, requests: Sequence[Request]) -> bool:
        return all(drafter.capturable(requests) for drafter in self.drafters)

    def propose(self, batch: Batch) -> Tree:
        trees = [
            drafter.propose(replace(batch, draft_inputs=inputs)).without_broken_scores()
            for drafter, inputs in zip(self.drafters, batch.draft_inputs.value, strict=True)
        ]
        return reduce(Tree.merge, trees).best(self.size)

    def on_target_logits(self, batch: Batch, tree: Tree, logits: Tensor) -> None:
        for drafter in self.drafters:
            drafter.on_target_logits(batch, tree, logits)

    def release(self, request: Request) -> None:
        for drafter in self.drafters:
            drafter.release(request)

    def extend(self, batch: Batch, committed: Committed) -> None:
        for drafter in self.drafters:
            drafter.extend(batch, committed)
