"""Drafts a chain or a tree with a smaller model that has the target's tokenizer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.batch import Batch, DraftBatch
from decode.core import hardware
from decode.core.hardware import can_round_weights
from decode.core.packing import Packing
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Committed, Drafter, ModelDecodingConfig
from decode.drafters.lm.base import ChainDecodingConfig, ChainDrafter
from decode.drafters.lm.draft_states import DraftStates
from decode.drafters.tree_builder import DynamicTreeBuilder, frontier_ancestors, grow_tree, grow_tree_natively, plan_for
from decode.kv_cache.cache import KVStore
from decode.model.checkpoint import ModelCheckpoint
from decode.model.description import EncoderDecoderSpec
from decode.model.loading.loader import DRAFT_TOLERANCE, load_target
from decode.model.target import Target
from heads import TargetSpec
from heads.weights import dtype_name
from spec_common.errors import require
from spec_common.typed_config import Positive, config
from spec_kernels import AttentionMetadata, Noise, top_drafts
from spec_kernels.inference.layers.draft_network import DraftNetwork, NativeDrafter

DEFAULT_TOP_K = 4
DEFAULT_TREE_TOKENS = 15
DEFAULT_TREE_DEPTH = 8


class DraftModelDrafter(ChainDrafter):
    """A draft of depth K costs K passes, since the pass over the accepted tokens also covers the next root."""

    label = "draft_model"

    def __init__(
        self, name: str | Path, depth: int, threshold: float, top_k: int = 1, tokens: int | None = None
    ) -> None:
        super().__init__(depth, threshold)
        self.name = name
        self.tree_builder = DynamicTreeBuilder(TreeShape(depth, top_k, tokens or depth), width=top_k)
        self.size = 1 + self.tree_builder.shape.tokens
        # The root has an entry too, and so has the token after the longest accepted path.
        self.num_lookahead_slots = 1 + max(self.size, sum(self.tree_builder.widths))

    def prepare(self, target: Target, max_batch_size: int) -> None:
        super().prepare(target, max_batch_size)
        source = ModelCheckpoint(self.name, dtype_name(target.dtype), devices=[target.device])
        if can_round_weights(target.device, target.dtype) and not source.quantization:
            source.weights = "int8"  # A draft cannot change the text, so it takes the fastest weights.
        self.model = load_target(source, DRAFT_TOLERANCE)
        require(
            self.model.dtype == target.dtype,
            f"The draft model {self.name} runs in {self.model.dtype}, and shares a KV cache with a target in "
            f"{target.dtype}. Set dtype to the first, or choose a draft model that is not quantised.",
        )
        self.kv_shapes = [self.model.kv_layers]
        # For each request, this holds the final hidden state at its root.
        width = self.model.lm_head.in_features
        self.states = torch.zeros(max_batch_size, width, dtype=target.dtype, device=target.device)
        self.recurrent = DraftStates(self.model, max_batch_size) if self.model.recurrent.layout else None

    def attach(self, stores: Sequence[KVStore], target_store: KVStore) -> None:
        (self.store,) = stores
        self.store.recurrent = self.recurrent.store.read_only() if self.recurrent else None
        self.native = self._native_drafter()

    def encode(self, prompt: Tensor, metadata: AttentionMetadata) -> None:
        self.model.encode(prompt, metadata, self.store)

    def propose(self, batch: DraftBatch) -> Tree:
        shape = self.tree_builder.shape
        sampler = batch.sampler
        # Rejection sampling needs the probabilities of a sampled chain. A chain also applies top-k and top-p as the
        # target will, which a tree does not.
        is_python_chain = shape.top_k == 1 and not (self.native and sampler.filters is None)
        if is_python_chain or (batch.needs_draft_probs and not sampler.greedy):
            return super().propose(batch)
        plan = plan_for(self.tree_builder, batch, min_total_probability=self.threshold if self.stops_early else 0.0)
        if self.native:
            tree = grow_tree_natively(self.native, plan, batch)
        else:
            steps = _HybridDraftSteps(self, batch) if self.recurrent else _ModelDraftSteps(self, batch)
            tree = grow_tree(steps, self.tree_builder, plan, batch, self.token_ids)
        return tree.best(self.size)

    def extend(self, batch: Batch, committed: Committed) -> None:
        # Every token is computed again: the accepted path may have left the nodes that this model expanded, and after
        # a cached prefix the old root has no entry.
        runs = committed.packing
        longer = Packing(runs.counts + 1, runs.width + 1, runs.num_rows + len(runs.counts), runs.is_dense)
        after_roots = committed.next_tokens[(longer.real_rows - longer.owners - 1).clamp(min=0)]
        tokens = torch.where(longer.offsets == 0, batch.last_token_ids[longer.owners], after_roots)
        if self.native:
            self.native.extend(batch.page_table, batch.context_lens, batch.rows, [], tokens, longer.starts)
            return
        if self.recurrent:
            states = self.recurrent.extend(batch, tokens[None], longer, self.store)
        else:
            states = self.forward(batch, tokens[None], batch.packed_metadata(longer))
        self.states[batch.rows] = states[0, longer.last_rows]

    def root_states(self, batch: Batch) -> Tensor:
        return self.states[batch.rows, None]

    def _native_drafter(self) -> NativeDrafter | None:
        fused = self.model.fused
        if fused is None:
            return None
        vocabulary = torch.arange(self.model.vocab_size, device=self.states.device)
        output = self.model.output_for(vocabulary, packed=True).plain_method
        if output is None:
            return None
        network = DraftNetwork(
            stack=fused.stack_for(self.store),
            embeddings=fused.embed.weight,
            output=output,
            # Either model may pad the vocabulary further than the other.
            token_ids=vocabulary.clamp(max=len(self.token_ids) - 1),
            states=self.states,
            final_norm=fused.final_norm,
            feeds_back_normed=True,
            root_is_cached=True,
        )
        return NativeDrafter.for_network(network)


class _ModelDraftSteps:
    """Runs a draft model on the nodes that a tree expands."""

    def __init__(self, drafter: DraftModelDrafter, batch: Batch) -> None:
        self.drafter = drafter
        self.batch = replace(batch, context_lens=batch.context_lens + 1)  # The root is in the cache already.
        self.states = drafter.root_states(batch)
        self.ancestors = self.states.new_zeros((len(self.states), 1, 0), dtype=torch.bool)

    def logits(self, depth: int) -> Tensor:
        return self.drafter.logits(self.states)

    def top_drafts(self, logits: Tensor, top_k: int, noise: Noise | None) -> tuple[Tensor, Tensor]:
        return top_drafts(logits, top_k, noise)

    def advance(self, parents: Tensor, tokens: Tensor, depth: int) -> None:
        self.ancestors = frontier_ancestors(self.ancestors, parents)
        metadata = self.batch.metadata(torch.full_like(tokens, depth - 1), self.ancestors)
        self.states = self.drafter.forward(self.batch, tokens, metadata)


class _HybridDraftSteps(_ModelDraftSteps):
    """A draft writes no recurrent state, so each pass covers the root and every node that has been expanded."""

    def __init__(self, drafter: DraftModelDrafter, batch: Batch) -> None:
        super().__init__(drafter, batch)
        self.batch = batch
        self.tokens = batch.last_token_ids[:, None]
        self.depths = torch.zeros_like(self.tokens)
        self.ancestors = self.all_ancestors = torch.ones_like(self.tokens, dtype=torch.bool)[:, None]

    def advance(self, parents: Tensor, tokens: Tensor, depth: int) -> None:
        width = tokens.shape[1]
        self.ancestors = frontier_ancestors(self.ancestors, parents)
        self.all_ancestors = torch.cat([F.pad(self.all_ancestors, (0, width)), self.ancestors], dim=1)
        self.tokens = torch.cat([self.tokens, tokens], dim=1)
        self.depths = F.pad(self.depths, (0, width), value=depth)
        metadata = self.batch.metadata(self.depths, self.all_ancestors)
        self.states = self.drafter.forward(self.batch, self.tokens, metadata)[:, -width:]


@config(kw_only=True)
class DraftTargetDecodingConfig(ChainDecodingConfig, ModelDecodingConfig):
    """Drafts a chain of `max_draft_len` tokens, or with either of the last two fields a tree of that depth."""

    dynamic_tree_max_topK: Positive[int] | None = None
    max_total_draft_tokens: Positive[int] | None = None

    def build(self, target: TargetSpec) -> Drafter:
        draft = ModelCheckpoint(self.model_name)
        require(
            draft.has_encoder == isinstance(target, EncoderDecoderSpec),
            f"The draft model {draft.name} {'has an' if draft.has_encoder else 'has no'} encoder, "
            f"unlike {target.name}. Choose a smaller model of the target's family.",
        )
        require(
            draft.spec.tokenizer_hash == target.tokenizer_hash,  # Their sizes may differ by padding.
            f"The draft model {draft.name} has another vocabulary than {target.name}. "
            "Choose a smaller model with the same tokenizer.",
        )
        if self.dynamic_tree_max_topK is None and self.max_total_draft_tokens is None:
            return DraftModelDrafter(self.model_name, self.max_draft_len, self.confidence_threshold)
        top_k = self.dynamic_tree_max_topK or DEFAULT_TOP_K
        tokens = self.max_total_draft_tokens or max(DEFAULT_TREE_TOKENS, self.max_draft_len, top_k)
        top_k = min(top_k, tokens, draft.spec.vocab_size, target.vocab_size)
        depth = min(self.max_draft_len, tokens)
        return DraftModelDrafter(
            self.model_name, depth, self.confidence_threshold, top_k, depth if top_k == 1 else tokens
        )


def default_draft_model_config(name: str) -> DraftTargetDecodingConfig:
    """Returns what `--drafter` means by a draft model: on a CPU a tree, and on a GPU a chain."""
    if hardware.default_device().type != "cpu":
        return DraftTargetDecodingConfig(speculative_model=name)
    return DraftTargetDecodingConfig(
        speculative_model=name, max_draft_len=DEFAULT_TREE_DEPTH, dynamic_tree_max_topK=DEFAULT_TOP_K
    )
