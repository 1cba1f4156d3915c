"""First weights with which an EAGLE-3 layer copies from its context.

Replies repeat names and phrases. To draft those, attention must find an earlier place of the newest token, and
pass on the token that followed it: an induction head (Olsson et al., 2022). A short run is unlikely to
find one. But a row that reads a shallow tap holds both tokens, so the circuit can be written down.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heads.layers import Attention

KEY_GAIN, QUERY_GAINS, OUTPUT_GAIN = 2.0, (1.5, 0.75, 3.0), 0.5
TEXT_LENGTH, ROWS_PER_CHANNEL, RIDGE = 128, 4, 1e-4


def token_code(embeddings: Tensor, size: int) -> Tensor:
    """[size, D]: maps these embeddings, once normed, to uncorrelated channels of unit variance."""
    normed = F.rms_norm(embeddings, embeddings.shape[1:])
    common = F.normalize(normed.mean(dim=0), dim=0)  # what all tokens share would match everywhere
    normed = normed - torch.outer(normed @ common, common)
    variances, directions = torch.linalg.eigh(normed.T @ normed / len(normed))
    whitening = directions[:, -size:] * variances[-size:].clamp(min=1e-3).rsqrt()
    # Turned at random, so that any part of the code is as good as another.
    rotation = torch.empty(size, whitening.shape[1])
    return nn.init.orthogonal_(rotation, generator=torch.Generator().manual_seed(0)) @ whitening.T


def embedding_from(read: Callable[[Tensor], Tensor], token_ids: Tensor, embeddings: Tensor) -> Tensor:
    """[D, D]: the least-squares map from a row's normed features to its own token's normed embedding."""
    count, width = embeddings.shape
    generator, rounds = torch.Generator().manual_seed(0), math.ceil(ROWS_PER_CHANNEL * width / count)
    order = torch.cat([torch.randperm(count, generator=generator) for _ in range(rounds)])
    texts = order.split(TEXT_LENGTH)
    # The first row of a text is where attention rests, and unlike any other.
    hidden_states = F.rms_norm(torch.cat([read(token_ids[text])[1:] for text in texts]).double(), [width])
    wanted = F.rms_norm(torch.cat([embeddings[text[1:]] for text in texts]).double(), [width])
    gram = hidden_states.T @ hidden_states + RIDGE * len(hidden_states) * torch.eye(width)
    return torch.linalg.solve(gram, hidden_states.T @ wanted).T.float()


@torch.no_grad()
def start_copying(fc: nn.Linear, attention: Attention, embeddings: Tensor, to_embedding: Tensor) -> None:
    """Rewires the first KV head and its queries. `to_embedding` takes the first tap, with which `fc` begins."""
    size, width = attention.head_dim, embeddings.shape[1]
    code = token_code(embeddings, size)
    # Matching must hold at any distance, so it uses the half of the channels that RoPE turns slowest.
    slow = torch.arange(size).view(2, -1)[:, size // 4 :].flatten()
    matched = code[: len(slow)]

    # The state's first channels, and from them the key, name a row's own token.
    fc.weight[: len(slow)] = F.pad(KEY_GAIN * matched @ to_embedding, (0, fc.in_features - width))
    attention.k_proj.weight[:size] = 0
    attention.k_proj.weight[slow, width + torch.arange(len(slow))] = 1
    # The query and the value name the token after it. Each query head is sharp to another degree.
    group = attention.q_proj.out_features // attention.k_proj.out_features
    for number, queries in enumerate(attention.q_proj.weight.split(size)[:group]):
        queries *= 0.1
        queries[slow, :width] = QUERY_GAINS[number % len(QUERY_GAINS)] * matched
    attention.v_proj.weight[:size, :width] = code
    attention.o_proj.weight[:, :size] = OUTPUT_GAIN * F.normalize(code, dim=1).T
