"""Makes arguments for every operation that has a kernel, at a model's shapes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.core.tree import Tree
from decode.eval.selftest.recurrent_cases import recurrent_calls
from spec_kernels import (
    AttentionMetadata,
    AttentionOptions,
    Noise,
    argmax,
    filter_logits,
    gumbel_argmax,
    longest_path,
    move_kv,
    pack_paths,
    top_drafts,
    tree_attention,
    typical_floor,
)
from spec_kernels.inference.attention.cache_dtype import FP8, to_cache
from spec_kernels.inference.attention.metadata import locate_rows
from spec_kernels.inference.layers.norm_rope_silu import fused_add_rms_norm, rope_and_cache, silu_and_mul
from spec_kernels.inference.tree.budget import likeliest_first, share_budget
from spec_kernels.inference.tree.tree_ops import best_nodes, mark_ancestors, merge_trees, rank_nodes
from spec_kernels.training.distill_loss import TeacherTargets, Terms, distil
from spec_kernels.training.varlen_attention import VarlenMetadata, varlen_attention

PAGE_SIZE = 32


@dataclass
class Case:
    """Holds one call of an operation, to be made with both its kernel and its reference implementation."""

    operation: Any
    description: str
    args: tuple
    # This calls an implementation on the arguments, and returns the tensors that are compared.
    results: Callable[[Any, tuple], Any] = lambda function, args: function(*args)
    sdpa: Callable[[], object] | None = None  # torch's attention at the same size, as a baseline
    bytes_moved: int | None = None  # set for operations that are bound by memory bandwidth


class Cases:
    """Iterates over the cases of all operations, with random inputs at the shapes of `config`."""

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self.randn = partial(torch.randn, device=device, dtype=dtype)
        self.full = partial(torch.full, device=device)
        self.arange = partial(torch.arange, device=device)
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.width = config.head_dim
        # Rows and contexts are in proportion to the model.
        self.nodes = min(48, config.hidden_size // 8)
        self.context = config.hidden_size

    def __iter__(self) -> Iterator[Case]:
        for batch, nodes in [(1, 1), (1, self.nodes), (4, self.nodes)]:
            yield self.attention(batch, nodes, self.context, causal=False)
        yield self.attention(1, self.context // 2, 0, causal=True)
        yield self.attention(1, 1, self.context, causal=False, is_fp8=True)
        yield from self.norm_rope_silu()
        yield from self.sampling()
        yield from self.trees()
        yield from self.acceptance()
        yield from (Case(*call) for call in recurrent_calls(self.heads, self.width, self.nodes, self.randn))
        yield from self.training()

    def tree(self, batch: int, nodes: int) -> Tree:
        """Makes binary trees, in which a node's token tells whether it is the left or the right child."""
        index = self.arange(nodes).repeat(batch, 1)
        depths = (index + 1.5).log2().long()
        return Tree(index % 2, (index - 1).clamp(min=0) // 2, depths, -depths.float(), nodes.bit_length() - 1)

    def attention(self, batch: int, nodes: int, context: int, causal: bool, is_fp8: bool = False) -> Case:
        pages = (context + nodes) // PAGE_SIZE + 1
        tree = self.tree(batch, nodes)
        keys, values = self.randn(2, batch * pages, PAGE_SIZE, self.kv_heads, self.width)
        page_table = self.randn(batch * pages).argsort().view(batch, pages)
        positions = context + (self.arange(nodes).repeat(batch, 1) if causal else tree.depths)
        metadata = AttentionMetadata.uniform(
            page_table, PAGE_SIZE, self.full((batch,), context), positions, None if causal else tree.ancestors
        )
        queries = self.randn(batch, self.heads, nodes, self.width)
        # SDPA gets its best case: keys in one piece, and no mask for the tree.
        contiguous_kv = [
            tensor[page_table].flatten(1, 2)[:, : context + nodes].transpose(1, 2).contiguous()
            for tensor in (keys, values)
        ]
        sdpa = partial(
            F.scaled_dot_product_attention,
            queries,
            contiguous_kv[0],
            contiguous_kv[1],
            is_causal=causal,
            enable_gqa=True,
        )
        description = f"a prompt of {nodes}" if causal else f"{batch} x {nodes} after {context}"
        if is_fp8:
            description += ", FP8 cache"
            keys, values = to_cache(keys, FP8), to_cache(values, FP8)
        bytes_moved = None if causal else 2 * contiguous_kv[0].numel() * keys.itemsize
        args = queries.transpose(1, 2).flatten(0, 1), keys, values, metadata, AttentionOptions(self.width**-0.5)
        return Case(tree_attention, description, args, sdpa=sdpa, bytes_moved=bytes_moved)

    def norm_rope_silu(self) -> Iterator[Case]:
        rows = self.nodes
        hidden = self.config.hidden_size
        description = f"{self.nodes} rows"
        yield Case(fused_add_rms_norm, description, (*self.randn(2, rows, hidden), self.randn(hidden), 1e-5))
        yield Case(silu_and_mul, description, (self.randn(rows, 2 * self.config.intermediate_size),))
        qkv = self.randn(rows, self.heads + 2 * self.kv_heads, self.width)
        angles = self.randn(rows, self.width // 2)
        cos = angles.cos().repeat(1, 2)
        sin = angles.sin().repeat(1, 2)
        cache = self.randn(2, 2 * rows, *qkv.shape[1:])
        slots = [half[:, : self.kv_heads].contiguous() for half in cache]
        args = qkv, cos, sin, *slots, 2 * self.arange(rows), self.randn(2, self.width), 1e-5
        yield Case(rope_and_cache, description, args, lambda function, args: (function(*args), args[3:5]))
        # With no rotation and no norm, the kernel and the reference round the same numbers, and must give equal bits.
        fp8_slots = [to_cache(half, FP8) for half in slots]
        args = 100 * qkv, torch.ones_like(cos), torch.zeros_like(sin), *fp8_slots, 2 * self.arange(rows), None, 1e-5
        yield Case(
            rope_and_cache, f"{description}, FP8 cache", args, lambda function, args: (function(*args), args[3:5])
        )

    def sampling(self) -> Iterator[Case]:
        rows = self.nodes
        vocab_size = self.config.vocab_size
        logits = 3 * self.randn(rows, vocab_size)
        temperatures = self.full((rows,), 0.8)
        seeds = self.arange(rows)
        logits_case = partial(Case, description=f"{rows} x {vocab_size}", bytes_moved=logits.nbytes)
        yield logits_case(argmax, args=(logits,))
        yield logits_case(gumbel_argmax, args=(logits, temperatures, seeds, seeds))
        yield logits_case(typical_floor, args=(logits, temperatures, 0.09, 0.3))
        filters = temperatures, torch.where(seeds % 2 == 0, 50, vocab_size), temperatures, temperatures / 1000
        # The softmax makes -inf comparable. The copy gives every timed call the same work.
        yield logits_case(
            filter_logits,
            args=(logits, *filters),
            results=lambda function, args: function(args[0].clone(), *args[1:]).softmax(1),
        )
        noise = Noise(temperatures[:1], seeds[:1], seeds[:1], self.arange(vocab_size))
        # Only the logprobs are compared, because tokens may tie.
        yield logits_case(top_drafts, args=(logits[None], 8, noise), results=lambda function, args: function(*args)[0])

    def trees(self, batch: int = 4) -> Iterator[Case]:
        tree = self.tree(batch, self.nodes)
        description = f"{batch} x {self.nodes}"
        yield Case(mark_ancestors, description, (tree.parents, tree.max_depth))
        yield Case(rank_nodes, description, (tree.cum_logprobs,))
        yield Case(best_nodes, description, (*tree.nodes, self.nodes // 2))
        counts = torch.full_like(tree.tokens[:, 0], self.nodes // 2)
        yield Case(likeliest_first, description, (*tree.nodes, counts, self.nodes // 2))
        costs = 0.2 * torch.arange(batch * self.nodes, device=counts.device)
        yield Case(share_budget, description, (tree.cum_logprobs, -costs[:batch], costs, len(costs) - 1))
        args = *tree.nodes, self.tree(batch, 3).nodes, tree.max_depth
        # The clamp makes the -inf of padding nodes comparable.
        yield Case(
            merge_trees, description, args, lambda function, args: [tensor.clamp(min=-9) for tensor in function(*args)]
        )

    def acceptance(self, batch: int = 4) -> Iterator[Case]:
        tree = self.tree(batch, self.nodes)
        description = f"{batch} x {self.nodes}"
        choices = (self.randn(batch, self.nodes) > 0).long()
        remaining_tokens = 2 * self.arange(batch) + 1
        args = (
            tree.tokens,
            tree.parents,
            tree.depths,
            choices,
            self.full((batch, 1), -1),
            remaining_tokens,
            tree.max_depth,
        )
        yield Case(longest_path, description, args)
        accepted = longest_path(*args)
        yield Case(pack_paths, description, accepted)
        cache = self.randn(self.config.num_hidden_layers, 3 * batch, PAGE_SIZE, self.kv_heads, self.width)
        page_table = self.arange(3 * batch).view(batch, 3)
        context_lens = self.full((batch,), PAGE_SIZE - 2)  # so that the paths cross into a second page
        query_starts = self.arange(batch + 1) ** 2
        yield Case(locate_rows, description, (page_table, PAGE_SIZE, context_lens, query_starts, 1, batch**2 + 2))
        yield Case(move_kv, description, (cache, page_table, context_lens, *pack_paths(*accepted)))

    def training(self) -> Iterator[Case]:
        rows = self.context // 2
        vocab_size = self.config.vocab_size // 4
        states = [self.randn(heads, rows, self.width) for heads in (self.heads, self.kv_heads, self.kv_heads)]
        metadata = VarlenMetadata.causal([rows // 4, rows - rows // 4], states[0].device)
        yield Case(
            varlen_attention, f"{rows} rows, and backward", (*states, metadata, AttentionOptions(0.1)), _with_gradients
        )
        teacher = 3 * self.randn(rows + 1, vocab_size)
        targets = TeacherTargets(self.arange(rows + 1) % vocab_size, teacher, teacher.float().logsumexp(1))
        logits = teacher[:rows] + self.randn(2, rows, vocab_size)
        args = logits, self.full((2, rows), 1.0), targets, 1, Terms(1, 1, 0, 0, 0)
        yield Case(distil, f"2 x {rows} x {vocab_size}", args)


@torch.enable_grad()
def _with_gradients(function: Any, args: tuple) -> tuple[Tensor, ...]:
    leaves = [tensor.detach().requires_grad_() for tensor in args[:3]]
    out = function(*leaves, *args[3:])
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())
