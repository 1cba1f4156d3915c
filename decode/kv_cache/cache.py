"""Holds the paged KV cache. One page table serves both the target's layers and the drafter's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Annotated, NamedTuple

import torch
from pydantic import SkipValidation
from torch import Tensor

from decode.constants import KV_CACHE_DTYPES
from decode.core.host_memory import host_memory
from decode.kv_cache.layout import KVLayer, WindowSize
from decode.kv_cache.page_pool import SPARE_PAGE, PagePool
from decode.kv_cache.recurrent_store import RecurrentStore
from spec_common.errors import InputError, require
from spec_common.typed_config import Positive, Range, config
from spec_kernels import AttentionMetadata, AttentionOptions, huge_pages, move_kv, tree_attention
from spec_kernels.inference.attention.cache_dtype import FP8, to_cache


@config
class KvCacheConfig:
    """Sizes the KV cache. It takes the smaller of the two limits, and never more than a full batch can use."""

    # On a GPU this is a share of what the weights, the graphs and the largest step leave. On a CPU it is a share of
    # `host_memory()`, and only the pages in use are resident.
    free_gpu_memory_fraction: Annotated[float, Range(gt=0, lt=1)] = 0.9
    max_tokens: Positive[int] | Positive[float] | None = None  # A fraction is rounded down.
    tokens_per_block: Positive[int] = 32
    enable_block_reuse: SkipValidation[bool] = True  # whether prefix caching is on
    dtype: str = "auto"  # "auto" is the model's. "fp8", and on a CPU "bfloat16", are smaller, and can change the text.

    def __post_init__(self) -> None:
        require(
            self.dtype in KV_CACHE_DTYPES,
            f"The KV cache's dtype is {self.dtype!r}, which is not supported. Use 'auto', 'bfloat16' or 'fp8'.",
        )

    @property
    def target_dtype(self) -> torch.dtype | None:
        """Returns the dtype of the target's own entries, if they are narrower than the rest of the cache.

        The rest is a drafter's entries, and the hidden states that are kept for it, whose outliers FP8 cannot hold.
        """
        return FP8 if self.dtype == "fp8" else None

    def dtype_for(self, model_dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """Returns the dtype of the cache for a model, or refuses one that its attention kernel cannot read."""
        if self.dtype != "bfloat16":
            return model_dtype
        require(
            model_dtype == torch.bfloat16 or (model_dtype == torch.float32 and device.type == "cpu"),
            f"A bfloat16 KV cache needs a model in bfloat16, or in float32 on a CPU, and this one is in {model_dtype} "
            f"on {device}. Use 'auto' for the KV cache's dtype.",
        )
        return torch.bfloat16

    def pages(
        self,
        models: Sequence[Sequence[KVLayer]],
        dtype: torch.dtype,
        max_pages: int,
        window_size: WindowSize | None = None,  # of the first model
    ) -> int:
        """Returns how many pages to allocate. A page has a part on every device, so the fullest device decides."""
        first_dtype = self.target_dtype or dtype
        page_bytes = self._page_bytes(models[0], first_dtype) + self._page_bytes(chain(*models[1:]), dtype)
        windowed_bytes = self._page_bytes((layer for layer in models[0] if layer.window), first_dtype)
        limits = [max_pages]
        if self.max_tokens:
            limits.append(int(self.max_tokens) // self.tokens_per_block)
        for device, size in page_bytes.items():
            room = self._room(device, size)
            if not window_size or room // size <= window_size.pages:
                limits.append(room // size)
            elif size > windowed_bytes[device]:  # The windowed layers have all they need, so the others get the rest.
                limits.append((room - window_size.pages * windowed_bytes[device]) // (size - windowed_bytes[device]))
        return min(limits)

    def _page_bytes(self, layers: Iterable[KVLayer], dtype: torch.dtype) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for layer in layers:
            sizes[layer.device] += layer.elements_per_token * dtype.itemsize * self.tokens_per_block
        return +sizes  # A device may hold only layers that share.

    def _room(self, device: torch.device, page_bytes: int) -> int:
        """Returns the bytes that the cache may take on a device, which must be enough for one page."""
        room = int(free_bytes(device) * self.free_gpu_memory_fraction)
        if room < page_bytes:
            limited_by = host_memory().limited_by if device.type == "cpu" else None
            remedy = f"Raise {limited_by}" if limited_by else "Free some memory"
            raise InputError(
                f"There is no room for a KV cache on {device}: it may take {room:,} bytes, and one page takes "
                f"{page_bytes:,}. {remedy}, raise free_gpu_memory_fraction, or choose a smaller model."
            )
        return room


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

    def __init__(
        self, layers: Sequence[KVLayer], pages: int, page_size: int, dtype: torch.dtype, window_pages: int | None = None
    ) -> None:
        """With `window_pages`, the sliding-window layers have only that many, and find them through `window_table`."""
        # [pages]: the page of the windowed layers that serves each page. It is stale for those behind every window.
        self.window_table: Tensor | None = None
        if window_pages:
            self.window_table = torch.full((pages,), SPARE_PAGE, device=layers[0].device)
        self._has_window_pages: list[bool] = []  # for each run
        self.recurrent: RecurrentStore | None = None  # The owner sets it for a hybrid model.
        self.runs: list[tuple[Tensor, Tensor]] = []
        unused = {}
        for layer, count in Counter(layer for layer in layers if layer.shared_from is None).items():
            self._has_window_pages.append(bool(window_pages and layer.window))
            size = (count, (layer.window and window_pages) or pages, page_size, layer.heads)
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
        for (keys, values), has_window_pages in zip(self.runs, self._has_window_pages, strict=True):
            indices = [tensor.to(keys.device) for tensor in (page_table, context, starts, offsets)]
            if has_window_pages and self.window_table is not None:
                indices[0] = self.window_table.to(keys.device)[indices[0]]
            move_kv(keys, *indices)
            move_kv(values, *indices)

    def copy_pages(self, sources: Tensor, destinations: Tensor, window_pages: bool = False) -> None:
        """Copies either among the window pages, or in all the other layers."""
        for run, has_window_pages in zip(self.runs, self._has_window_pages, strict=True):
            for pages in run if has_window_pages == window_pages else ():
                pages.index_copy_(1, destinations.to(pages.device), pages.index_select(1, sources.to(pages.device)))


class CachedAttention:
    """Serves as the attention function of one forward pass. Each call writes and reads the store's next layer."""

    def __init__(self, store: KVStore, metadata: AttentionMetadata) -> None:
        self.layers = iter(store.layers)
        self.window_table = store.window_table
        self.metadata = metadata
        self.device = metadata.context_lens.device

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        """Takes [B, H, N, E] and returns [B, N, H, Ev], where the B * N tokens are the rows of the pass."""
        self.store(keys, values)
        out = tree_attention(queries.transpose(1, 2).flatten(0, 1), *self.pages, self.layer_metadata, options)
        return out.unflatten(0, (len(queries), -1))

    def store(self, keys: Tensor, values: Tensor) -> None:
        """Moves on to the next layer, and writes the new tokens' keys and values into it, unless it shares them."""
        layer, key_pages, value_pages, key_slots, value_slots = next(self.layers)
        device = key_pages.device
        if device != self.device:  # The layers are placed in order, so this happens once for each device.
            self.device = device
            self.metadata = self.metadata.to(device)
        self.pages = key_pages, value_pages
        self.layer_metadata = self.metadata.through(self.window_table) if layer.window else self.metadata
        if layer.shared_from is not None:
            return
        slots = self.layer_metadata.slots
        key_slots.index_copy_(0, slots, to_cache(keys.transpose(1, 2).flatten(0, 1), key_slots.dtype))
        value_slots.index_copy_(0, slots, to_cache(values.transpose(1, 2).flatten(0, 1), value_slots.dtype))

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
        window_size: WindowSize | None = None,  # of the first model
        first_dtype: torch.dtype | None = None,  # of the first model, if it is not `dtype`
    ) -> None:
        # Where the windowed layers would need every page anyway, they use the same page numbers as the others.
        self.window_size = window_size if window_size and window_size.pages < pages else None
        window_pages = self.window_size.pages + 1 if self.window_size else None
        self.stores = [
            KVStore(layers, pages + 1, page_size, first_dtype or dtype, window_pages) for layers in models[:1]
        ]
        self.stores += [KVStore(layers, pages + 1, page_size, dtype) for layers in models[1:]]
        self.page_size = page_size
        self.pool = PagePool(pages, max_idle_pages)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


def _allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The reference attention multiplies whole pages before it masks them, and stray values could overflow there."""
    if device == torch.device("cpu"):
        return huge_pages.zeros(shape, dtype)
    return torch.zeros(*shape, dtype=dtype, device=device)
