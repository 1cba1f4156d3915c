"""Arguments for every operation that has a kernel, at a model's shapes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.core.tree import Tree
from spec_kernels import (
    AttentionMetadata,
    AttentionOptions,
    Noise,
    argmax,
    gumbel_argmax,
    longest_path,
    move_kv,
    pack_paths,
    top_drafts,
    tree_attention,
    typical_floor,
)
from spec_kernels.inference.attention.metadata import slots_after
from spec_kernels.inference.layers.norm_rope_silu import fused_add_rms_norm, rope_and_cache, silu_and_mul
from spec_kernels.inference.tree.tree_ops import best_nodes, mark_ancestors, merge_trees, rank_nodes
from spec_kernels.training.distill_loss import TeacherTargets, Terms, distil
from spec_kernels.training.varlen_attention import VarlenMetadata, varlen_attention

PAGE_SIZE = 32


@dataclass
class Case:
    operation: Any
    about: str
    args: tuple
    # From a function and a fresh copy of the arguments: the tensors that kernel and twin must agree on.
    results: Callable[[Any, tuple], Any] = lambda function, args: function(*args)
    sdpa: Callable[[], object] | None = None
    bytes_moved: int | None = None  # where it is bound by memory


class Cases:
    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.randn = config, partial(torch.randn, device=device, dtype=dtype)
        self.full, self.arange = partial(torch.full, device=device), partial(torch.arange, device=device)
        self.heads, self.kv_heads, self.width = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        # Rows and contexts are in proportion to the model.
        self.nodes, self.context = min(48, config.hidden_size // 8), config.hidden_size

    def __iter__(self) -> Iterator[Case]:
        for batch, nodes in [(1, 1), (1, self.nodes), (4, self.nodes)]:
            yield self.attention(batch, nodes, self.context, causal=False)
        yield self.attention(1, self.context // 2, 0, causal=True)
        yield from self.between_products()
        yield from self.sampling()
        yield from self.trees()
        yield from self.acceptance()
        yield from self.training()

    def tree(self, batch: int, nodes: int) -> Tree:
        """Binary, with tokens that tell the left child from the right."""
        index = self.arange(nodes).repeat(batch, 1)
        depths = (index + 1.5).log2().long()
        return Tree(index % 2, (index - 1).clamp(min=0) // 2, depths, -depths.float(), nodes.bit_length() - 1)

    def attention(self, batch: int, nodes: int, context: int, causal: bool) -> Case:
        pages, tree = (context + nodes) // PAGE_SIZE + 1, self.tree(batch, nodes)
        keys, values = self.randn(2, batch * pages, PAGE_SIZE, self.kv_heads, self.width)
        table = self.randn(batch * pages).argsort().view(batch, pages)
        positions = context + (self.arange(nodes).repeat(batch, 1) if causal else tree.depths)
        metadata = AttentionMetadata(
            table, PAGE_SIZE, self.full((batch,), context), positions, None if causal else tree.ancestors
        )
        queries = self.randn(batch, self.heads, nodes, self.width)
        # SDPA gets its best case: keys in one piece, and no mask for the tree.
        whole = [x[table].flatten(1, 2)[:, : context + nodes].transpose(1, 2).contiguous() for x in (keys, values)]
        sdpa = partial(F.scaled_dot_product_attention, queries, whole[0], whole[1], is_causal=causal, enable_gqa=True)
        about = f"a prompt of {nodes}" if causal else f"{batch} x {nodes} after {context}"
        args = queries, keys, values, metadata, AttentionOptions(self.width**-0.5)
        return Case(tree_attention, about, args, sdpa=sdpa, bytes_moved=None if causal else 2 * whole[0].nbytes)

    def between_products(self) -> Iterator[Case]:
        rows, hidden, about = self.nodes, self.config.hidden_size, f"{self.nodes} rows"
        yield Case(fused_add_rms_norm, about, (*self.randn(2, rows, hidden), self.randn(hidden), 1e-5))
        yield Case(silu_and_mul, about, (self.randn(rows, 2 * self.config.intermediate_size),))
        qkv, angles = self.randn(rows, self.heads + 2 * self.kv_heads, self.width), self.randn(rows, self.width // 2)
        turns, cache = (f(angles).repeat(1, 2) for f in (torch.cos, torch.sin)), self.randn(2, 2 * rows, *qkv.shape[1:])
        slots = [half[:, : self.kv_heads].contiguous() for half in cache]
        args = qkv, *turns, *slots, 2 * self.arange(rows), self.randn(2, self.width), 1e-5
        yield Case(rope_and_cache, about, args, lambda function, args: (function(*args), args[3:5]))

    def sampling(self) -> Iterator[Case]:
        rows, vocabulary = self.nodes, self.config.vocab_size
        logits, temperatures, seeds = 3 * self.randn(rows, vocabulary), self.full((rows,), 0.8), self.arange(rows)
        sweep = partial(Case, about=f"{rows} x {vocabulary}", bytes_moved=logits.nbytes)
        yield sweep(argmax, args=(logits,))
        yield sweep(gumbel_argmax, args=(logits, temperatures, seeds, seeds))
        yield sweep(typical_floor, args=(logits, temperatures, 0.09, 0.3))
        noise = Noise(temperatures[:1], seeds[:1], seeds[:1], self.arange(vocabulary))
        # Not the tokens, which may tie.
        yield sweep(top_drafts, args=(logits[None], 8, noise), results=lambda function, args: function(*args)[0])

    def trees(self, batch: int = 4) -> Iterator[Case]:
        tree, about = self.tree(batch, self.nodes), f"{batch} x {self.nodes}"
        yield Case(mark_ancestors, about, (tree.parents, tree.max_depth))
        yield Case(rank_nodes, about, (tree.cum_logprobs,))
        yield Case(best_nodes, about, (*tree.nodes, self.nodes // 2))
        args = *tree.nodes, self.tree(batch, 3).nodes, tree.max_depth
        yield Case(merge_trees, about, args, lambda function, args: [x.clamp(min=-9) for x in function(*args)])

    def acceptance(self, batch: int = 4) -> Iterator[Case]:
        tree, about = self.tree(batch, self.nodes), f"{batch} x {self.nodes}"
        choices, remaining_tokens = (self.randn(batch, self.nodes) > 0).long(), 2 * self.arange(batch) + 1
        args = (
            tree.tokens,
            tree.parents,
            tree.depths,
            choices,
            self.full((batch, 1), -1),
            remaining_tokens,
            tree.max_depth,
        )
        yield Case(longest_path, about, args)
        yield Case(pack_paths, about, accepted := longest_path(*args))
        cache = self.randn(self.config.num_hidden_layers, 3 * batch, PAGE_SIZE, self.kv_heads, self.width)
        where = self.arange(3 * batch).view(batch, 3), self.full((batch,), PAGE_SIZE - 2), *pack_paths(*accepted)
        yield Case(slots_after, about, (where[0], PAGE_SIZE, where[1], 1, 5))
        yield Case(move_kv, about, (cache, *where))

    def training(self) -> Iterator[Case]:
        rows, vocabulary = self.context // 2, self.config.vocab_size // 4
        states = [self.randn(heads, rows, self.width) for heads in (self.heads, self.kv_heads, self.kv_heads)]
        spans = VarlenMetadata.causal([rows // 4, rows - rows // 4], states[0].device)
        yield Case(
            varlen_attention, f"{rows} rows, and backward", (*states, spans, AttentionOptions(0.1)), _with_gradients
        )
        teacher = 3 * self.randn(rows + 1, vocabulary)
        lesson = TeacherTargets(self.arange(rows + 1) % vocabulary, teacher, teacher.float().logsumexp(1))
        logits = teacher[:rows] + self.randn(2, rows, vocabulary)
        args = logits, self.full((2, rows), 1.0), lesson, 1, Terms(1, 1, 0, 0, 0)
        yield Case(distil, f"2 x {rows} x {vocabulary}", args)


@torch.enable_grad()
def _with_gradients(function: Any, args: tuple) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in args[:3]]
    out = function(*leaves, *args[3:])
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())
