"""Drafts a chain with a language model, a pass for each token, for as long as the model is sure of it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.staging import AsyncCopy, Staged, Stager
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import DecodingConfig, Drafter
from decode.kv_cache.cache import KVStore
from decode.model.target import Target
from spec_common.errors import require, require_positive
from spec_kernels.inference.sampling.gumbel import MIN_LOGPROB
from spec_kernels.inference.tree.tree_ops import PADDING


@dataclass(kw_only=True)
class ChainDecodingConfig(DecodingConfig):
    max_draft_len: int = 5
    confidence_threshold: float = 0.3  # a draft ends with the token at which its chance falls below this

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_draft_len")
        TreeShape(self.max_draft_len, 1, self.max_draft_len)  # refuses one that is too long
        require(
            0 <= self.confidence_threshold <= 1,
            f"confidence_threshold is {self.confidence_threshold}. Use a chance from 0 to 1; 0 always drafts in full.",
        )


class RecentDepth:
    """How deep the last chains were sure enough to go, as far as the host knows without waiting for the device."""

    def __init__(self, most: int) -> None:
        self.mean = float(most)
        self.copies: deque[AsyncCopy] = deque()

    def update(self, wanted: Tensor) -> None:
        """The latest step may still be running, so its count is only sent for. The one before it has landed."""
        self.copies.append(AsyncCopy(wanted.device).end(wanted))
        if len(self.copies) > 1:
            _, (depth,) = self.copies.popleft().wait()
            self.mean += (depth - self.mean) / 4

    @property
    def depth(self) -> int:
        return round(self.mean)


class ChainDrafter(Drafter):
    """A subclass sets `model` and `store`."""

    model: Target
    store: KVStore

    def __init__(self, depth: int, threshold: float) -> None:
        self.size = self.num_lookahead_slots = depth + 1
        self.floor = math.log(threshold) if threshold else -math.inf

    def prepare(self, target: Target, max_batch_size: int) -> None:
        self.token_ids = torch.arange(target.vocab_size, device=target.device)
        # Only a CPU can look at a chain while it grows, at no cost. Elsewhere the depth is chosen beforehand.
        self.stops_early = target.device.type == "cpu" and self.floor > -math.inf
        self.recent = RecentDepth(self.size - 1)
        # The last batch's longest chain; one that ended sure counts as full.
        self.wanted = torch.full((), self.size - 1, device=target.device)

    def prepare_inputs(self, batch: Batch, stager: Stager) -> Staged:
        # Under rejection sampling the depth stays: the last chain was drawn with noise that the next one uses again.
        if not self.stops_early and not batch.needs_draft_probs:
            self.recent.update(self.wanted)
        return Staged(self.recent.depth, graph_key=self.recent.depth)

    def capturable(self, requests: Sequence[Request]) -> bool:
        return not self.stops_early

    def propose(self, batch: Batch) -> Tree:
        root, most = Tree.root(batch.last_token_ids), min(batch.draft_inputs.value, batch.draft_size - 1)
        tokens, scores, draft_probs = [root.tokens], [root.cum_logprobs], []
        sure = torch.ones_like(root.tokens, dtype=torch.bool)
        for depth in range(most):
            logits = self._logits(self.read(batch, tokens[-1], depth) if depth else self.root_states(batch))
            positions = batch.context_lens + depth + 1
            # The target's own way of choosing, which also filters the logits for the lines below.
            tokens.append(batch.sampler.choose(logits, positions[:, None]))
            chance = batch.sampler.draft_logprobs(logits, positions, self.token_ids)[:, 0].gather(1, tokens[-1])
            chance = chance.nan_to_num(nan=MIN_LOGPROB, neginf=PADDING)  # logits near the largest float overflow here
            # A node's own chance never cuts it: to drop a sample for what it is would bias rejection sampling.
            scores.append((scores[-1] + chance).masked_fill(~sure, PADDING))
            sure = scores[-1] >= self.floor
            if batch.needs_draft_probs:
                draft_probs.append(batch.sampler.probs(logits).float())
            if self.stops_early and not sure.any():
                break
        chain = Tree.chain(torch.cat(tokens, dim=1), torch.cat(scores, dim=1))
        self.wanted.copy_(((chain.valid.sum(1) - 1).masked_fill(sure[:, 0], self.size - 1) * batch.is_real_row).max())
        return replace(chain, draft_probs=F.pad(torch.cat(draft_probs, dim=1), (0, 0, 0, 1))) if draft_probs else chain

    def root_states(self, batch: Batch) -> Tensor:
        """The model's final states [B, 1, D] at the roots."""
        return self.read(batch, batch.last_token_ids[:, None], 0)

    def read(self, batch: Batch, tokens: Tensor, offset: int) -> Tensor:
        """Caches `tokens` [B, T], from `offset` after the context on, and gives their final states [B, T, D]."""
        metadata = replace(batch, context_lens=batch.context_lens + offset).causal_metadata(tokens.shape[1])
        # Either model may pad the vocabulary further than the other.
        known = tokens.clamp(max=self.model.vocab_size - 1)
        return self.model.score(batch, known, metadata, self.store)[self.model.num_layers]

    def _logits(self, states: Tensor) -> Tensor:
        """Over the target's vocabulary. A model that overflows must only be slow."""
        logits = self.model.logits(states).nan_to_num_(0.0, 0.0, 0.0)
        return F.pad(logits, (0, len(self.token_ids) - logits.shape[2]), value=-torch.inf)
