"""Implements speculative sampling (rejection sampling), for chains and trees."""

from dataclasses import dataclass

import torch
from torch import Tensor

from decode.batch import VerifyBatch
from decode.core.tree import Tree
from decode.sampling.logits_processors import ScoredNodes
from decode.verify.base import Verifier, VerifyOutput
from decode.verify.paths import follow_to
from spec_kernels import gumbel_argmax, gumbel_noise

# Drafters sample with the request's own seed. The verifier XORs it with this, so that its draws are independent.
VERIFIER_SEED_MASK = 0x5851F42D4C957F2D


@dataclass
class RejectionSampling(Verifier):
    """Accepts a draft token x with probability min(1, p(x) / q(x)), where p is the target and q is the drafter.

    After a rejection it goes on with the residual distribution, which is max(p - q, 0), normalised.
    The text has the target's distribution, but one seed gives another sample with another draft.
    A draft that was not sampled, or whose q is unknown, counts as certain: q(x) = 1.
    """

    depends_on_draft = True
    needs_draft_probs = True

    def accept(self, batch: VerifyBatch, nodes: ScoredNodes, logits: Tensor) -> VerifyOutput:
        sampler = batch.sampler
        if sampler.greedy:
            return super().accept(batch, nodes, logits)
        tree = nodes.tree
        positions = nodes.positions
        logits = nodes.packing.unpack(logits)
        seeds = sampler.seeds ^ VERIFIER_SEED_MASK
        step = positions[:, 0]  # The position after the root identifies the step.
        # Ids past the vocabulary keep these draws independent of the bonus token's noise.
        noise = gumbel_noise(seeds, step, logits.shape[2] + torch.arange(tree.size, device=logits.device))
        # For Gumbel noise g, 1 - exp(-exp(-g)) is uniform on (0, 1).
        exponentials = (-noise).exp()
        uniforms = -(-exponentials).expm1()
        last, residual = descend(tree, sampler.probs(sampler.filter(logits)), uniforms)
        bonus = gumbel_argmax(residual.log(), torch.ones_like(sampler.temperatures), seeds, step)
        return follow_to(batch, tree, last, bonus[:, None])


def descend(tree: Tree, target_probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the last accepted node [B, 1], and the residual distribution [B, V] after its rejected children.

    Parents precede children, so one sweep over the nodes meets the children of each accepted node in their order.
    """
    valid = tree.valid
    token_ids = torch.arange(target_probs.shape[2], device=target_probs.device)
    draft_probs = target_probs.new_zeros(()).expand_as(target_probs) if tree.draft_probs is None else tree.draft_probs
    last = torch.zeros_like(tree.tokens[:, :1])
    residual = target_probs[:, 0]
    undrawn = draft_probs[:, 0]  # Siblings are drawn without replacement, so rejected ones are removed from this.
    for node in range(1, tree.size):
        token = tree.tokens[:, node, None]
        is_token = token_ids == token
        node_probs = torch.where(undrawn.gather(1, token) > 0, _normalized(undrawn), is_token)
        tried = valid[:, node, None] & (tree.parents[:, node, None] == last)
        passed = tried & (uniforms[:, node, None] * node_probs.gather(1, token) < residual.gather(1, token))

        excess = (residual - node_probs).clamp_(min=0)
        # Only rounding can reject a token and leave no excess. The residual then stays as it is.
        residual = torch.where(tried & excess.any(dim=1, keepdim=True), _normalized(excess), residual)
        residual = torch.where(passed, target_probs[:, node], residual)
        undrawn = torch.where(passed, draft_probs[:, node], undrawn.masked_fill(tried & is_token, 0))
        last = last.masked_fill(passed, node)
    return last, residual


def _normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(dim=1, keepdim=True)
