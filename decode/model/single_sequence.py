"""One text in a cache of its own, for the checks that need the target's logits and no engine."""

from collections.abc import Sequence

from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.staging import to_device
from decode.core.tree import Tree
from decode.kv_cache.cache import PagedCache
from decode.model.target import Target
from spec_kernels import pack_paths

PAGE_SIZE = 16


class SingleSequenceRunner:
    def __init__(self, target: Target, tokens: Sequence[int], encoder_len: int, room: int = 0) -> None:
        """Reads `tokens`, the first `encoder_len` of them with the encoder. `room` is for the nodes of a tree."""
        self.target, entries = target, len(tokens) + room
        pages = -(-entries // PAGE_SIZE)
        cache = PagedCache([(target.kv_shape, target.kv_devices)], pages, PAGE_SIZE, target.dtype)
        request = Request(tokens, SamplingParams(), target.source.tokenizer, set(), entries)
        request.pages, request.encoder_len = cache.pool.take(pages), encoder_len
        self.store, self.batch = cache.stores[0], Batch.of([request], cache, entries, target.device)
        if encoder_len:
            target.encode(self.batch, self.store)
            self.batch.context_lens += encoder_len
        self.last_state = self.extend(to_device([tokens[encoder_len:]], target.device))[0, -1]

    def extend(self, tokens: Tensor) -> Tensor:
        """Appends tokens [1, T] to the text, and returns their final states."""
        hidden_states = self.target.score(self.batch, tokens, self.batch.causal_metadata(tokens.shape[1]), self.store)
        self.batch.context_lens += tokens.shape[1]
        return hidden_states[self.target.num_layers]

    def commit(self, path: Sequence[int]) -> None:
        """Appends a path of the tree that was scored last, from its root, by moving its keys and values into place."""
        paths = to_device([list(path)], self.target.device)
        lengths = to_device([len(path)], self.target.device)
        self.store.move(self.batch.page_table, self.batch.context_lens, *pack_paths(paths, lengths))
        self.batch.context_lens += len(path)

    def score(self, tree: Tree) -> Tensor:
        """The logits [1, N, V] on a tree whose root follows the text."""
        metadata = self.batch.metadata(tree.depths, tree.ancestors)
        hidden_states = self.target.score(self.batch, tree.tokens, metadata, self.store)
        return self.target.logits(hidden_states[self.target.num_layers])
