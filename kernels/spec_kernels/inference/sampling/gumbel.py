"""Samples by the Gumbel-max trick, with noise that depends only on a seed, a position and a token id."""

from typing import NamedTuple

import torch
from torch import Tensor

from spec_kernels.dispatch import has_kernel

# These are the multipliers of Wellons' lowbias32 hash, and the golden ratio, which spreads consecutive integers.
MIX_A = 0x7FEB352D
MIX_B = 0x846CA68B
GOLDEN = 0x9E3779B9
BELOW_ONE = 1 - 2**-24
# The reference implementation makes some twenty passes over its noise, so it takes chunks that fit the CPU's cache.
CHUNK_ELEMENTS = 2**18
# No draft token has a lower logprob. It is finite, because -inf marks a tree's padding nodes.
MIN_LOGPROB = -1e9


class Noise(NamedTuple):
    """Determines the noise that the target will add to its logits at the position that a head drafts."""

    temperatures: Tensor  # [B] float32
    seeds: Tensor  # [B] int64
    positions: Tensor  # [B] int64
    token_ids: Tensor  # [Vd] int64: the target's id of each draft token


def _mix(x: Tensor) -> Tensor:
    """Hashes int32 values in place, one to one. The masks make torch's signed shifts act as unsigned ones."""
    for shift, multiplier in ((16, MIX_A), (15, MIX_B - 2**32)):
        x.bitwise_xor_((x >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(multiplier)
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))


def gumbel_noise(
    seeds: Tensor,  # [R] int64
    positions: Tensor,  # [R] int64: of the token being chosen
    token_ids: Tensor,  # [V] int64: ids in the target's vocabulary, even for a head's logits
) -> Tensor:  # [R, V] float32
    """Returns standard Gumbel noise, -log(-log(1 - u)), where the uniform u is a hash of seed, position and token."""
    golden = GOLDEN - 2**32  # the same bits, as an int32
    key = _mix(_mix(_mix(seeds.int() + golden) ^ (seeds >> 32).int()) + positions.int() * golden)
    bits = _mix(key[:, None] ^ (token_ids.int() * golden)).bitwise_and_(2**31 - 1)
    # A small draw gives large noise. Floats are dense near 0, so even a token of probability 1e-9 can win.
    uniform = bits.float().add_(0.5).mul_(2**-31).clamp_(max=BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()


@has_kernel
def argmax(logits: Tensor) -> Tensor:  # [R, V] to [R] int64
    """Returns each row's best token. Ties go to the lowest id.

    Only a CPU needs a kernel, because there torch compares one logit at a time.
    """
    return logits.max(1).indices


@has_kernel
def gumbel_argmax(
    logits: Tensor,  # [R, V]; -inf rules a token out
    temperatures: Tensor,  # [R] float32; 0 is greedy
    seeds: Tensor,  # [R] int64
    positions: Tensor,  # [R] int64: of the token being chosen
) -> Tensor:  # [R] int64
    """Draws an exact sample of softmax(logits / T), as argmax(logits + T * noise). Ties go to the lowest id."""
    token_ids = torch.arange(logits.shape[1], device=logits.device)

    def sample_chunk(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        noise = gumbel_noise(seeds, positions, token_ids)
        return torch.addcmul(logits, noise, temperatures[:, None]).max(1).indices

    chunk_size = max(1, CHUNK_ELEMENTS // logits.shape[1])
    splits = [tensor.split(chunk_size) for tensor in (logits, temperatures, seeds, positions)]
    return torch.cat([sample_chunk(*chunk) for chunk in zip(*splits, strict=True)])


def draft_logprobs(logits: Tensor, noise: Noise | None) -> Tensor:  # [B, F, Vd], in float32
    """Estimates from a head's logits the logprob that the target chooses each token."""
    logits = logits.float()
    if noise is not None:
        temperatures = noise.temperatures[:, None, None]
        draws = gumbel_noise(noise.seeds, noise.positions, noise.token_ids)[:, None]
        # With the noise known, the target's choice is more certain than a softmax says, so a heuristic factor of
        # 1 + min(T, 1) sharpens the distribution.
        logits = (logits + draws * temperatures) * (1 + temperatures.clamp(max=1))
    return logits.log_softmax(dim=2)


@has_kernel
def top_drafts(
    logits: Tensor,  # [B, F, Vd]: a head's logits at F nodes of each request
    top_k: int,
    noise: Noise | None,
) -> tuple[Tensor, Tensor]:  # float32 logprobs, descending, and distinct draft ids, each [B, F, top_k]
    """Returns the top k of `draft_logprobs`. Ties come in any order; a row with no valid softmax gets MIN_LOGPROB."""
    logprobs, draft_ids = draft_logprobs(logits, noise).topk(top_k, dim=2)
    # A head that outputs NaN must only slow decoding down, but a NaN logprob would outrank its parent's.
    return logprobs.nan_to_num(nan=MIN_LOGPROB).clamp(min=MIN_LOGPROB), draft_ids
