"""Defines what a frozen linear layer offers, however its weight is stored."""

from abc import ABC, abstractmethod

import torch.nn.functional as F
from torch import Tensor


class LinearMethod(ABC):
    """Holds a frozen weight [outputs, inputs] in some format, and multiplies by it."""

    inputs: int
    outputs: int
    bias: Tensor | None

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Returns `F.linear(x, weight, bias)`. It need not pass a gradient."""

    @abstractmethod
    def dense_weight(self) -> Tensor:
        """Returns the weight as a plain tensor, with any rounding that its format has made."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Returns the bytes of weights that one call reads."""

    def part(self, start: int, end: int) -> "LinearMethod":
        """Returns the method for a range of the outputs, such as the queries of a merged QKV projection."""
        return DenseLinear(self.dense_weight()[start:end], None if self.bias is None else self.bias[start:end])


class DenseLinear(LinearMethod):
    """Multiplies with torch's own kernel. It is the method on a GPU, and the reference for the others."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def dense_weight(self) -> Tensor:
        return self.weight

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes
