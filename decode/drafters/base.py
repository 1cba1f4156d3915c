"""What the engine asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import Staged, Stager
from decode.core.tree import MAX_NODES, Tree
from decode.kv_cache.cache import KVStore
from decode.model.target import Target
from decode.verify.base import Verifier
from heads.spec import HiddenStates, KVShape, TargetSpec
from spec_common.errors import require, require_positive


@dataclass
class Committed:
    """The tokens that just joined each context, from position `batch.context_lens` on: a prompt's, or a path's."""

    hidden_states: HiddenStates  # each [B, T, D]
    next_tokens: Tensor  # [B, T]: the token after each
    lengths: Tensor  # [B]: how many of the T are real


class Drafter:
    """This base class drafts nothing, which is plain decoding."""

    size = 1  # the most nodes in its trees, the root included
    num_lookahead_slots = 1  # the most cache entries after a context that a step writes, the target's included
    taps: Sequence[int] = ()  # the features that it wants to observe
    kv_shapes: Sequence[KVShape] = ()  # the stores that it wants in the cache, known once it is prepared
    needs_tokens = False  # whether it reads the requests' tokens, so that a step must wait for the last one
    supports_overlap = True  # whether a step may be launched before the host has read the last one's results
    max_request_draft_tokens = 0  # the longest `draft_tokens` that it takes from a request

    def size_for(self, batch_size: int) -> int:
        return self.size

    def prepare(self, target: Target, max_batch_size: int) -> None:
        """Puts weights and tables on the device. The cache is then sized to what is left."""

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        """Takes one store for each of `kv_shapes`. In the target's, it may write after each context."""

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        """Does the host's share of a draft before the step. `propose` finds the result in `batch.draft_inputs`."""
        return Staged()

    def capturable(self, requests: Sequence[Request]) -> bool:
        """Tells whether a CUDA graph may replay `propose`, `on_target_logits` and `extend`, without their Python.

        They may then read the batch's tensors, those that `prepare_inputs` sent with `batch.num_pad_rows` extra rows,
        and the drafter's own, which they change only in place.
        """
        return False

    def propose(self, batch: Batch) -> Tree:
        """Only the `batch.draft_size` likeliest nodes are verified. At 1, neither this nor `stage` is called."""
        return Tree.root(batch.last_token_ids)

    def on_target_logits(self, batch: Batch, tree: Tree, logits: Tensor) -> None:
        """Sees the tree that was verified, after merging and pruning, and the target's logits [B, N, V] on it."""

    def extend(self, batch: Batch, committed: Committed) -> None:
        """With `taps` or `kv_shapes`, it sees each token that its pages lack, in order, before it next proposes.

        A shared prefix is skipped, but never the last token. After a pre-emption it starts over, on another row.
        """

    def release(self, request: Request) -> None:
        """The request has ended."""


@dataclass(kw_only=True)
class DecodingConfig(ABC):
    """How users name a drafter. It is built, and refused, before the target's weights load."""

    max_concurrency: int | None = None  # no drafts for larger batches
    draft_len_schedule: dict[int, int] | None = None  # the most draft tokens for batches up to each size

    def __post_init__(self) -> None:
        require_positive(self, "max_concurrency")
        require(
            all(size > 0 and tokens >= 0 for size, tokens in (self.draft_len_schedule or {}).items()),
            f"draft_len_schedule is {self.draft_len_schedule}. Map batch sizes from 1 to draft lengths from 0.",
        )

    @abstractmethod
    def build(self, target: TargetSpec) -> Drafter: ...

    def verifier(self) -> Verifier | None:
        """The acceptance rule that its fields ask for."""
        return None

    def draft_limit(self, batch_size: int) -> int:
        if batch_size > (self.max_concurrency or batch_size):
            return 0
        schedule = self.draft_len_schedule or {batch_size: MAX_NODES}
        return next((schedule[size] for size in sorted(schedule) if batch_size <= size), 0)


@dataclass(kw_only=True)
class ModelDecodingConfig(DecodingConfig):
    """For a drafter that has weights of its own."""

    speculative_model: str | Path | None = None  # a folder or a Hub name
    speculative_model_dir: str | Path | None = None  # its old name

    def __post_init__(self) -> None:
        super().__post_init__()
        self.speculative_model = self.speculative_model or self.speculative_model_dir
        require(
            self.speculative_model_dir in (None, self.speculative_model),
            "speculative_model_dir is the old name of speculative_model, and they differ. Drop it.",
        )

    @property
    def model_name(self) -> str:
        require(self.speculative_model, f"{type(self).__name__} needs speculative_model. Name a folder or a Hub model.")
        return str(self.speculative_model)
