"""Drives a head in training: a draft chain from every anchor at once, along the true tokens.

For a sequential head this is EAGLE-3's training-time test.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from heads import Head, ParallelHead, SequentialHead
from heads.spec import HiddenStates
from spec_kernels import AttentionOptions
from spec_kernels.training.varlen_attention import VarlenMetadata, varlen_attention

Stored = list[tuple[Tensor, Tensor]]  # a pass's keys and values in each layer, [Hkv, T, E]


class ChainAttention:
    """The attention that a chain gets in decoding, for one pass.

    The first pass is causal over the true features. In each later pass, the chain that began at
    row t sees the first pass's rows up to t, and its own entries from this pass and every one since.
    """

    def __init__(self, spans: VarlenMetadata, earlier: Sequence[Stored]) -> None:
        self.spans, self.earlier = spans, earlier
        self.stored: Stored = []

    # Its shapes change with every batch, and its kernel is as fused as it can be.
    @torch.compiler.disable
    def store(self, keys: Tensor, values: Tensor) -> None:
        self.stored.append((keys[0].to(values.dtype), values[0]))

    @torch.compiler.disable
    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        self.store(keys, values)
        context, *later = (stored[len(self.stored) - 1] for stored in (*self.earlier, self.stored))
        own: Any = None
        if later:  # a block has several tokens a chain
            by_chain = (len(self.spans.anchors), -1)
            own = tuple(torch.cat([x.unflatten(1, by_chain) for x in xs], dim=2) for xs in zip(*later, strict=True))
        return varlen_attention(queries[0].to(values.dtype), *context, self.spans, options, own)[None]


def unroll(
    head: Head,
    hidden_states: HiddenStates,  # each [R, D]
    next_tokens: Tensor,  # [R]: the token after each row
    embeddings: Tensor,  # [R, D]: of those
    texts: VarlenMetadata,
    chains: VarlenMetadata,
    depth: int,
    recompute: bool = False,  # keep only what passes hand on, and run each again in the backward pass
    compiled: bool = False,
) -> list[Tensor]:  # `depth` readouts [N, ...]
    """At depth j, from 1, the chain from row t may know tokens up to t + j, and scores token t + j + 1."""
    passes: list[Stored] = []

    def run(method: Callable[..., Tensor], spans: VarlenMetadata, *inputs: Any) -> Tensor:
        earlier, method = tuple(passes), torch.compile(method, dynamic=True) if compiled else method

        def one_pass() -> tuple[Tensor, Stored]:
            attend = ChainAttention(spans, earlier)
            return method(*inputs, attend), attend.stored

        states, stored = checkpoint(one_pass, use_reentrant=False) if recompute else one_pass()
        passes.append(stored)
        return states

    rows = {tap: hidden_states[tap][None] for tap in head.taps}
    states = run(head.read, texts, rows, embeddings[None], texts.positions[None])[:, chains.anchors]
    positions = chains.positions[None]
    # Chains that run off the end of their text read on in the next. They have no label there.
    newest = [(chains.anchors + step).clamp(max=len(next_tokens) - 1) for step in range(depth)]

    if isinstance(head, ParallelHead):
        block = run(head.block, chains, states, positions)[0].unbind(1)
        return [head.readout(vectors, next_tokens[at]) for vectors, at in zip(block, newest, strict=False)]

    assert isinstance(head, SequentialHead)
    readouts = [head.readout(states, 1)[0]]
    for step, at in enumerate(newest[1:], start=1):
        states = run(head.step, chains, states, embeddings[None, at], positions + step)
        readouts.append(head.readout(states, step + 1)[0])
    return readouts
