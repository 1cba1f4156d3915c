"""Defines `Drafter`, the hooks through which the engine gets drafts, and `DecodingConfig`, which builds one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import SkipValidation
from torch import Tensor

from decode.batch import Batch, DraftBatch
from decode.core.packing import Packing
from decode.core.request import Request
from decode.core.tree import MAX_NODES, Tree
from decode.kv_cache.cache import KVStore
from decode.kv_cache.layout import KVLayer
from decode.model.target import Target
from decode.sampling.logits_processors import ScoredNodes
from decode.verify.base import Verifier
from heads.spec import HiddenStates, KVShape, TargetSpec
from spec_common.errors import require, require_positive
from spec_common.typed_config import config
from spec_kernels import AttentionMetadata


@dataclass
class Committed:
    """Holds the tokens that were just added to each context, from position `batch.context_lens` on.

    For each request they are a chunk of its prompt, or the accepted path of its tree.
    """

    packing: Packing
    hidden_states: HiddenStates  # [T, D] for each tap
    next_tokens: Tensor  # [T]: the token that follows each of them


@dataclass(frozen=True)
class DraftRequests:
    """Holds what `Drafter.prepare_inputs` knows of the next step."""

    requests: Sequence[Request]
    batch_size: int  # Rows of padding follow the requests up to this. In the warm-up, there are only those.
    draft_size: int  # the most nodes of each tree that can be verified, the root included
    needs_draft_probs: bool = False  # whether the verifier can use `Tree.draft_probs`
    for_graph: bool = False  # If true, the inputs' shapes must depend only on the two sizes above.


class Drafter:
    """Proposes a tree of draft tokens for each request. This base class drafts nothing, which is plain decoding.

    Every hook has a default, so override only those that you need. If your drafts are computed in Python from the
    requests' tokens, subclass `HostDrafter` instead. The engine calls the hooks in this order, all from one thread:

        at start-up:           prepare, then attach
        in a step:             prepare_inputs, propose, (the target's pass), on_target_logits, (the verifier), extend
        when a request ends:   release

    A step that only prefills, or in which speculation is paused, calls none of `prepare_inputs`, `propose` and
    `on_target_logits`. It may also postpone `extend` until speculation resumes.

    `propose`, `on_target_logits` and `extend` run inside the step. To keep a GPU busy they should only launch device
    work, and read no tensor on the host. Host work belongs in `prepare_inputs`.

    With a lossless verifier a wrong draft costs only time, and never changes the output.
    """

    label = "custom"  # names its accepted tokens in the server's metrics

    # Set these in `__init__`, because the engine reads them before it calls `prepare`.
    size = 1  # the max number of nodes in a tree, the root included
    num_lookahead_slots = 1  # the max number of KV cache slots after a context that a step writes, the target's too
    taps: Sequence[int] = ()  # the target layers whose input hidden states `extend` needs
    needs_tokens = False  # whether drafting reads `request.tokens`, so that it must wait for the previous step
    supports_overlap = True  # whether a step may be launched before the host has read the previous step's results
    can_replay = True  # whether it does without the target's logits and KV cache, which a replay does not have
    runs_target = False  # whether it runs the target's layers itself, which tensor parallelism does not support
    max_request_draft_tokens = 0  # the max length of `SamplingParams.draft_tokens` that a request may bring

    # These may be set as late as `prepare`.
    # Whether a CUDA graph may replay `propose`. A replay runs none of its Python, so it may then read only the batch
    # and tensors of the drafter's own that are changed in place.
    capturable = False
    kv_shapes: Sequence[KVShape | Sequence[KVLayer]] = ()  # of the drafter's own stores in the paged KV cache
    # [rows, len(parts), 2, size]: the tokens and the parents of the tree that each part last proposed for each row
    proposals: Tensor | None = None

    @property
    def parts(self) -> Sequence["Drafter"]:
        """Returns the drafters whose trees this one merges, or else itself alone."""
        return [self]

    def size_for(self, batch_size: int) -> int:
        """Returns the max number of nodes in a tree at this batch size, which must not exceed `size`."""
        return self.size

    def prepare(self, target: Target, max_batch_size: int) -> None:
        """Puts weights and tables on the device. The KV cache is sized afterwards, from the memory that is left.

        A table that is indexed by `batch.rows` needs `max_batch_size` rows, which includes one for padding.
        """

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        """Receives one KV store for each of `kv_shapes`, and the target's store.

        A second call replaces the stores of the first. The drafter may write to the target's store
        only in the `num_lookahead_slots` after each context.
        """

    def encode(self, prompt: Tensor, metadata: AttentionMetadata) -> None:
        """Receives the tokens [T] that an encoder reads, before their request's first step."""

    def prepare_inputs(self, step: DraftRequests) -> Any:
        """Does the host's part of drafting. It returns plain data, which `propose` finds in `batch.draft_inputs`.

        It runs before every step that drafts, even one that a graph replays, and may change any state. The engine
        moves the tensors in its result to the device.
        """
        return None

    def propose(self, batch: DraftBatch) -> Tree:
        """Returns a tree of at most `size` nodes for each row, whose root is `batch.last_token_ids`.

        A node must come after its parent, and its `cum_logprobs` must not exceed its parent's. The engine verifies at
        most the `batch.draft_size` nodes with the highest values, so they should estimate the logprob of acceptance.
        """
        return Tree.root(batch.last_token_ids)

    def on_target_logits(self, batch: Batch, nodes: ScoredNodes, logits: Tensor) -> None:
        """Receives the target's logits [R, V] for the token after each verified node, rejected nodes included.

        The trees may differ from the proposed ones, by merging and pruning, and the batch also has the requests that
        are being prefilled. The verifier runs next and may overwrite `logits`: do not change them, and copy what you
        keep.
        """

    def extend(self, batch: Batch, committed: Committed) -> None:
        """Receives the hidden states of newly committed tokens, to update the drafter's KV cache or other state.

        Only a drafter with `taps` or `kv_shapes` is called. It gets all that its pages lack before it next proposes.
        Tokens found in the prefix cache are skipped, but the last token of a prompt never is. After a preemption the
        request starts again, possibly in another row.
        """

    def release(self, request: Request) -> None:
        """Frees what was kept for a request that has finished, failed or been cancelled.

        It may be called for a request that no other hook has seen. It is not called for a preemption.
        """


@config(kw_only=True)
class DecodingConfig(ABC):
    """Holds a drafter's settings. It is checked and built before the target's weights load, so errors come early.

    A field marked `SkipValidation` is stored as given: any truthy value works as a flag, and any path-like as a path.
    """

    max_concurrency: SkipValidation[int | None] = None  # Speculation is paused for larger batches.
    # This maps a batch size to the max number of draft tokens for batches up to that size.
    draft_len_schedule: SkipValidation[dict[int, int] | None] = None

    def __post_init__(self) -> None:
        # These checks are here, and not in the annotations, so that they also hold in a plain dataclass subclass.
        require_positive(self, "max_concurrency")
        require(
            all(size > 0 and tokens >= 0 for size, tokens in (self.draft_len_schedule or {}).items()),
            f"draft_len_schedule is {self.draft_len_schedule}. Map batch sizes from 1 to draft lengths from 0.",
        )

    @abstractmethod
    def build(self, target: TargetSpec) -> Drafter:
        """Returns a new drafter, or raises `InputError` if the settings do not fit the target."""

    def verifier(self) -> Verifier | None:
        """Returns the verifier that the settings ask for, or None for the default one."""
        return None

    def draft_limit(self, batch_size: int) -> int:
        """Returns the max number of draft tokens that the settings allow at this batch size."""
        if self.max_concurrency and batch_size > self.max_concurrency:
            return 0
        if not self.draft_len_schedule:
            return MAX_NODES
        for max_batch_size in sorted(self.draft_len_schedule):
            if batch_size <= max_batch_size:
                return self.draft_len_schedule[max_batch_size]
        return 0


@config(kw_only=True)
class ModelDecodingConfig(DecodingConfig):
    """Holds the settings of a drafter that has weights of its own."""

    speculative_model: SkipValidation[str | Path | None] = None  # a folder or a Hub name
    speculative_model_dir: SkipValidation[str | Path | None] = None  # the old name of speculative_model

    def __post_init__(self) -> None:
        super().__post_init__()
        self.speculative_model = self.speculative_model or self.speculative_model_dir
        require(
            self.speculative_model_dir in (None, self.speculative_model),
            "speculative_model_dir is the old name of speculative_model, and they differ. Set only one of them.",
        )

    @property
    def model_name(self) -> str:
        require(self.speculative_model, f"{type(self).__name__} needs speculative_model. Name a folder or a Hub model.")
        return str(self.speculative_model)
