"""Medusa's typical acceptance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.sampling_params import number
from decode.core.tree import Tree
from decode.sampling.sampler import MIN_TEMPERATURE
from decode.verify.base import Verifier, VerifyOutput
from decode.verify.paths import at_parents, follow_longest
from spec_common.errors import require_positive
from spec_kernels import typical_floor


@dataclass
class TypicalAcceptance(Verifier):
    """Accepts any draft that the target finds plausible. This changes sampled text; greedy text stays as it is.

    A token is plausible if its probability reaches min(posterior_threshold, posterior_alpha * exp(-entropy)).
    The longest plausible path wins, then the likeliest. The token after it is sampled among the plausible ones.
    """

    posterior_threshold: float = 0.09
    posterior_alpha: float = 0.3

    depends_on_draft = lossy = True

    def __post_init__(self) -> None:
        for name in ("posterior_threshold", "posterior_alpha"):
            setattr(self, name, number(name, getattr(self, name), float, 0, 1))
            require_positive(self, name)

    def accept(self, batch: Batch, tree: Tree, logits: Tensor, positions: Tensor) -> VerifyOutput:
        sampler = batch.sampler
        if sampler.greedy:
            return super().accept(batch, tree, logits, positions)
        logits, temperatures = sampler.filter(logits), sampler.temperatures[:, None].expand_as(positions)
        rows = logits.flatten(0, 1), temperatures.flatten().clamp(min=MIN_TEMPERATURE)
        floors, totals = (
            x.view_as(positions) for x in typical_floor(*rows, self.posterior_threshold, self.posterior_alpha)
        )
        choices = sampler.draw(logits.masked_fill_(logits < floors[:, :, None], -torch.inf), positions)
        drafted = at_parents(tree, logits)
        passed = torch.where(temperatures > 0, drafted > -torch.inf, tree.tokens == choices.gather(1, tree.parents))
        return follow_longest(batch, tree, passed, drafted - totals.gather(1, tree.parents), choices)
