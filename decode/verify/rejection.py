"""Speculative sampling, for chains and trees."""

from dataclasses import dataclass

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.tree import Tree
from decode.verify.base import Verifier, VerifyOutput
from decode.verify.paths import follow_to
from spec_kernels import gumbel_argmax, gumbel_noise

# Drafters sample with the request's own seed. The rule's draws must be independent of theirs.
OTHER_SEED = 0x5851F42D4C957F2D


@dataclass
class RejectionSampling(Verifier):
    """Accepts a draft x with probability min(1, p(x) / q(x)), and else goes on with what q leaves of p.

    The text has the target's distribution, but one seed gives another sample with another draft.
    A draft that was not sampled, or whose q is unknown, counts as certain: q(x) = 1.
    """

    depends_on_draft = True
    needs_draft_probs = True

    def accept(self, batch: Batch, tree: Tree, logits: Tensor, positions: Tensor) -> VerifyOutput:
        sampler = batch.sampler
        if sampler.greedy:
            return super().accept(batch, tree, logits, positions)
        # The root's position names the step. Ids past the vocabulary keep the uniforms apart from the bonus's noise.
        seeds, step = sampler.seeds ^ OTHER_SEED, positions[:, 0]
        noise = gumbel_noise(seeds, step, logits.shape[2] + torch.arange(tree.size, device=logits.device))
        uniforms = -(-(-noise).exp()).expm1()
        last, residual = descend(tree, sampler.probs(sampler.filter(logits)), uniforms)
        bonus = gumbel_argmax(residual.log(), torch.ones_like(sampler.temperatures), seeds, step)
        return follow_to(batch, tree, last, bonus[:, None])


def descend(tree: Tree, target_probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The last accepted node [B, 1], and what its rejected children left [B, V] of the target's distribution.

    Parents precede children, so one sweep over the nodes meets the children of each accepted node in their order.
    """
    valid, token_ids = tree.valid, torch.arange(target_probs.shape[2], device=target_probs.device)
    draft_probs = target_probs.new_zeros(()).expand_as(target_probs) if tree.draft_probs is None else tree.draft_probs
    last, residual, undrawn = torch.zeros_like(tree.tokens[:, :1]), target_probs[:, 0], draft_probs[:, 0]
    for node in range(1, tree.size):
        token, parent, real, uniform = (x[:, node, None] for x in (tree.tokens, tree.parents, valid, uniforms))
        itself = token_ids == token
        node_probs = torch.where(undrawn.gather(1, token) > 0, _normalized(undrawn), itself)
        tried = real & (parent == last)
        passed = tried & (uniform * node_probs.gather(1, token) < residual.gather(1, token))

        excess = (residual - node_probs).clamp_(min=0)
        # Only rounding rejects a draft and leaves nothing.
        residual = torch.where(tried & excess.any(dim=1, keepdim=True), _normalized(excess), residual)
        residual = torch.where(passed, target_probs[:, node], residual)
        undrawn = torch.where(passed, draft_probs[:, node], undrawn.masked_fill(tried & itself, 0))
        last = last.masked_fill(passed, node)
    return last, residual


def _normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(dim=1, keepdim=True)
