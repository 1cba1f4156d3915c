"""Runs one text in a KV cache of its own, for the checks that need the target's logits but no engine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.staging import to_device
from decode.core.tree import Tree
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.recurrent_store import RecurrentStore
from decode.model.target import Target
from spec_kernels import AttentionMetadata, pack_paths
from spec_kernels.inference.recurrent.metadata import AcceptedPaths

PAGE_SIZE = 16


class SingleSequenceRunner:
    def __init__(
        self,
        target: Target,
        prompt: Sequence[int],
        reply: Sequence[int] = (),
        room: int = 0,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        """Prefills a prompt and the start of its reply. `room` is the number of entries that may be added later."""
        self.target = target
        tokens = [*prompt, *target.prompt_suffix, *reply]
        entries = len(tokens) + room
        pages = -(-entries // PAGE_SIZE)
        cache = PagedCache([target.kv_layers], pages, PAGE_SIZE, cache_dtype or target.dtype)
        self.store = cache.stores[0]
        if target.recurrent.layout:
            self.store.recurrent = RecurrentStore(target.recurrent.layout, num_slots=1)
        encoder_len = target.encoder_len(prompt)
        token_ids = to_device(tokens, target.device)
        zero = token_ids.new_zeros(1)
        page_table = to_device([cache.pool.take(pages)], target.device)
        self.batch = Batch(zero, zero + encoder_len, page_table, PAGE_SIZE, zero.clone(), token_ids[-1:])
        if encoder_len:
            target.encode(token_ids[:encoder_len], self.batch.causal_metadata(encoder_len), self.store)
            self.batch.context_lens += encoder_len
        self.last_state = self.extend(token_ids[None, encoder_len:])[0, -1]

    def extend(self, tokens: Tensor) -> Tensor:
        """Appends tokens [1, T] to the text, and returns their final hidden states."""
        metadata = self.batch.causal_metadata(tokens.shape[1])
        final_states = self._run(tokens, metadata)
        self._append(torch.arange(tokens.shape[1], device=tokens.device))
        return final_states

    def score(self, tree: Tree) -> Tensor:
        """Returns the logits [1, N, V] of a tree whose root follows the text."""
        metadata = self.batch.metadata(tree.depths, tree.ancestors)
        return self.target.logits(self._run(tree.tokens, metadata))

    def commit(self, path: Sequence[int]) -> None:
        """Appends a path of the tree that was scored last, from its root, by moving its keys and values into place."""
        paths = to_device([list(path)], self.target.device)
        lengths = to_device([len(path)], self.target.device)
        self.store.move(self.batch.page_table, self.batch.context_lens, *pack_paths(paths, lengths))
        self._append(paths[0])

    def _run(self, tokens: Tensor, metadata: AttentionMetadata) -> Tensor:
        if self.store.recurrent:
            self.store.recurrent.reserve(tokens.shape[1])
        return self.target.score(self.batch, tokens, metadata, self.store)[self.target.num_layers]

    def _append(self, rows: Tensor) -> None:
        """Adds these rows of the latest pass to the context."""
        batch = self.batch
        if self.store.recurrent:
            starts = rows.new_tensor([0, len(rows)])
            self.store.recurrent.commit(AcceptedPaths.in_place(rows, starts, batch.rows, batch.context_lens, len(rows)))
        batch.context_lens += len(rows)
