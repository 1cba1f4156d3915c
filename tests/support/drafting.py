"""Inspects a drafter's trees without running a target."""

import math
from types import SimpleNamespace

import torch

from decode import SamplingParams
from decode.core.request import Request
from decode.core.staging import Stager


def request(tokens, max_tokens=99, **options):
    return Request(tokens, SamplingParams(max_tokens, **options), None, set(), room=10**6)


def staged(drafter, *requests, size=None, needs_draft_probs=False):
    """Returns a stand-in for a batch, and the drafter's tree for it."""
    roots = torch.tensor([request.tokens[-1] for request in requests])
    batch = SimpleNamespace(
        requests=requests, last_token_ids=roots, draft_size=size or drafter.size, needs_draft_probs=needs_draft_probs
    )
    batch.for_graph = False
    batch.num_pad_rows = 0
    batch.draft_inputs = drafter.prepare_inputs(batch, Stager(torch.device("cpu")))
    return batch, drafter.propose(batch)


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
