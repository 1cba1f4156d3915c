"""Inspects a drafter's trees without running a target."""

import math
from types import SimpleNamespace

import torch

from decode import SamplingParams
from decode.core.packing import Packing
from decode.core.request import Request
from decode.drafters.base import DraftRequests
from decode.sampling.logits_processors import ScoredNodes


def request(tokens, max_tokens=99, **options):
    return Request(tokens, SamplingParams(max_tokens, **options), None, set(), room=10**6)


def staged(drafter, *requests, size=None, needs_draft_probs=False):
    """Returns a stand-in for a batch, and the drafter's tree for it."""
    roots = torch.tensor([request.tokens[-1] for request in requests])
    size = size or drafter.size
    batch = SimpleNamespace(last_token_ids=roots, draft_size=size, needs_draft_probs=needs_draft_probs)
    batch.draft_inputs = drafter.prepare_inputs(DraftRequests(requests, len(requests), size, needs_draft_probs))
    return batch, drafter.propose(batch)


def show_logits(drafter, tree, logits):
    """Gives the drafter the target's logits [B, N, V] for a tree, as if its requests had the first rows."""
    rows = torch.arange(len(logits))
    batch = SimpleNamespace(rows=rows, is_real_row=rows >= 0)
    drafter.on_target_logits(
        batch, ScoredNodes(tree, Packing.dense(*logits.shape[:2], torch.device("cpu")), None), logits.flatten(0, 1)
    )


def branches(tree, row=0):
    """Returns the probability of each path below the root, the likeliest first."""
    paths = [()]
    for token, parent in zip(tree.tokens[row, 1:].tolist(), tree.parents[row, 1:].tolist(), strict=True):
        paths.append((*paths[parent], token))
    pairs = zip(paths[1:], tree.cum_logprobs[row, 1:].exp().tolist(), strict=True)
    return {path: probability for path, probability in sorted(pairs, key=lambda pair: -pair[1]) if probability}


def drafted(drafter, text):
    """Returns the drafted branches for a request, or for a new request with these tokens."""
    return branches(staged(drafter, text if isinstance(text, Request) else request(text))[1])


def leaves(paths):
    """Returns the paths that no other path extends."""
    return [path for path in paths if not any(other[:-1] == path for other in paths)]


def chances(tree):
    """Returns the probability of each path in the first row, and checks that the nodes form a tree."""
    paths = {}
    found = {}
    for node in tree.valid[0].nonzero()[:, 0].tolist():
        paths[node] = (*paths[tree.parents[0, node].item()], tree.tokens[0, node].item()) if node else ()
        assert paths[node] not in found and len(paths[node]) == tree.depths[0, node]
        found[paths[node]] = math.exp(tree.cum_logprobs[0, node])
    return found
