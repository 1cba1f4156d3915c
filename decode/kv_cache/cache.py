"""Holds the paged KV cache. One page table serves both the target's layers and the drafter's."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, NamedTuple

import torch
from pydantic import SkipValidation
from torch import Tensor

from decode.constants import KV_CACHE_DTYPES
from decode.core.host_memory import host_memory
from decode.kv_cache.layout import KVLayer
from decode.kv_cache.page_pool import PagePool
from decode.kv_cache.recurrent_store import RecurrentStore
from spec_common.errors import InputError, require
from spec_common.typed_config import Positive, Range, config
from spec_kernels import AttentionMetadata, AttentionOptions, huge_pages, move_kv, tree_attention


@config
class KvCacheConfig:
    """Sizes the KV cache. It takes the smaller of the two limits, and never more than a full batch can use."""

    # On a GPU this is a share of what the weights, the graphs and the largest step leave. On a CPU it is a share of
    # `host_memory()`, and only the pages in use are resident.
    free_gpu_memory_fraction: Annotated[float, Range(gt=0, lt=1)] = 0.9
    max_tokens: Positive[int] | Positive[float] | None = None  # A fraction is rounded down.
    tokens_per_block: Positive[int] = 32
    enable_block_reuse: SkipValidation[bool] = True  # whether prefix caching is on
    dtype: str = "auto"  # "auto" is the model's. On a CPU, "bfloat16" halves the cache, and can change the text.

    def __post_init__(self) -> None:
        require(
            self.dtype in KV_CACHE_DTYPES,
            f"The KV cache's dtype is {self.dtype!r}, which is not supported. Use 'auto' or 'bfloat16'.",
        )

    def dtype_for(self, model_dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """Returns the dtype of the cache for a model, or refuses one that its attention kernel cannot read."""
        if self.dtype == "auto":
            return model_dtype
        require(
            model_dtype == torch.bfloat16 or (model_dtype == torch.float32 and device.type == "cpu"),
            f"A bfloat16 KV cache needs a model in bfloat16, or in float32 on a CPU, and this one is in {model_dtype} "
            f"on {device}. Use 'auto' for the KV cache's dtype.",
        )
        return torch.bfloat16

    def pages(self, models: Sequence[Sequence[KVLayer]], dtype: torch.dtype, max_pages: int) -> int:
        """Returns how many pages to allocate. A page has a part on every device, so the fullest device decides."""
        token_bytes: Counter[torch.device] = Counter()
        for layer in chain(*models):
            token_bytes[layer.device] += layer.elements_per_token * dtype.itemsize
        limits = [self._tokens_that_fit(device, size) for device, size in token_bytes.items() if size]
        if self.max_tokens:
            limits.append(int(self.max_tokens))
        return min([max_pages, *(tokens // self.tokens_per_block for tokens in limits)])

    def _tokens_that_fit(self, device: torch.device, token_bytes: int) -> int:
        room = int(free_bytes(device) * self.free_gpu_memory_fraction)
        page_bytes = token_bytes * self.tokens_per_block
        if room < page_bytes:
            limited_by = host_memory().limited_by if device.type == "cpu" else None
            remedy = f"Raise {limited_by}" if limited_by else "Free some memory"
            raise InputError(
                f"There is no room for a KV cache on {device}: it may take {room:,} bytes, and one page takes "
                f"{page_bytes:,}. {remedy}, raise free_gpu_memory_fraction, or choose a smaller model."
            )
        return room // token_bytes


def free_bytes(device: torch.device) -> int:
    """Returns a device's free memory. What torch keeps from earlier work does not count, as that work will recur."""
    if device.type != "cuda":
        return host_memory().free_bytes
    return torch.cuda.mem_get_info(device)[0]


class LayerPages(NamedTuple):
    """Holds views of one layer's cache. They are made once, or a step would spend a hundred operations on them."""

    layer: KVLayer
    keys: Tensor  # [pages, page_size, Hkv, E]
    values: Tensor
    key_slots: Tensor  # [pages * page_size, Hkv, E]
    value_slots: Tensor


class KVStore:
    """Holds one model's keys and values: two tensors [L, pages, page_size, Hkv, E] for each run of equal layers.

    The layers of a run need not be neighbours.
    """

    def __init__(self, layers: Sequence[KVLayer], pages: int, page_size: int, dtype: torch.dtype) -> None:
        self.recurrent: RecurrentStore | None = None  # The owner sets it for a hybrid model.
        self.runs: list[tuple[Tensor, Tensor]] = []
        unused = {}
        for layer, count in Counter(layer for layer in layers if layer.shared_from is None).items():
            size = (count, pages, page_size, layer.heads)
            keys = _allocate((*size, layer.key_width), dtype, layer.device)
            values = _allocate((*size, layer.value_width), dtype, layer.device)
            self.runs.append((keys, values))
            unused[layer] = zip(keys, values, strict=True)
        self.layers: list[LayerPages] = []
        for layer in layers:
            if layer.shared_from is None:
                keys, values = next(unused[layer])
                self.layers.append(LayerPages(layer, keys, values, keys.flatten(0, 1), values.flatten(0, 1)))
            else:
                self.layers.append(self.layers[layer.shared_from]._replace(layer=layer))

    @property
    def pages_by_layer(self) -> list[tuple[Tensor, Tensor]]:
        """Returns each layer's keys and values, [pages, page_size, Hkv, E]."""
        return [(pages.keys, pages.values) for pages in self.layers]

    def move(self, page_table: Tensor, context: Tensor, starts: Tensor, offsets: Tensor) -> None:
        """Moves the entries of each accepted path to the positions right after its context."""
        for keys, values in self.runs:
            indices = [tensor.to(keys.device) for tensor in (page_table, context, starts, offsets)]
            move_kv(keys, *indices)
            move_kv(values, *indices)

    def copy_pages(self, sources: Tensor, destinations: Tensor) -> None:
        for run in self.runs:
            for pages in run:
                pages.index_copy_(1, destinations.to(pages.device), pages.index_select(1, sources.to(pages.device)))


class CachedAttention:
    """Serves as the attention function of one forward pass. Each call writes and reads the store's next layer."""

    def __init__(self, store: KVStore, metadata: AttentionMetadata) -> None:
        self.layers = iter(store.layers)
        self.metadata = metadata
        self.device = metadata.context_lens.device

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        """Takes [B, H, N, E] and returns [B, N, H, Ev], where the B * N tokens are the rows of the pass."""
        self.store(keys, values)
        out = tree_attention(queries.transpose(1, 2).flatten(0, 1), *self.pages, self.metadata, options)
        return out.unflatten(0, (len(queries), -1))

    def store(self, keys: Tensor, values: Tensor) -> None:
        """Moves on to the next layer, and writes the new tokens' keys and values into it, unless it shares them."""
        layer, key_pages, value_pages, key_slots, value_slots = next(self.layers)
        device = key_pages.device
        if device != self.device:  # The layers are placed in order, so this happens once for each device.
            self.device = device
            self.metadata = self.metadata.to(device)
        self.pages = key_pages, value_pages
        if layer.shared_from is not None:
            return
        key_slots.index_copy_(0, self.metadata.slots, keys.transpose(1, 2).flatten(0, 1).to(key_slots.dtype))
        value_slots.index_copy_(0, self.metadata.slots, values.transpose(1, 2).flatten(0, 1).to(value_slots.dtype))

    def next_pages(self) -> tuple[Tensor, Tensor]:
        """Returns the next layer's key and value pages, for a fused layer that writes and reads them itself."""
        return next(self.layers)[1:3]


class PagedCache:
    """Holds one `KVStore` for each model, and the pool that hands out their common page numbers."""

    def __init__(
        self,
        models: Sequence[Sequence[KVLayer]],
        pages: int,
        page_size: int,
        dtype: torch.dtype,
        max_idle_pages: int | None = None,
    ) -> None:
        self.stores = [KVStore(layers, pages + 1, page_size, dtype) for layers in models]
        self.page_size = page_size
        self.pool = PagePool(pages, max_idle_pages)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


def _allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The reference attention multiplies whole pages before it masks them, and stray values could overflow there."""
    if device == torch.device("cpu"):
        return huge_pages.zeros(shape, dtype)
    return torch.zeros(*shape, dtype=dtype, device=device)
