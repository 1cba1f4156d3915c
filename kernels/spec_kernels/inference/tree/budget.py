"""Shares a budget of draft nodes out over a batch of trees, the likeliest nodes first."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.dispatch import has_kernel
from spec_kernels.inference.tree.tree_ops import PADDING, Nodes


@has_kernel
def share_budget(
    cum_logprobs: Tensor,  # [B, N] float32
    log_calibrations: Tensor,  # [B] float32: added to each request's logprobs
    costs: Tensor | None,  # [max_nodes + 1] float32: what keeping n nodes costs, in accepted tokens
    max_nodes: int,  # of the whole batch, without the roots
) -> tuple[Tensor, Tensor, Tensor]:
    """Keeps the n likeliest nodes that gain most over their cost, or without costs as many as it may. It returns:

    - counts [B]: the nodes that each request keeps, the root included and padding left out;
    - predicted [B]: the sum of its kept draft tokens' probabilities, before calibration;
    - ranks [B, N]: for its k-th likeliest node, the least budget that keeps it, in nodes per request.
    """
    drafts = cum_logprobs.sort(dim=1, descending=True).values[:, 1:]
    scores, order = (drafts + log_calibrations[:, None]).flatten().sort(descending=True, stable=True)
    places = order.argsort().view_as(drafts)
    num_nodes: Tensor | int = max_nodes
    if costs is not None:
        gains = F.pad(scores[:max_nodes].clamp(max=0).exp().cumsum(0), (1, 0))
        num_nodes = (gains - costs[: len(gains)]).argmax()
    is_kept = (places < num_nodes) & (drafts > PADDING)
    return 1 + is_kept.sum(dim=1), (drafts.exp() * is_kept).sum(dim=1), F.pad(1 + places // len(drafts), (1, 0))


@has_kernel
def likeliest_first(
    tokens: Tensor, parents: Tensor, depths: Tensor, cum_logprobs: Tensor, counts: Tensor, size: int
) -> Nodes:
    """Returns each tree's `size` likeliest nodes in that order. Those after its first `counts` [B] become padding.

    No child is likelier than its parent, and ties keep their order, so parents still precede their children.
    """
    cum_logprobs, order = cum_logprobs.sort(dim=1, descending=True, stable=True)
    kept = order[:, :size]
    new_parents = order.argsort(dim=1).gather(1, parents.gather(1, kept))
    is_kept = torch.arange(size, device=counts.device) < counts[:, None]
    new_logprobs = torch.where(is_kept, cum_logprobs[:, :size], PADDING)
    return tokens.gather(1, kept), new_parents, depths.gather(1, kept), new_logprobs
