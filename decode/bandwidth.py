"""How fast a device reads its memory, which bounds how fast it can decode."""

import time
from collections.abc import Callable

import torch

from spec_kernels.linear import pack_linear

# Far more than a cache holds, even that of a server.
BYTES = 2**30
WIDTH, PIECES, REPEATS = 2048, 16, 5


def read_bandwidth(device: torch.device | str) -> float:
    """Bytes a second, on torch's threads: the best run of the best of three readers, since none wins everywhere."""
    device = torch.device(device)
    # bf16 cannot hold a third, so packing cannot make these weights smaller.
    weight = torch.full((BYTES // (4 * WIDTH), WIDTH), 1 / 3, dtype=torch.float32, device=device)
    row = weight.new_ones(1, WIDTH)
    products = [pack_linear(piece, None) for piece in weight.chunk(PIECES)]
    readers = (weight.sum, lambda: weight.mv(row[0]), lambda: [product(row) for product in products])
    return weight.nbytes / min(seconds(reader, device) for _ in range(REPEATS) for reader in readers)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Of one call, until the device has finished it."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start
