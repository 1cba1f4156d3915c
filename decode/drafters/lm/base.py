"""Drafts a chain with a language model, one pass for each token, for as long as the model is confident of it."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.batch import Batch, DraftBatch
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import DecodingConfig, Drafter
from decode.kv_cache.cache import KVStore
from decode.model.target import Target
from spec_common.typed_config import Positive, Probability, config
from spec_kernels import AttentionMetadata
from spec_kernels.inference.sampling.gumbel import MIN_LOGPROB
from spec_kernels.inference.tree.tree_ops import PADDING


@config(kw_only=True)
class ChainDecodingConfig(DecodingConfig):
    max_draft_len: Positive[int] = 5
    confidence_threshold: Probability = 0.3  # A draft ends with the token at which its probability falls below this.

    def __post_init__(self) -> None:
        super().__post_init__()
        TreeShape(self.max_draft_len, 1, self.max_draft_len)  # This refuses a draft that is too long.


class ChainDrafter(Drafter):
    """A subclass sets `model` and `store`."""

    model: Target
    store: KVStore

    def __init__(self, depth: int, threshold: float) -> None:
        self.depth = depth
        self.size = depth + 1
        self.num_lookahead_slots = depth + 1
        self.threshold = threshold

    def prepare(self, target: Target, max_batch_size: int) -> None:
        self.token_ids = torch.arange(target.vocab_size, device=target.device)
        # Only a CPU can look at a chain while it grows, at no cost. Elsewhere the draft size sets the depth.
        self.stops_early = target.device.type == "cpu" and self.threshold > 0
        self.capturable = not self.stops_early

    def propose(self, batch: DraftBatch) -> Tree:
        min_logprob = math.log(self.threshold) if self.threshold else -math.inf
        root = Tree.root(batch.last_token_ids)
        tokens = [root.tokens]
        cum_logprobs = [root.cum_logprobs]
        draft_probs = []
        is_confident = torch.ones_like(root.tokens, dtype=torch.bool)
        for depth in range(min(self.depth, batch.draft_size - 1)):
            logits = self.logits(self._states_after(batch, tokens) if depth else self.root_states(batch))
            positions = batch.context_lens + depth + 1
            # This is the target's own way of choosing, which also filters the logits for the lines below.
            tokens.append(batch.sampler.choose(logits, positions[:, None]))
            logprob = batch.sampler.draft_logprobs(logits, positions, self.token_ids)[:, 0].gather(1, tokens[-1])
            logprob = logprob.nan_to_num(nan=MIN_LOGPROB, neginf=PADDING)  # Logits near the largest float overflow.
            # A node's own probability never cuts it, since dropping a sample for its value biases rejection sampling.
            cum_logprobs.append((cum_logprobs[-1] + logprob).masked_fill(~is_confident, PADDING))
            is_confident = cum_logprobs[-1] >= min_logprob
            if batch.needs_draft_probs:
                draft_probs.append(batch.sampler.probs(logits).float())
            if self.stops_early and not is_confident.any():
                break

        chain = Tree.chain(torch.cat(tokens, dim=1), torch.cat(cum_logprobs, dim=1))
        if not draft_probs:
            return chain
        return replace(chain, draft_probs=F.pad(torch.cat(draft_probs, dim=1), (0, 0, 0, 1)))

    def root_states(self, batch: Batch) -> Tensor:
        """Returns the model's final hidden states [B, 1, D] at the roots."""
        return self.extend_by(batch, batch.last_token_ids[:, None], 0)

    def extend_by(self, batch: Batch, tokens: Tensor, offset: int) -> Tensor:
        """Runs the model on `tokens` [B, T], which begin `offset` entries after each context."""
        metadata = replace(batch, context_lens=batch.context_lens + offset).causal_metadata(tokens.shape[1])
        return self.forward(batch, tokens, metadata)

    def forward(self, batch: Batch, tokens: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Caches `tokens` [B, T] where the metadata says, and returns their final hidden states [B, T, D]."""
        known_tokens = tokens.clamp(max=self.model.vocab_size - 1)  # Either model may pad the vocabulary further.
        return self.model.score(batch, known_tokens, metadata, self.store)[self.model.num_layers]

    def logits(self, states: Tensor) -> Tensor:
        """Returns logits over the target's vocabulary. A model that overflows must only be slow."""
        logits = self.model.logits(states).nan_to_num_(0.0, 0.0, 0.0)
        return F.pad(logits, (0, len(self.token_ids) - logits.shape[2]), value=-torch.inf)

    def _states_after(self, batch: Batch, chain: list[Tensor]) -> Tensor:
        """Returns the final hidden states [B, 1, D] at the last token of a chain that begins with the root."""
        if self.store.recurrent:  # A draft writes no recurrent state, so each pass starts again from the root.
            return self.extend_by(batch, torch.cat(chain, dim=1), 0)[:, -1:]
        return self.extend_by(batch, chain[-1], len(chain) - 1)
