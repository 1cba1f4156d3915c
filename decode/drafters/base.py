"""What the engine asks of a drafter."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from decode.batch import Batch
from decode.cache import KVStore
from decode.target import Target
from decode.tree import Tree
from heads.base import Features, KVShape


@dataclass
class Committed:
    """The tokens that just joined each context, from position `batch.context` on: a prompt's, or a path's."""

    features: Features  # each [B, T, D]
    next_tokens: Tensor  # [B, T]: the token after each
    lengths: Tensor  # [B]: how many of the T are real


class Drafter:
    """As it stands it drafts nothing, which is plain decoding."""

    size = 1  # the most nodes in its trees, the root included
    scratch = 1  # the most cache entries after a context that a step writes, the target's included
    taps: Sequence[int] = ()  # the features that it wants to observe
    kv_shapes: Sequence[KVShape] = ()  # the stores that it wants in the cache

    def prepare(self, target: Target, max_batch_size: int) -> None:
        """Puts weights and tables on the device. The cache is then sized to what is left."""

    def attach(self, stores: Sequence[KVStore]) -> None:
        """Takes one store for each of `kv_shapes`."""

    def stage(self, batch: Batch) -> None:
        """Does the host's share of a draft before the step, inside which nothing may wait for the host."""

    def propose(self, batch: Batch) -> Tree:
        return Tree.root(batch.roots)

    def observe(self, batch: Batch, committed: Committed) -> None:
        """Sees every token once, in order, with the target's true features."""
