"""Describes how tensors and blocks are split among ranks. Nothing here depends on which rank reads it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

OUTPUTS = 0  # the dimensions of a linear module's weight
INPUTS = 1
EXPERTS = 0  # the dimension along which experts are stacked


class Indivisible(Exception):
    """Says why a block stays whole on every rank."""


def require_divisible(count: int, what: str, size: int) -> None:
    if count % size:
        raise Indivisible(f"its number of {what} is {count}, which {size} ranks cannot share equally")


@dataclass(frozen=True)
class Cut:
    """Splits a tensor, or every tensor of a module, into equal parts along one dimension."""

    dim: int
    parts: int  # With fewer parts than ranks, neighbouring ranks hold the same one.
    sections: tuple[int, ...] = (1,)  # the relative lengths of what lies end to end there; each is split by itself

    def applies_to(self, tensor: Tensor) -> bool:
        """A bias does not extend along the inputs, and a scale for the whole weight extends along nothing."""
        return tensor.ndim > self.dim and tensor.shape[self.dim] > 1

    def take(self, tensor: Tensor, part: int) -> Tensor:
        """Returns one part, as a view if there is only one section."""
        length = tensor.shape[self.dim]
        sections = tensor.split([length * section // sum(self.sections) for section in self.sections], self.dim)
        pieces = [section.unflatten(self.dim, (self.parts, -1)).select(self.dim, part) for section in sections]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)


@dataclass
class BlockPlan:
    """Says how to split one block of a layer, such as its attention. Names are relative to it, and "" is the block."""

    cuts: dict[str, Cut] = field(default_factory=dict)  # by the name of a module or of a parameter
    sizes: dict[str, int] = field(default_factory=dict)  # the attributes that have another value in a shard
    summed: list[str] = field(default_factory=list)  # the modules whose outputs are partial sums
    gathered: list[str] = field(default_factory=list)  # those whose outputs every rank needs whole
    whole_input: list[str] = field(default_factory=list)  # those that are given the inputs of all ranks
    routes_tokens: bool = False  # The block is a stack of experts.
