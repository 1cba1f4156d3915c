"""Rules tokens out by top-k, top-p and min-p. Together they come to one floor for each row: the lowest logit kept."""

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel

# The reference implementation sorts this many logits in one call. A whole batch of trees would take gigabytes.
SORTED_AT_ONCE = 2**23


@has_kernel
def filter_logits(
    logits: Tensor,  # [R, V]; -inf rules a token out
    temperatures: Tensor,  # [R] float32; a row at 0 is greedy, and is left as it is
    top_k: Tensor,  # [R] int64, at least 1; V or more keeps every token
    top_p: Tensor,  # [R] float32, above 0; 1 keeps every token
    min_p: Tensor,  # [R] float32; 0 keeps every token
) -> Tensor:
    """Sets the logits that top-k, then top-p, then min-p rule out to -inf, in place, and returns `logits`.

    A token that ties with a kept one is kept. A row that holds NaN or +inf is left as it is.
    """
    chunk_size = max(1, SORTED_AT_ONCE // logits.shape[1])
    splits = [tensor.split(chunk_size) for tensor in (logits, temperatures, top_k, top_p, min_p)]
    for rows, *filters in zip(*splits, strict=True):
        floors = _floors(rows, *[tensor[:, None] for tensor in filters])
        rows.masked_fill_(rows < floors, -torch.inf)
    return logits


def _floors(logits: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Returns each row's floor, as [R, 1]. The other arguments have that shape too."""
    ranked = logits.to(torch.promote_types(logits.dtype, torch.float32)).sort(dim=1, descending=True).values
    best = ranked[:, :1]
    kept = torch.arange(ranked.shape[1], device=ranked.device) < top_k
    probs = ((ranked - best) / temperatures).masked_fill(~kept, -torch.inf).softmax(dim=1)
    kept = kept & ((probs.cumsum(dim=1) - probs < top_p) | (top_p == 1))
    floors = torch.where(kept, ranked, best).amin(dim=1, keepdim=True)
    # p >= min_p * max(p) is the same as logit >= max(logit) + temperature * log(min_p).
    floors = torch.maximum(floors, best + temperatures * min_p.log())
    return torch.where((temperatures > 0) & best.isfinite(), floors, -torch.inf)
