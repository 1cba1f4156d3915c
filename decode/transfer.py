"""Copies between host and device, and timings, for which neither waits until it must."""

from time import perf_counter
from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """From lists, or a tensor on the host. `torch.tensor(..., device=)` would wait for the device to finish."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    if device.type == "cuda" and torch.cuda.is_available():
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Span:
    """The work that is given to a device from now until `end`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.started = self._mark()

    def end(self, *results: Tensor) -> "Span":
        self.copies = [result.to("cpu", non_blocking=True) for result in results]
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
