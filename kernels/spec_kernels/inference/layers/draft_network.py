"""Launches draft.c, which runs a whole draft or a whole update on a CPU with no Python between its passes.

It serves every drafter that advances a state by one token through Llama layers. The Python of that drafter is its
reference implementation.
"""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spec_kernels import cpu_build
from spec_kernels.inference.layers.linear_method import LinearMethod
from spec_kernels.inference.layers.llama_layers import LayerStack
from spec_kernels.inference.layers.llama_layers_c import describe_stack
from spec_kernels.inference.layers.packed_matrix import PackedMatrix
from spec_kernels.inference.sampling.gumbel import MIN_LOGPROB

MAX_TAPS = 16


@dataclass(frozen=True, kw_only=True)
class DraftNetwork:
    """Describes how a drafter advances a state by a token. A norm is given by its weight, and None leaves a part out.

    With e = embedding_norm(embeddings[token]), or embedding_scale times that row, the layers get:
    - with `join`, the states join(cat(e, state_norm(state))), as in EAGLE and MTP;
    - if their attention is wider than a state, e beside residual_norm(state), as in EAGLE-3;
    - or else e alone, as in a language model.
    The next token's logits are output(final_norm(state)).
    After a step, a head's state at a committed token starts as tap_join(joined_taps_norm(cat(tap_norms(hidden)))).
    """

    stack: LayerStack
    embeddings: Tensor  # [V, D]
    output: LinearMethod
    token_ids: Tensor  # [Vd]: the target's id of each output
    states: Tensor  # [requests, D]: the state from which each request's next draft begins
    embedding_norm: Tensor | None = None
    embedding_scale: float = 1.0
    state_norm: Tensor | None = None
    join: LinearMethod | None = None
    residual_norm: Tensor | None = None
    final_norm: Tensor | None = None
    feeds_back_normed: bool = False  # whether the state that is carried on has been through `final_norm`
    tap_norms: Sequence[Tensor | None] = ()  # one for each tap
    joined_taps_norm: Tensor | None = None
    tap_join: LinearMethod | None = None
    root_is_cached: bool = False  # A head's cache entry for a token lies one position before it, and a model's at it.


@dataclass(frozen=True, kw_only=True)
class DraftPlan:
    """Says how a tree grows: each depth keeps the likeliest children of the nodes that the depth before expanded."""

    top_k: int  # children of each expanded node
    level_nodes: int  # the most nodes that a depth keeps
    widths: Sequence[int]  # how many of them are expanded, for each depth but the last
    # The whole batch stops where the best node to expand is, on average, less likely than this.
    min_best_probability: float = 0.0
    # One request stops where its nodes to expand are together less likely than this. Its deeper nodes are padding.
    min_total_probability: float = 0.0


class NativeDrafter:
    """Runs one `DraftNetwork`. Build it with `for_network`."""

    def __init__(self, network: DraftNetwork, stack_description: ctypes.Array, kernels: Any) -> None:
        self.network = network  # It keeps alive all that the description points to.
        self.kernels = kernels
        norms = [network.embedding_norm, network.state_norm, network.residual_norm, network.final_norm]
        norms += [network.joined_taps_norm, *network.tap_norms, *[None] * (MAX_TAPS - len(network.tap_norms))]
        matrices: list[Any] = [network.join, network.tap_join, network.output]
        self.description = struct.pack(  # a `struct network`
            f"{12 + MAX_TAPS}P5lf0l",
            *(ctypes.addressof(stack_description), network.embeddings.data_ptr()),
            *map(cpu_build.address, norms),
            *(0 if matrix is None else matrix.address for matrix in matrices),
            *(network.token_ids.data_ptr(), network.states.data_ptr()),
            *(len(network.embeddings), network.embeddings.dtype == torch.bfloat16, len(network.tap_norms)),
            *(network.feeds_back_normed, network.root_is_cached, network.embedding_scale),
        )

    @classmethod
    def for_network(cls, network: DraftNetwork) -> "NativeDrafter | None":
        """Returns None for a network that the kernel does not cover, such as any on a GPU."""
        kernels = cpu_build.library() if network.states.is_cpu and network.states.dtype == torch.float32 else None
        matrices = [matrix for matrix in (network.join, network.tap_join, network.output) if matrix is not None]
        is_covered = (
            all(isinstance(matrix, PackedMatrix) for matrix in matrices)
            and network.embeddings.dtype in (torch.float32, torch.bfloat16)
            and network.embeddings.is_contiguous()
            and len(network.tap_norms) <= MAX_TAPS
            and not network.stack.all_reduces
        )
        stack_description = describe_stack(network.stack) if kernels and is_covered else None
        return None if stack_description is None else cls(network, stack_description, kernels)

    def extend(
        self,
        page_table: Tensor,  # [B, P]
        context_lens: Tensor,  # [B]
        rows: Tensor,  # [B]: each request's row of `states`
        hidden_states: Sequence[Tensor],  # for each tap, [T, D]
        tokens: Tensor,  # [T]
        query_starts: Tensor,  # [B + 1]: where each request's tokens begin, as in `AttentionMetadata`
    ) -> None:
        """Caches the tokens after each context, and keeps each request's state after its last one, if it has any."""
        assert len(hidden_states) == len(self.network.tap_norms)
        assert all(states.dtype == torch.float32 and states.shape[:-1] == tokens.shape for states in hidden_states)
        hidden_states = [states.contiguous() for states in hidden_states]
        tokens = tokens.contiguous()
        query_starts = query_starts.contiguous()
        addresses = struct.pack(f"{len(hidden_states)}P", *map(cpu_build.address, hidden_states))
        requests = _describe_requests(page_table, context_lens, rows)
        arguments = addresses, tokens.data_ptr(), query_starts.data_ptr()
        if not self.kernels.extend_draft_network(self.description, requests, *arguments, torch.get_num_threads()):
            raise MemoryError

    def draft(
        self,
        page_table: Tensor,
        context_lens: Tensor,
        rows: Tensor,
        roots: Tensor,  # [B]
        plan: DraftPlan,
        temperatures: Tensor | None,  # [B] float32, or None to draft without Gumbel noise
        seeds: Tensor | None,  # [B]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
        """Returns the tokens, parents, depths and cumulative logprobs [B, N] of each tree, and its depth."""
        assert plan.top_k <= self.network.output.outputs
        level_sizes = [min(plan.level_nodes, width * plan.top_k) for width in (1, *plan.widths)]
        capacity = 1 + sum(level_sizes)
        nodes = roots.new_empty((3, len(roots), capacity))
        tokens, parents, depths = nodes.unbind()
        scores = roots.new_empty((len(roots), capacity), dtype=torch.float32)
        widths = (ctypes.c_int64 * len(plan.widths))(*plan.widths)
        roots = roots.contiguous()
        description = struct.pack(  # a `struct plan`
            "8P4l3f0l",
            *map(cpu_build.address, (roots, temperatures, seeds)),
            ctypes.addressof(widths),
            *map(cpu_build.address, (tokens, parents, depths, scores)),
            *(capacity, len(level_sizes), plan.top_k, plan.level_nodes),
            *(MIN_LOGPROB, plan.min_best_probability, plan.min_total_probability),
        )
        requests = _describe_requests(page_table, context_lens, rows)
        depth = self.kernels.draft_tree(self.description, requests, description, torch.get_num_threads())
        if not depth:
            raise MemoryError
        size = 1 + sum(level_sizes[:depth])
        if size < capacity:
            tokens, parents, depths = nodes[:, :, :size].contiguous().unbind()
            scores = scores[:, :size].contiguous()
        return tokens, parents, depths, scores, depth


def _describe_requests(page_table: Tensor, context_lens: Tensor, rows: Tensor) -> bytes:
    """Returns a `struct requests`."""
    assert page_table.is_contiguous() and context_lens.is_contiguous() and rows.is_contiguous()
    return struct.pack("3P2l", page_table.data_ptr(), context_lens.data_ptr(), rows.data_ptr(), *page_table.shape)
