"""Computes the target's hidden states for served requests, and keeps the most recently used in host memory."""

from collections import OrderedDict
from collections.abc import Iterable

from torch import Tensor

from decode.model.target import Target
from trainer.data.hidden_states import HiddenStateSource
from trainer.online.pool import ServedRequest


class HiddenStateMemory(HiddenStateSource):
    """Runs the target on each request alone, so that its hidden states round alike whenever they are computed."""

    def __init__(self, target: Target, taps: Iterable[int], max_bytes: float) -> None:
        super().__init__(target, [*taps, target.num_layers])  # A replay needs the final tap.
        self.free_bytes = max_bytes
        self.kept: OrderedDict[ServedRequest, Tensor] = OrderedDict()

    def of(self, request: ServedRequest) -> Tensor:
        """Returns the hidden states [T - 1, taps, D] on the host."""
        if request in self.kept:
            self.kept.move_to_end(request)
            return self.kept[request]
        hidden_states = self._compute([request.tokens[:-1].long()])[0].cpu()
        self.kept[request] = hidden_states
        self.free_bytes -= hidden_states.nbytes
        while self.free_bytes < 0:
            _, oldest = self.kept.popitem(last=False)
            self.free_bytes += oldest.nbytes
        return hidden_states
