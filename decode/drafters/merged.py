"""Combines several drafters into one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.batch import Batch, DraftBatch
from decode.core.request import Request
from decode.core.tree import Tree
from decode.drafters.base import Committed, Drafter, DraftRequests
from decode.kv_cache.cache import KVStore
from decode.model.target import Target
from decode.sampling.logits_processors import ScoredNodes
from spec_kernels import AttentionMetadata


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

    @property
    def parts(self) -> Sequence[Drafter]:
        return self.drafters

    def size_for(self, batch_size: int) -> int:
        return max(drafter.size_for(batch_size) for drafter in self.drafters)

    def prepare(self, target: Target, max_batch_size: int) -> None:
        for drafter in self.drafters:
            drafter.prepare(target, max_batch_size)
        self.kv_shapes = [shape for drafter in self.drafters for shape in drafter.kv_shapes]
        self.capturable = all(drafter.capturable for drafter in self.drafters)
        shape = max_batch_size, len(self.drafters), 2, self.size
        self.proposals = torch.zeros(shape, dtype=torch.int64, device=target.device)

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        remaining_stores = iter(stores)
        for drafter in self.drafters:
            drafter.attach(list(islice(remaining_stores, len(drafter.kv_shapes))), target_store)

    def encode(self, prompt: Tensor, metadata: AttentionMetadata) -> None:
        for drafter in self.drafters:
            drafter.encode(prompt, metadata)

    def prepare_inputs(self, step: DraftRequests) -> list[Any]:
        return [drafter.prepare_inputs(step) for drafter in self.drafters]

    def propose(self, batch: DraftBatch) -> Tree:
        trees = [
            drafter.propose(replace(batch, draft_inputs=inputs)).without_broken_scores()
            for drafter, inputs in zip(self.drafters, batch.draft_inputs, strict=True)
        ]
        self._keep(trees, batch.rows)
        return reduce(Tree.merge, trees).best(self.size)

    def on_target_logits(self, batch: Batch, nodes: ScoredNodes, logits: Tensor) -> None:
        for drafter in self.drafters:
            drafter.on_target_logits(batch, nodes, logits)

    def release(self, request: Request) -> None:
        for drafter in self.drafters:
            drafter.release(request)

    def extend(self, batch: Batch, committed: Committed) -> None:
        for drafter in self.drafters:
            drafter.extend(batch, committed)

    def _keep(self, trees: Sequence[Tree], rows: Tensor) -> None:
        """Notes each drafter's tree, so that it can be credited with what is accepted. Padding has the parent -1."""
        assert self.proposals is not None
        tables = [torch.stack([tree.tokens, tree.parents.where(tree.valid, -1)], dim=1) for tree in trees]
        padded = [F.pad(table, (0, self.size - table.shape[2]), value=-1) for table in tables]
        self.proposals[rows] = torch.stack(padded, dim=1)
