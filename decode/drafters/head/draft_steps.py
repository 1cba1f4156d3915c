"""Runs each of the two kinds of head, sequential and parallel, on the nodes that a tree expands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.batch import Batch
from decode.core.tree import at_nodes
from decode.drafters.tree_builder import frontier_ancestors
from decode.kv_cache.cache import CachedAttention, KVStore
from heads import Head, ParallelHead, SequentialHead
from heads.spec import Projection
from spec_kernels import Noise, top_drafts

LOGPROB_OF_NAN = -1e9  # A broken head must only be slow, and NaN would outrank every parent.


class HeadDraftSteps:
    head: Head
    readouts: Tensor  # the vectors that the latest logits were made from

    def top_drafts(self, logits: Tensor, top_k: int, noise: Noise | None) -> tuple[Tensor, Tensor]:
        logprobs, draft_ids = top_drafts(logits, top_k, noise)
        if self.head.confidence is not None:
            # The confidence head gives the first child's probability, and its siblings keep their ratios to it.
            first = F.logsigmoid(self.head.confidence(self.readouts).float()).nan_to_num(nan=LOGPROB_OF_NAN)
            logprobs = logprobs - logprobs[:, :, :1] + first
        return logprobs, draft_ids


class SequentialDraftSteps(HeadDraftSteps):
    """Takes one pass of the head for each depth."""

    head: SequentialHead

    def __init__(
        self, head: SequentialHead, states: Tensor, batch: Batch, store: KVStore, embed: Projection, output: Projection
    ) -> None:
        self.head = head
        self.states = states
        self.batch = batch
        self.store = store
        self.embed = embed
        self.output = output
        self.ancestors = states.new_zeros((len(states), 1, 0), dtype=torch.bool)

    def logits(self, depth: int) -> Tensor:
        self.readouts = self.head.readout(self.states, depth)
        return self.head.logits(self.readouts, depth, self.output)

    def advance(self, parents: Tensor, tokens: Tensor, depth: int) -> None:
        self.ancestors = frontier_ancestors(self.ancestors, parents)
        # A head's cache entry lies one position before the token that it reads.
        metadata = self.batch.metadata(torch.full_like(tokens, depth - 1), self.ancestors)
        attend = CachedAttention(self.store, metadata)
        positions = metadata.positions.view(tokens.shape)
        self.states = self.head.step(at_nodes(self.states, parents), self.embed(tokens), positions, attend)


class BlockAttention(CachedAttention):
    """Lets the slots of a block see each other, apart from in the layers that the head makes causal."""

    def __init__(self, head: ParallelHead, batch: Batch, store: KVStore) -> None:
        device = batch.context_lens.device
        sees_all_slots = torch.ones((len(batch.rows), head.slots, head.slots), dtype=torch.bool, device=device)
        bidirectional = batch.metadata(torch.arange(head.slots, device=device), sees_all_slots)
        super().__init__(store, bidirectional)
        by_layer = [bidirectional] * head.kv_shape.layers
        if head.causal_layers:
            causal = batch.causal_metadata(head.slots)
            for layer in head.causal_layers:
                by_layer[layer] = causal
        self.metadata_by_layer = iter(by_layer)

    def store(self, keys: Tensor, values: Tensor) -> None:
        self.metadata = next(self.metadata_by_layer)
        super().store(keys, values)

    def next_pages(self) -> tuple[Tensor, Tensor]:
        self.metadata = next(self.metadata_by_layer)
        return super().next_pages()


class ParallelDraftSteps(HeadDraftSteps):
    """Takes one pass of the head for all depths, and reads each depth from its block."""

    head: ParallelHead

    def __init__(
        self, head: ParallelHead, states: Tensor, batch: Batch, store: KVStore, embed: Projection, output: Projection
    ) -> None:
        self.head = head
        self.block = head.block(states, batch.context_lens[:, None] - 1, BlockAttention(head, batch, store))
        self.block_logits = head.block_logits(self.block, output)
        self.tokens = batch.last_token_ids[:, None]

    def logits(self, depth: int) -> Tensor:
        vectors = self.block[:, :, depth - 1]
        logits = self.block_logits[depth - 1]
        markov = self.head.markov
        if markov is None:
            self.readouts = vectors
            return logits
        # This target may pad the vocabulary further than the head's own did.
        previous = self.tokens.clamp(max=markov.table.num_embeddings - 1)
        self.readouts = self.head.readout(vectors.expand(*previous.shape, -1), previous)
        return markov.shortlisted(logits) + markov.output(self.readouts[:, :, vectors.shape[2] :])

    def advance(self, parents: Tensor, tokens: Tensor, depth: int) -> None:
        self.tokens = tokens
