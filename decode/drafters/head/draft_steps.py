"""The nodes that a head is expanding, for each of the two families of heads."""

from typing import Protocol

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.tree import at_nodes
from decode.kv_cache.cache import CachedAttention, KVStore
from heads import ParallelHead, SequentialHead
from heads.spec import Projection


class DraftSteps(Protocol):
    """It begins as the root alone."""

    def score(self, depth: int) -> tuple[Tensor, Tensor]:
        """Readouts and logits for the children of its F nodes, each [B, F, ...], or [B, 1, ...] if all are alike."""

    def advance(self, parents: Tensor, tokens: Tensor, depth: int) -> None:
        """Moves on to the nodes `tokens` [B, F] of that depth, whose `parents` [B, F] are among the last ones."""


class SequentialDraftSteps:
    def __init__(
        self, head: SequentialHead, states: Tensor, batch: Batch, store: KVStore, embed: Projection, output: Projection
    ) -> None:
        self.head, self.states, self.batch = head, states, batch
        self.store, self.embed, self.output = store, embed, output
        # What each node sees of this frontier and the earlier ones.
        self.ancestors = states.new_zeros((len(states), 1, 0), dtype=torch.bool)

    def score(self, depth: int) -> tuple[Tensor, Tensor]:
        readouts = self.head.readout(self.states, depth)
        return readouts, self.head.logits(readouts, depth, self.output)

    def advance(self, parents: Tensor, tokens: Tensor, depth: int) -> None:
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device).expand(len(tokens), -1, -1)
        self.ancestors = torch.cat([at_nodes(self.ancestors, parents), itself], dim=2)
        # A head's row lies one position before the token that it reads.
        metadata = self.batch.metadata(torch.full_like(tokens, depth - 1), self.ancestors)
        states, attend = at_nodes(self.states, parents), CachedAttention(self.store, metadata)
        self.states = self.head.step(states, self.embed(tokens), metadata.positions, attend)


class ParallelDraftSteps:
    def __init__(
        self, head: ParallelHead, states: Tensor, batch: Batch, store: KVStore, embed: Projection, output: Projection
    ) -> None:
        everyone = states.new_ones((len(states), head.slots, head.slots), dtype=torch.bool)
        metadata = batch.metadata(torch.arange(head.slots, device=states.device), everyone)
        self.block = head.block(states, batch.context_lens[:, None] - 1, CachedAttention(store, metadata))
        self.head, self.logits, self.tokens = head, head.block_logits(self.block, output), batch.last_token_ids[:, None]

    def score(self, depth: int) -> tuple[Tensor, Tensor]:
        vectors, logits, markov = self.block[:, :, depth - 1], self.logits[depth - 1], self.head.markov
        if markov is None:
            return vectors, logits
        # This target may pad the vocabulary further than the head's own did.
        previous = self.tokens.clamp(max=markov.table.num_embeddings - 1)
        readouts = self.head.readout(vectors.expand(*previous.shape, -1), previous)
        return readouts, logits + markov.output(readouts[:, :, vectors.shape[2] :])

    def advance(self, parents: Tensor, tokens: Tensor, depth: int) -> None:
        self.tokens = tokens
