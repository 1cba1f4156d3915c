"""Scans in one program for each run of rows, head and block of the state's columns, which stays in registers.

A run is a sequence of rows in which each is the child of the one before, so a prefill chunk or a chain is one run. A
run that branches off inside a tree first replays its ancestors from the committed state. The runs of a tree thus go
side by side, and no state is written to memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from spec_kernels.dispatch import launch_triton
from spec_kernels.inference.jit_triton import step_kernel
from spec_kernels.inference.recurrent import scan
from spec_kernels.inference.recurrent.metadata import AcceptedPaths, RecurrentMetadata
from spec_kernels.inference.recurrent.scan import ScanRecord, ScanWeights

NUM_GATES = tl.constexpr(scan.NUM_GATES)
L2_NORM_EPS = tl.constexpr(scan.L2_NORM_EPS)
LINKS_PER_LOAD = tl.constexpr(32)
BLOCK_COLUMNS = 32
STATE_ELEMENTS_PER_WARP = 2048


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Takes the series of log(1 + y) for a small y, of which the sum 1 + y would keep only a few bits."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.where(x > 0, x, 0) + tl.where(small < 0.01, series, tl.log(1 + small))


@step_kernel(aligned=["recorded_keys", "recorded_values"])
def record_rows(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    time_steps: tl.tensor,
    betas: tl.tensor,
    rates: tl.tensor,
    time_step_bias: tl.tensor,
    recorded_keys: tl.tensor,
    recorded_values: tl.tensor,
    gates: tl.tensor,
    query_stride: tl.int64,
    key_stride: tl.int64,
    value_stride: tl.int64,
    time_step_stride: tl.int64,
    beta_stride: tl.int64,
    min_time_step: float,
    max_time_step: float,
    IS_DELTA_RULE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    in_key = tl.arange(0, BLOCK_K) < K
    key_dims = head // GROUP * K + tl.arange(0, BLOCK_K)
    key = tl.load(keys + row * key_stride + key_dims, in_key, 0)
    tl.store(recorded_keys + row * (HEADS // GROUP * K) + key_dims, key, in_key & (head % GROUP == 0))
    in_value = tl.arange(0, BLOCK_V) < V
    value_dims = head * V + tl.arange(0, BLOCK_V)
    value = tl.load(values + row * value_stride + value_dims, in_value)
    tl.store(recorded_values + row * HEADS * V + value_dims, value, in_value)

    raw = tl.load(time_steps + row * time_step_stride + head).to(tl.float32) + tl.load(time_step_bias + head)
    time_step = tl.clamp(_softplus(raw), min_time_step, max_time_step, propagate_nan=tl.PropagateNan.ALL)
    decay = tl.exp(tl.load(rates + head) * time_step)
    if IS_DELTA_RULE:
        key = key.to(tl.float32)
        query = tl.load(queries + row * query_stride + key_dims, in_key, 0).to(tl.float32)
        key_scale = tl.rsqrt(tl.sum(key * key) + L2_NORM_EPS)
        write = tl.sigmoid(tl.load(betas + row * beta_stride + head).to(tl.float32)) * key_scale
        erase = write * key_scale * decay
        read = tl.rsqrt((tl.sum(query * query) + L2_NORM_EPS) * K)
    else:
        write = time_step
        erase = 0.0
        read = 1.0
    own_gates = gates + (row * HEADS + head) * NUM_GATES
    tl.store(own_gates, decay)
    tl.store(own_gates + 1, write)
    tl.store(own_gates + 2, erase)
    tl.store(own_gates + 3, read)


@triton.jit
def _advance(
    state: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    dims: tl.tensor,
    columns: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Applies a recorded row to some columns of one head's state."""
    entry = row * HEADS + head
    key = tl.load(keys + entry // GROUP * K + dims, dims < K, 0).to(tl.float32)[:, None]
    value = tl.load(values + entry * V + columns, columns < V, 0).to(tl.float32)
    decay = tl.load(gates + entry * NUM_GATES)
    write = tl.load(gates + entry * NUM_GATES + 1)
    erase = tl.load(gates + entry * NUM_GATES + 2)
    update = write * value - erase * tl.sum(key * state, 0)
    return decay * state + key * update[None, :]


@triton.jit
def _depth(parents: tl.tensor, row: tl.tensor) -> tl.tensor:
    depth = 0
    above = tl.load(parents + row)
    while above >= 0:
        depth += 1
        above = tl.load(parents + above)
    return depth


@triton.jit
def _end_of_run(parents: tl.tensor, first_row: tl.tensor, num_rows: int) -> tl.tensor:
    """Returns the first later row that is not the child of the row before it."""
    end = first_row + 1
    length = tl.full((), LINKS_PER_LOAD, tl.int32)
    while length == LINKS_PER_LOAD:
        offsets = tl.arange(0, LINKS_PER_LOAD)
        rows = end + offsets
        is_linked = tl.load(parents + rows, rows < num_rows, -1) == rows - 1
        length = tl.min(tl.where(is_linked, LINKS_PER_LOAD, offsets))
        end += length
    return end


@step_kernel(aligned=["keys", "values", "states", "out"])
def scan_runs(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    skip: tl.tensor,
    parents: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    query_stride: tl.int64,
    num_rows: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    first_row = tl.program_id(0).to(tl.int64)
    parent = tl.load(parents + first_row)
    if (parent >= 0) & (parent == first_row - 1):  # The row is inside another program's run.
        return
    head = tl.program_id(1)
    dims = tl.arange(0, BLOCK_K)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    slot = tl.load(slots + first_row)
    inside = (dims < K)[:, None] & (columns < V)[None, :]
    state = tl.load(states + ((slot * HEADS + head) * K + dims[:, None]) * V + columns, inside & (slot >= 0), 0)

    # The state goes only through `for` loops. Triton fails to lay it out in a `while` loop.
    depth = _depth(parents, first_row)
    for level in range(depth):
        ancestor = first_row
        for _ in range(depth - level):  # The links point upwards.
            ancestor = tl.load(parents + ancestor)
        state = _advance(state, keys, values, gates, ancestor, head, dims, columns, HEADS, GROUP, K, V)

    for row in range(first_row, _end_of_run(parents, first_row, num_rows)):
        state = _advance(state, keys, values, gates, row, head, dims, columns, HEADS, GROUP, K, V)
        entry = row * HEADS + head
        query = tl.load(queries + row * query_stride + head // GROUP * K + dims, dims < K, 0).to(tl.float32)
        value = tl.load(values + entry * V + columns, columns < V, 0).to(tl.float32)
        read = tl.load(gates + entry * NUM_GATES + 3)
        mixed = read * tl.sum(query[:, None] * state, 0) + tl.load(skip + head) * value
        tl.store(out + entry * V + columns, mixed, columns < V)


@step_kernel(aligned=["states", "keys", "values"])
def advance_states(
    states: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    num_slots: int,
    max_rows: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    path = tl.program_id(0)
    length = tl.load(lengths + path)
    if length == 0:
        return
    layer = (tl.program_id(1) // HEADS).to(tl.int64)
    head = tl.program_id(1) % HEADS
    dims = tl.arange(0, BLOCK_K)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = (dims < K)[:, None] & (columns < V)[None, :]
    in_first_slot = states + ((layer * num_slots * HEADS + head) * K + dims[:, None]) * V + columns
    source = tl.load(sources + path)
    state = tl.load(in_first_slot + source * HEADS * K * V, inside & (source >= 0), 0)
    path_rows = rows + tl.load(starts + path)
    for step in range(length):
        row = layer * max_rows + tl.load(path_rows + step)
        state = _advance(state, keys, values, gates, row, head, dims, columns, HEADS, GROUP, K, V)
    tl.store(in_first_slot + tl.load(destinations + path) * HEADS * K * V, state, inside)


def recurrent_scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    time_steps: Tensor,
    betas: Tensor | None,
    weights: ScanWeights,
    metadata: RecurrentMetadata,
    states: Tensor,
    record: ScanRecord,
) -> Tensor:
    rows = len(values)
    assert rows <= len(record.gates)
    _, heads, _, value_width = states.shape
    sizes = _sizes(states, record)
    inputs = queries, keys, values, time_steps, time_steps if betas is None else betas
    launch_triton(
        record_rows,
        (rows, heads),
        *(*inputs, weights.rates, weights.time_step_bias, *record),
        *(x.stride(0) for x in inputs),
        *weights.time_step_limits,
        IS_DELTA_RULE=betas is not None,
        **sizes | {"BLOCK_V": triton.next_power_of_2(value_width), "num_warps": 1},
    )
    out = values.new_empty(values.shape)
    launch_triton(
        scan_runs,
        (rows, heads, triton.cdiv(value_width, BLOCK_COLUMNS)),
        *(queries, *record, weights.skip, metadata.parents, metadata.slots, states, out),
        *(queries.stride(0), rows),
        **sizes,
    )
    return out


def commit_states(states: Tensor, record: ScanRecord, paths: AcceptedPaths) -> Tensor:
    layers, num_slots, heads, _, value_width = states.shape
    launch_triton(
        advance_states,
        (len(paths.lengths), layers * heads, triton.cdiv(value_width, BLOCK_COLUMNS)),
        *(states, *record, *paths.tensors),
        *(num_slots, record.keys.shape[1]),
        **_sizes(states, record),
    )
    return states


def _sizes(states: Tensor, record: ScanRecord) -> dict[str, int]:
    heads, key_width, value_width = states.shape[-3:]
    block_k = triton.next_power_of_2(key_width)
    return {
        "HEADS": heads,
        "GROUP": heads * key_width // record.keys.shape[-1],
        "K": key_width,
        "V": value_width,
        "BLOCK_K": block_k,
        "BLOCK_V": BLOCK_COLUMNS,
        "num_warps": triton.cdiv(block_k * BLOCK_COLUMNS, STATE_ELEMENTS_PER_WARP),
    }
