"""Sampling as an argmax over noise that depends only on a seed, a position and a token."""

from typing import NamedTuple

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel

# The multipliers of Wellons' lowbias32 hash, and the golden ratio, which spreads consecutive integers.
MIX_A, MIX_B, GOLDEN = 0x7FEB352D, 0x846CA68B, 0x9E3779B9
BELOW_ONE = 1 - 2**-24
# The twin makes some twenty passes over its noise, so it takes as many rows as stay in the CPU's cache.
CHUNK_ELEMENTS = 2**18
MIN_LOGPROB = -1e9  # the lowest log chance of a guess; it is finite, so that such a node is no padding


class Noise(NamedTuple):
    """What the target will add to its logits at the position that a head guesses."""

    temperatures: Tensor  # [B] float32
    seeds: Tensor  # [B] int64
    positions: Tensor  # [B] int64
    token_ids: Tensor  # [Vd] int64: the target's id of each draft token


def _mix(x: Tensor) -> Tensor:
    """A bijection of int32, in place. torch shifts signed integers only, hence the masks."""
    for shift, multiplier in ((16, MIX_A), (15, MIX_B - 2**32)):
        x.bitwise_xor_((x >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(multiplier)
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))


def gumbel_noise(
    seeds: Tensor,  # [R] int64
    positions: Tensor,  # [R] int64: of the token being chosen
    token_ids: Tensor,  # [V] int64: ids of the target, also when a head asks
) -> Tensor:  # [R, V] float32
    golden = GOLDEN - 2**32
    key = _mix(_mix(_mix(seeds.int() + golden) ^ (seeds >> 32).int()) + positions.int() * golden)
    bits = _mix(key[:, None] ^ (token_ids.int() * golden)).bitwise_and_(2**31 - 1)
    # A small draw gives large noise. Floats are dense near 0, so even a token of probability 1e-9 can win.
    uniform = bits.float().add_(0.5).mul_(2**-31).clamp_(max=BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()


@has_kernel
def argmax(logits: Tensor) -> Tensor:  # [R, V] to [R] int64
    """Ties go to the lowest id. Only a CPU needs a kernel, for there torch compares one logit at a time."""
    return logits.max(1).indices


@has_kernel
def gumbel_argmax(
    logits: Tensor,  # [R, V]; -inf rules a token out
    temperatures: Tensor,  # [R] float32; 0 is greedy
    seeds: Tensor,  # [R] int64
    positions: Tensor,  # [R] int64: of the token being chosen
) -> Tensor:  # [R] int64
    """An exact sample of softmax(logits / T), as argmax(logits + T * noise). Ties go to the lowest id."""
    token_ids = torch.arange(logits.shape[1], device=logits.device)

    def choose(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        noise = gumbel_noise(seeds, positions, token_ids)
        return torch.addcmul(logits, noise, temperatures[:, None]).max(1).indices

    size = max(1, CHUNK_ELEMENTS // logits.shape[1])
    return torch.cat(list(map(choose, *(x.split(size) for x in (logits, temperatures, seeds, positions)))))


def draft_logprobs(logits: Tensor, noise: Noise | None) -> Tensor:  # [B, F, Vd], in float32
    """From a head's logits: how likely the target is to choose each token."""
    logits = logits.float()
    if noise is not None:
        temperatures = noise.temperatures[:, None, None]
        draws = gumbel_noise(noise.seeds, noise.positions, noise.token_ids)[:, None]
        # With the noise known, the winner is surer than a softmax says. At temperature 0 this is 1.
        logits = (logits + draws * temperatures) * (1 + temperatures.clamp(max=1))
    return logits.log_softmax(dim=2)


@has_kernel
def top_drafts(
    logits: Tensor,  # [B, F, Vd]: a head's, at F nodes of each request
    top_k: int,
    noise: Noise | None,
) -> tuple[Tensor, Tensor]:  # log chances in float32, falling, and distinct draft ids, each [B, F, top_k]
    """The largest of `draft_logprobs`. Ties fall in any order, and a row that has no softmax is all HOPELESS."""
    chances, drafts = draft_logprobs(logits, noise).topk(top_k, dim=2)
    # A broken head must only be slow, and NaN would outrank every parent.
    return chances.nan_to_num(nan=MIN_LOGPROB).clamp(min=MIN_LOGPROB), drafts
