"""Copies a step's inputs to the device and its results back, without making the host wait."""

from collections.abc import Hashable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

INPUT_BUFFER_BYTES = 2**24  # The page tables of 256 requests of 131,072 tokens take half of it.
ALIGNMENT = 16  # Triton builds a slower kernel for a tensor at any other address.


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies lists or a host tensor to the device. `torch.tensor(..., device=)` would wait for the device to finish."""
    return _pinned(_as_tensor(values, dtype), device).to(device, non_blocking=True)


def bucket_size(needed: int, smallest: int) -> int:
    """Rounds a width up to `smallest` times a power of two, so that a growing tensor seldom changes its shape."""
    return smallest << (max(needed - 1, 0) // smallest).bit_length()


@dataclass(frozen=True)
class Staged:
    """What a drafter or a verifier has prepared on the host for one step.

    A CUDA graph replays none of the step's Python. So every Python value in `value` that the step branches on must
    also be in `graph_key`. The shapes of the tensors that a `Stager` sent are in the graph's key already.
    """

    value: Any = None
    graph_key: Hashable = None


class Stager:
    """Sends a step's inputs to the device. This base class sends each tensor at once, for a step that runs eagerly."""

    for_graph = False  # If true, shapes should stay the same from one step to the next.

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a device tensor for lists or a host tensor. Only the step may read it: its values can arrive late."""
        return to_device(values, self.device, dtype)


class GraphStager(Stager):
    """Lays a step's inputs out in a static buffer, so that the same shapes always get the same addresses."""

    for_graph = True

    def __init__(self, buffer: Tensor) -> None:
        super().__init__(buffer.device)
        self.buffer = buffer
        self.shapes: list[tuple[torch.Size, torch.dtype]] = []
        self.overflowed = False  # If true, a tensor lies outside the buffer, and no graph can run this step.
        self._contents = bytearray()

    def send(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        tensor = _as_tensor(values, dtype)
        start = len(self._contents)
        end = start + tensor.nbytes
        if end > len(self.buffer):
            self.overflowed = True
            return super().send(tensor)
        self._contents += tensor.numpy().tobytes()
        self._contents += bytes(-tensor.nbytes % ALIGNMENT)
        self.shapes.append((tensor.shape, tensor.dtype))
        return self.buffer[start:end].view(tensor.dtype).view(tensor.shape)

    @torch.inference_mode()  # The buffer may have been made in inference mode.
    def flush(self) -> None:
        """Copies everything that was sent into the buffer, in one transfer."""
        if self._contents:
            contents = _pinned(torch.frombuffer(self._contents, dtype=torch.uint8), self.device)
            self.buffer[: len(contents)].copy_(contents, non_blocking=True)


class AsyncCopy:
    """Times the work that a device is given from now until `end`, and copies its results to the host."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.started = self._mark()

    def end(self, *results: Tensor) -> "AsyncCopy":
        """Starts the copies. They are made on a CPU too, so that later work may overwrite the results."""
        self.copies = [result.to("cpu", non_blocking=True, copy=True) for result in results]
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


def _as_tensor(values: Any, dtype: torch.dtype | None) -> Tensor:
    return values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)


def _pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Makes a new pinned copy each time, since the device may not have fetched the last one yet."""
    return tensor.pin_memory() if device.type == "cuda" and torch.cuda.is_available() else tensor
