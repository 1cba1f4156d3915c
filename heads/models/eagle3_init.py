"""Initialises an EAGLE-3 layer so that it copies from its context.

Replies repeat names and phrases. To draft those, attention must find an earlier occurrence of the newest token, and
output the token that followed it. That is an induction head (Olsson et al., 2022), which a short run is unlikely to
learn. But a row that reads a shallow tap holds both tokens, so the weights can be constructed directly.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heads.layers import Attention

KEY_GAIN = 2.0
QUERY_GAINS = (1.5, 0.75, 3.0)  # The query heads take these in turn, so that they differ in sharpness.
OUTPUT_GAIN = 1.5
RANDOM_QUERY_SCALE = 0.1  # shrinks the random weights that those query heads had
MIN_VARIANCE = 1e-3  # keeps whitening from amplifying directions that the embeddings hardly use
# The ridge regression takes random texts of this length, with at least this many tokens for each hidden channel.
TEXT_LENGTH = 128
ROWS_PER_CHANNEL = 4
RIDGE = 1e-4


def whitening_projection(embeddings: Tensor, size: int) -> Tensor:
    """Returns a matrix [size, D] that maps these embeddings, once normed, to uncorrelated channels of unit variance."""
    normed = F.rms_norm(embeddings, embeddings.shape[1:])
    common = F.normalize(normed.mean(dim=0), dim=0)  # What all tokens share would match everywhere.
    normed = normed - torch.outer(normed @ common, common)
    variances, directions = torch.linalg.eigh(normed.T @ normed / len(normed))
    whitening = directions[:, -size:] * variances[-size:].clamp(min=MIN_VARIANCE).rsqrt()
    # A random rotation makes any subset of the channels as informative as any other.
    rotation = torch.empty(size, whitening.shape[1])
    return nn.init.orthogonal_(rotation, generator=torch.Generator().manual_seed(0)) @ whitening.T


def fit_embedding_map(read: Callable[[Tensor], Tensor], token_ids: Tensor, embeddings: Tensor) -> Tensor:
    """Returns the least-squares map [D, D] from a row's normed hidden state to its own token's normed embedding."""
    count, width = embeddings.shape
    generator = torch.Generator().manual_seed(0)
    rounds = math.ceil(ROWS_PER_CHANNEL * width / count)
    order = torch.cat([torch.randperm(count, generator=generator) for _ in range(rounds)])
    texts = order.split(TEXT_LENGTH)
    # The first row of a text is left out, because it is an attention sink and unlike any other.
    hidden_states = F.rms_norm(torch.cat([read(token_ids[text])[1:] for text in texts]).double(), [width])
    wanted = F.rms_norm(torch.cat([embeddings[text[1:]] for text in texts]).double(), [width])
    gram = hidden_states.T @ hidden_states + RIDGE * len(hidden_states) * torch.eye(width)
    return torch.linalg.solve(gram, hidden_states.T @ wanted).T.float()


@torch.no_grad()
def init_induction_head(fc: nn.Linear, attention: Attention, embeddings: Tensor, to_embedding: Tensor) -> None:
    """Makes the first KV head an induction head. `to_embedding` applies to the first tap in `fc`'s input."""
    size = attention.head_dim
    width = embeddings.shape[1]
    code = whitening_projection(embeddings, size)
    # Matching must hold at any distance, so it uses the half of the channels that RoPE rotates slowest.
    slow = torch.arange(size).view(2, -1)[:, size // 4 :].flatten()
    matched = code[: len(slow)]

    # The state's first channels, and from them the key, encode a row's own token.
    fc.weight[: len(slow)] = F.pad(KEY_GAIN * matched @ to_embedding, (0, fc.in_features - width))
    attention.k_proj.weight[:size] = 0
    attention.k_proj.weight[slow, width + torch.arange(len(slow))] = 1
    # The query and the value encode the token after it.
    group_size = attention.q_proj.out_features // attention.k_proj.out_features
    for index, queries in enumerate(attention.q_proj.weight.split(size)[:group_size]):
        queries *= RANDOM_QUERY_SCALE
        queries[slow, :width] = QUERY_GAINS[index % len(QUERY_GAINS)] * matched
    attention.v_proj.weight[:size, :width] = code
    attention.o_proj.weight[:, :size] = OUTPUT_GAIN * F.normalize(code, dim=1).T
