"""Holds what the forward and backward kernels of variable-length attention share.

A program serves one KV head. The *rows* of its products are that head's queries, token by token and then head by
head. So a tile of keys is loaded once for the whole group, and a tile of rows covers few chains, with similar spans.

A row sees the keys `first` to `last`, and neither decreases from one row to the next. The chains' own keys, laid end
to end, are a second sequence with spans of that kind, so the same loops serve both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)
# Lengths change with every batch, and with them the alignment of any slice of the spans.
JIT_OPTIONS = {"do_not_specialize": ["row_count", "own_count"], "do_not_specialize_on_alignment": ["starts", "anchors"]}
# This gives (rows, keys, warps, stages) by kernel and head width, for an A100 and then for an H100, whose tensor cores
# read shared memory and so leave registers for larger tiles. They were chosen to compile without spills, not timed.
TILES = {
    "attend_spans": {
        64: [(128, 64, 8, 3), (128, 64, 4, 3)],
        128: [(128, 32, 8, 4), (128, 64, 8, 3)],
        256: [(64, 32, 8, 3), (128, 32, 8, 3)],
    },
    "grad_by_rows": {
        64: [(128, 64, 8, 3), (128, 64, 8, 3)],
        128: [(64, 32, 4, 3), (128, 64, 8, 3)],
        256: [(32, 32, 8, 3), (64, 32, 8, 3)],
    },
    "grad_by_keys": {
        64: [(64, 128, 8, 3), (64, 128, 8, 3)],
        128: [(32, 64, 4, 3), (64, 128, 8, 3)],
        256: [(32, 32, 8, 3), (32, 32, 8, 3)],
    },
}
SMALLEST_TILES = 32, 32, 8, 1  # for fp32, whose products are unrolled in registers


@triton.jit
def load_tile(base: tl.tensor, offsets: tl.tensor, in_bounds: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads the vectors at `offsets`, padded with zeros to a width that `tl.dot` takes."""
    dims = tl.arange(0, padded_width(WIDTH))[None, :]
    return tl.load(base + offsets[:, None] + dims, in_bounds[:, None] & (dims < WIDTH), 0.0)


@triton.jit
def load_run(base: tl.tensor, stride: int, start: int, end: int, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads `COUNT` consecutive vectors. `start` moves only the base, so that a loop computes the offsets once."""
    steps = tl.arange(0, COUNT)
    return load_tile(base + tl.cast(start, tl.int64) * stride, steps.to(tl.int64) * stride, steps < end - start, WIDTH)


@triton.jit
def store_tile(base: tl.tensor, offsets: tl.tensor, in_bounds: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    dims = tl.arange(0, padded_width(WIDTH))[None, :]
    tl.store(base + offsets[:, None] + dims, tile, in_bounds[:, None] & (dims < WIDTH))


@triton.jit
def tokens_and_heads(rows: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's token and head, in int64 because strides multiply them."""
    rows = rows.to(tl.uint32)  # cheaper to divide
    return (rows // GROUP).to(tl.int64), kv_head * GROUP + (rows % GROUP).to(tl.int64)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor = None) -> tl.tensor:
    # "ieee" keeps fp32 inputs out of tf32; half-precision inputs use tensor cores all the same.
    return tl.dot(a.to(b.dtype), b, accumulator, input_precision="ieee")


@triton.jit
def span_bias(entries: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Returns the mask as a bias to add to the scores. Only tiles on the edge of a span need it.

    The scores themselves must not pass through that branch: Triton would not see that they feed the next product, and
    on an A100 would move them through shared memory.
    """
    # The difference is unsigned, so that one comparison checks both ends.
    return tl.where((entries - first).to(tl.uint32) < (last + 1 - first).to(tl.uint32), 0.0, float("-inf"))


@triton.constexpr_function
def padded_width(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def strides(*tensors: Tensor | None) -> list[int]:
    """Returns the head stride and the token stride of each tensor, in one flat list."""
    result: list[int] = []
    for tensor in tensors:
        result += (0, 0) if tensor is None else tensor.stride()[:2]
    assert max(result) < 2**31, "offsets are int64, but strides are passed as int32"
    return result


def shape_constants(queries: Tensor, values: Tensor, chains: int) -> dict[str, int]:
    heads, tokens, key_width = queries.shape
    kv_heads, _, value_width = values.shape
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "CHAIN_ROWS": heads // kv_heads * (tokens // chains),
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": value_width,
    }


def is_hopper(device: torch.device) -> bool:
    # A fake tensor can be on a GPU that the machine lacks.
    return device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] == 9


def tile_config(kernel: str, queries: Tensor, values: Tensor) -> dict[str, int]:
    """Returns the tile sizes and launch options of the named kernel, for this dtype, head width and GPU."""
    width = padded_width(max(queries.shape[2], values.shape[2]))
    if queries.element_size() > 2 or width > 256:
        rows, keys, warps, stages = SMALLEST_TILES
    else:
        rows, keys, warps, stages = TILES[kernel][max(width, 64)][is_hopper(queries.device)]
    return {"BLOCK_ROWS": rows, "BLOCK_KEYS": keys, "num_warps": warps, "num_stages": stages}
