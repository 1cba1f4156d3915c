"""One text in a cache of its own, for the checks that need the target's logits and no engine."""

from collections.abc import Sequence

from torch import Tensor

from decode.batch import Batch
from decode.cache import PagedCache
from decode.params import SamplingParams
from decode.request import Request
from decode.target import Target
from decode.transfer import to_device
from decode.tree import Tree

PAGE_SIZE = 16


class Solo:
    def __init__(self, target: Target, tokens: Sequence[int], encoded: int, room: int = 0) -> None:
        """Reads `tokens`, the first `encoded` of them with the encoder. `room` is for the nodes of a tree."""
        self.target, entries = target, len(tokens) + room
        pages = -(-entries // PAGE_SIZE)
        cache = PagedCache([(target.kv_shape, target.kv_devices)], pages, PAGE_SIZE, target.dtype)
        request = Request(tokens, SamplingParams(), target.source.tokenizer, set(), entries)
        request.pages, request.encoded = cache.pool.take(pages), encoded
        self.store, self.batch = cache.stores[0], Batch.of([request], cache, entries, target.device)
        if encoded:
            target.encode(self.batch, self.store)
            self.batch.context += encoded
        text = to_device([tokens[encoded:]], target.device)
        features = target.score(self.batch, text, self.batch.causal_layout(text.shape[1]), self.store)
        self.batch.context += text.shape[1]
        self.last_state = features[target.num_layers][0, -1]

    def score(self, tree: Tree) -> Tensor:
        """The logits [1, N, V] on a tree whose root follows the text."""
        layout = self.batch.layout(tree.depths, tree.ancestors)
        features = self.target.score(self.batch, tree.tokens, layout, self.store)
        return self.target.logits(features[self.target.num_layers])
