"""Computes the target's hidden states for served requests, and keeps the most recently used in host memory."""

from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor

from decode.model.target import Target
from trainer.online.pool import ServedRequest


class HiddenStateMemory:
    def __init__(self, target: Target, taps: Iterable[int], max_bytes: float) -> None:
        self.target = target
        self.taps = sorted({*taps, target.num_layers})
        self.dtype = torch.bfloat16 if target.dtype == torch.float32 else target.dtype
        self.free_bytes = max_bytes
        self.kept: OrderedDict[ServedRequest, Tensor] = OrderedDict()

    def of(self, request: ServedRequest) -> Tensor:
        """Returns the hidden states [T - 1, taps, D] on the host. The last token is only ever a label."""
        if request in self.kept:
            self.kept.move_to_end(request)
            return self.kept[request]
        tokens = request.tokens[:-1].to(self.target.device, torch.int64)
        by_tap = self.target.read(tokens, [len(tokens)], self.taps, fused=True)
        hidden_states = torch.stack([by_tap[tap].to(self.dtype) for tap in self.taps], dim=1).cpu()
        self.kept[request] = hidden_states
        self.free_bytes -= hidden_states.nbytes
        while self.free_bytes < 0:
            _, oldest = self.kept.popitem(last=False)
            self.free_bytes += oldest.nbytes
        return hidden_states
