"""The paged KV cache. One table of pages serves the target's layers and the heads'."""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from heads.base import KVShape
from heads.errors import require, require_positive
from spec_kernels import Layout, move_kv, tree_attention

# No request owns this page. It pads page tables, and takes what padding rows write.
SPARE_PAGE = 0


@dataclass
class KvCacheConfig:
    """The cache takes the smaller of the two limits, and never more than a full batch can use."""

    free_gpu_memory_fraction: float = 0.9  # on a CPU, of the free RAM; only pages in use are resident
    max_tokens: int | None = None
    tokens_per_block: int = 32

    def __post_init__(self) -> None:
        require_positive(self, "free_gpu_memory_fraction", "max_tokens", "tokens_per_block")
        require(
            self.free_gpu_memory_fraction < 1,
            f"free_gpu_memory_fraction is {self.free_gpu_memory_fraction}. Set it below 1: a step needs room.",
        )

    def pages(self, token_bytes: int, most_pages: int, device: torch.device) -> int:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(device)[0]
        else:
            free = psutil.virtual_memory().available
        tokens = int(free * self.free_gpu_memory_fraction) // max(token_bytes, 1)
        return min(most_pages, min(tokens, self.max_tokens or tokens) // self.tokens_per_block)


class KVStore:
    """The keys and values of one model, each [L, pages, page_size, Hkv, E]."""

    def __init__(self, shape: KVShape, pages: int, page_size: int, like: Tensor) -> None:
        size = (shape.layers, pages, page_size, shape.heads)
        self.keys = like.new_empty(*size, shape.key_width)
        self.values = like.new_empty(*size, shape.value_width)
        # Views made once: a step would otherwise spend a hundred small operations on them.
        self.layers = [(k, v, k.flatten(0, 1), v.flatten(0, 1)) for k, v in zip(self.keys, self.values, strict=True)]

    def move(self, page_table: Tensor, context: Tensor, starts: Tensor, offsets: Tensor) -> None:
        for cache in (self.keys, self.values):
            move_kv(cache, page_table, context, starts, offsets)


class CachedAttention:
    """The attention function of one forward pass: each call writes and reads the store's next layer."""

    def __init__(self, store: KVStore, layout: Layout) -> None:
        self.layers, self.layout = iter(store.layers), layout

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        self.store(keys, values)
        return tree_attention(queries, *self.pages, self.layout, scale, window, softcap)

    def store(self, keys: Tensor, values: Tensor) -> None:
        key_pages, value_pages, key_slots, value_slots = next(self.layers)
        self.pages = key_pages, value_pages
        key_slots.index_copy_(0, self.layout.slots, keys.transpose(1, 2).flatten(0, 1))
        value_slots.index_copy_(0, self.layout.slots, values.transpose(1, 2).flatten(0, 1))


class PagedCache:
    def __init__(self, shapes: Sequence[KVShape], pages: int, page_size: int, like: Tensor) -> None:
        """One store for each shape, with the dtype and device of `like`."""
        self.capacity, self.page_size = pages, page_size
        self.stores = [KVStore(shape, pages + 1, page_size, like) for shape in shapes]
        self.free_pages = list(range(pages, SPARE_PAGE, -1))
        self._clear([SPARE_PAGE])

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, count: int) -> list[int]:
        pages = [self.free_pages.pop() for _ in range(count)]
        self._clear(pages)
        return pages

    def give_back(self, pages: list[int]) -> None:
        self.free_pages.extend(reversed(pages))

    def _clear(self, pages: list[int]) -> None:
        # The twin reads whole pages and gives unused entries a weight of 0, which a stray NaN would survive.
        index = torch.tensor(pages, device=self.stores[0].keys.device)
        for store in self.stores:
            store.keys.index_fill_(1, index, 0)
            store.values.index_fill_(1, index, 0)
