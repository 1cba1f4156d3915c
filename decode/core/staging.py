"""Copies a step's inputs to the device and its results back, without making the host wait."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from decode.core.plain_data import Data, map_tensors, tensors_of
from spec_kernels import cpu_build

ALIGNMENT = 16  # Triton builds another, slower kernel for a tensor at any other address.


def int_vector(values: Iterable[int]) -> Tensor:
    """Returns an int64 tensor on the host. `torch.tensor` is much slower."""
    return torch.frombuffer(array("q", values), dtype=torch.int64)


def float_vector(values: Iterable[float]) -> Tensor:
    """Returns a float32 tensor on the host."""
    return torch.frombuffer(array("f", values), dtype=torch.float32)


def int_table(rows: Sequence[Sequence[int]], fill: int = 0, min_width: int = 1) -> Tensor:
    """Returns the rows as one int64 tensor on the host, padded to the longest."""
    width = max(min_width, *map(len, rows))
    padded = (row if len(row) == width else [*row, *[fill] * (width - len(row))] for row in rows)
    return int_vector(chain.from_iterable(padded)).view(len(rows), width)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies lists or a host tensor to the device. `torch.tensor(..., device=)` would wait for the device to finish."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    return _pinned(tensor, device).to(device, non_blocking=True)


def send(data: Data, device: torch.device) -> Data:
    """Copies all the host tensors in plain data to the device, in one transfer, each to an aligned address."""
    if device.type == "cpu" and cpu_build.library():  # The C kernels read them where they are.
        return data
    tensors = tensors_of(data)
    starts = list(accumulate((tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors), initial=0))
    contents = torch.empty(starts[-1], dtype=torch.uint8)
    for start, tensor in zip(starts, tensors, strict=False):
        _view_like(tensor, contents, start).copy_(tensor)
    buffer = to_device(contents, device)
    remaining_starts = iter(starts)
    return map_tensors(lambda tensor: _view_like(tensor, buffer, next(remaining_starts)), data)


class AsyncCopy:
    """Times the work that a device is given from now until `end`, and copies its results to the host."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.started = self._mark()

    def end(self, *results: Tensor) -> "AsyncCopy":
        """Starts the copies. Later work must not overwrite the results."""
        self.copies = [result.to("cpu", non_blocking=True) for result in results]
        self.ended = self._mark()
        return self

    def wait(self) -> tuple[float, list[Any]]:
        """Waits for the work, and returns the seconds that it took and its results as lists."""
        if self.device.type == "cuda":
            self.ended.synchronize()
            seconds = self.started.elapsed_time(self.ended) / 1000
        else:
            seconds = self.ended - self.started
        return seconds, [copy.tolist() for copy in self.copies]

    def _mark(self) -> Any:
        if self.device.type != "cuda":
            return perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))


def _view_like(tensor: Tensor, buffer: Tensor, start: int) -> Tensor:
    return buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def _pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Makes a new pinned copy each time, since the device may not have fetched the last one yet."""
    return tensor.pin_memory() if device.type == "cuda" and torch.cuda.is_available() else tensor
