"""Copies between host and device, and timings, for which neither waits until it must."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

INPUT_BUFFER_BYTES = 2**24  # the page tables of 256 requests of 131,072 tokens take half of it
ALIGNMENT = 16  # Triton builds a slower kernel for a tensor at any other address

_open_inbox: ContextVar["StaticInputBuffer | None"] = ContextVar("inbox", default=None)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """From lists, or a tensor on the host. `torch.tensor(..., device=)` would wait for the device to finish."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    if (inbox := _open_inbox.get()) and (place := inbox.place(tensor)) is not None:
        return place
    return _pinned(tensor, device).to(device, non_blocking=True)


def _pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A new copy each time, since the device may not yet have fetched the last."""
    return tensor.pin_memory() if device.type == "cuda" and torch.cuda.is_available() else tensor


def bucket_size(needed: int, least: int) -> int:
    """A width for what grows from step to step, so that its shape seldom changes."""
    return least << (max(needed - 1, 0) // least).bit_length()


class StaticInputBuffer:
    """One buffer on the device for all that a step gets from the host. The same `forms` get the same addresses."""

    def __init__(self, device: torch.device) -> None:
        self.buffer = torch.empty(INPUT_BUFFER_BYTES, dtype=torch.uint8, device=device)
        self.forms: list[tuple[torch.Size, torch.dtype]] = []
        self.overflowed = False
        self._contents = bytearray()

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Inside it, `to_device` gives views of the buffer. Their values arrive at its end, in one copy."""
        self.forms, self.overflowed, self._contents = [], False, bytearray()
        token = _open_inbox.set(self)
        try:
            yield
        finally:
            _open_inbox.reset(token)
        if self._contents:
            with torch.inference_mode():  # the buffer may have been made in it
                contents = _pinned(torch.frombuffer(self._contents, dtype=torch.uint8), self.buffer.device)
                self.buffer[: len(contents)].copy_(contents, non_blocking=True)

    def place(self, tensor: Tensor) -> Tensor | None:
        """None if there is no room."""
        start = len(self._contents)
        if start + tensor.nbytes > len(self.buffer):
            self.overflowed = True
            return None
        self._contents += tensor.numpy().tobytes() + bytes(-tensor.nbytes % ALIGNMENT)
        self.forms.append((tensor.shape, tensor.dtype))
        return self.buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)


class AsyncCopy:
    """The work that is given to a device from now until `end`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.started = self._mark()

    def end(self, *results: Tensor) -> "AsyncCopy":
        """Copies them even on a CPU, so that later work may overwrite them."""
        self.copies = [result.to("cpu", non_blocking=True, copy=True) for result in results]
        self.ended = self._mark()
        return self

    def wait(self) -> tuple[float, list[Any]]:
        """Its seconds, and its results as lists."""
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
