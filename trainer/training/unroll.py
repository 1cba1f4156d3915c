"""Unrolls a head for training: it drafts a chain from every anchor row at once, with teacher forcing.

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

PassKV = list[tuple[Tensor, Tensor]]  # a pass's keys and values in each layer, [Hkv, T, E]


class ChainAttention:
    """Computes, for one pass, the attention that each chain would get in decoding.

    The first pass is causal over the target's hidden states. In each later pass, the chain that began at
    row t sees the first pass's rows up to t, and its own entries from this pass and every one since.
    """

    def __init__(self, metadata: VarlenMetadata, earlier: Sequence[PassKV]) -> None:
        self.metadata = metadata
        self.earlier = earlier
        self.stored: PassKV = []

    # Attention is not compiled: its shapes change with every batch, and its kernel is already fused.
    @torch.compiler.disable
    def store(self, keys: Tensor, values: Tensor) -> None:
        self.stored.append((keys[0].to(values.dtype), values[0]))

    @torch.compiler.disable
    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        self.store(keys, values)
        layer = len(self.stored) - 1
        context, *later = (stored[layer] for stored in (*self.earlier, self.stored))
        chain_kv: Any = None
        if later:
            later_keys, later_values = zip(*later, strict=True)
            chain_kv = (self._by_chain(later_keys), self._by_chain(later_values))
        return varlen_attention(queries[0].to(values.dtype), *context, self.metadata, options, chain_kv)[None]

    def _by_chain(self, passes: Sequence[Tensor]) -> Tensor:
        """Joins the passes' entries into [Hkv, chains, entries, E]. A parallel head's pass adds several to a chain."""
        shape = (len(self.metadata.anchors), -1)
        return torch.cat([entries.unflatten(1, shape) for entries in passes], dim=2)


def unroll(
    head: Head,
    hidden_states: HiddenStates,  # each [R, D]
    next_tokens: Tensor,  # [R]: the token after each row
    embeddings: Tensor,  # [R, D]: of next_tokens
    texts: VarlenMetadata,
    chains: VarlenMetadata,
    depth: int,
    recompute: bool = False,  # checkpoint the activations of each pass
    compiled: bool = False,
) -> list[Tensor]:  # `depth` readouts [N, ...]
    """Returns the head's pre-logit hidden states (readouts) at each depth.

    At depth j, counted from 1, the chain from row t sees tokens up to t + j, and predicts token t + j + 1.
    """
    passes: list[PassKV] = []

    def run(method: Callable[..., Tensor], metadata: VarlenMetadata, *inputs: Any) -> Tensor:
        earlier = tuple(passes)
        if compiled:
            method = torch.compile(method, dynamic=True)

        def one_pass() -> tuple[Tensor, PassKV]:
            attend = ChainAttention(metadata, earlier)
            return method(*inputs, attend), attend.stored

        states, stored = checkpoint(one_pass, use_reentrant=False) if recompute else one_pass()
        passes.append(stored)
        return states

    if head.embed_tokens is not None:  # The target may pad the vocabulary further.
        embeddings = head.embed_tokens[next_tokens.clamp(max=len(head.embed_tokens) - 1)].to(embeddings.dtype)
    rows = {tap: hidden_states[tap][None] for tap in head.taps}
    states = run(head.read, texts, rows, embeddings[None], texts.positions[None])[:, chains.anchors]
    positions = chains.positions[None]
    # Chains that run off the end of their text continue into the next one, but have no label there.
    input_rows = [(chains.anchors + step).clamp(max=len(next_tokens) - 1) for step in range(depth)]

    if isinstance(head, ParallelHead):
        block = run(head.block, chains, states, positions)[0].unbind(1)
        return [
            head.readout(vectors, next_tokens[step_rows]) for vectors, step_rows in zip(block, input_rows, strict=False)
        ]

    assert isinstance(head, SequentialHead)
    readouts = [head.readout(states, 1)[0]]
    for step, step_rows in enumerate(input_rows[1:], start=1):
        states = run(head.step, chains, states, embeddings[None, step_rows], positions + step)
        readouts.append(head.readout(states, step + 1)[0])
    return readouts
