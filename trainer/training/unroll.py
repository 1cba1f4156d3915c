"""Unrolls a head for training: it drafts a chain from every anchor row at once, with teacher forcing.

For a sequential head this is EAGLE-3's training-time test.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from heads import Head, ParallelHead, SequentialHead
from heads.spec import HiddenStates
from spec_common.errors import require
from spec_kernels import AttentionOptions
from spec_kernels.training.varlen_attention import VarlenMetadata, varlen_attention

KV = tuple[Tensor, Tensor]
PassKV = list[KV]  # a pass's keys and values in each layer, [Hkv, T, E]


class ChainAttention:
    """Computes, for one pass, the attention that each chain would get in decoding.

    The first pass is causal over the target's hidden states. In each later pass, the chain that began at
    row t sees the first pass's rows up to t, and its own entries from this pass and every one since.
    """

    def __init__(self, metadata: VarlenMetadata, earlier: Sequence[PassKV], causal_layers: Collection[int]) -> None:
        self.metadata = metadata
        self.earlier = earlier
        self.causal_layers = causal_layers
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
        queries = queries[0].to(values.dtype)
        if not later:
            return varlen_attention(queries, *context, self.metadata, options)[None]
        later_keys, later_values = zip(*later, strict=True)
        chain_kv = (self._by_chain(later_keys), self._by_chain(later_values))
        if options.window is None and layer not in self.causal_layers:
            return varlen_attention(queries, *context, self.metadata, options, chain_kv)[None]
        return self._attend_by_slot(queries, context, chain_kv, options, layer in self.causal_layers)[None]

    def _attend_by_slot(
        self, queries: Tensor, context: KV, chain_kv: KV, options: AttentionOptions, is_causal: bool
    ) -> Tensor:
        """Runs each slot of a block alone, since the kernel gives all the queries of a chain the same keys."""
        keys, values = chain_kv
        slots = queries.unflatten(1, (len(self.metadata.anchors), -1)).unbind(2)
        num_entries = keys.shape[2]
        outputs = []
        for distance, slot in enumerate(slots, start=num_entries - len(slots) + 1):  # from the anchor
            seen = distance if is_causal else num_entries
            own = (keys[:, :, :seen], values[:, :, :seen])
            outputs.append(varlen_attention(slot, *context, self.metadata, _from_anchor(options, distance), own))
        return torch.stack(outputs, dim=1).flatten(0, 1)

    def _by_chain(self, passes: Sequence[Tensor]) -> Tensor:
        """Joins the passes' entries into [Hkv, chains, entries, E]. A parallel head's pass adds several to a chain."""
        shape = (len(self.metadata.anchors), -1)
        return torch.cat([entries.unflatten(1, shape) for entries in passes], dim=2)


def _from_anchor(options: AttentionOptions, distance: int) -> AttentionOptions:
    """Shortens the window of a query that lies this far after its anchor, from which the kernel measures it."""
    if options.window is None:
        return options
    require(
        distance < options.window,
        f"head.sliding_window is {options.window}, so a deep draft would see no context. Raise it to train.depth.",
    )
    return replace(options, window=options.window - distance)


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
    causal_layers = head.causal_layers if isinstance(head, ParallelHead) else ()

    def run(method: Callable[..., Tensor], metadata: VarlenMetadata, *inputs: Any) -> Tensor:
        earlier = tuple(passes)
        if compiled:
            method = torch.compile(method, dynamic=True)

        def one_pass() -> tuple[Tensor, PassKV]:
            attend = ChainAttention(metadata, earlier, causal_layers)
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
