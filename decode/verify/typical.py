"""Implements Medusa's typical acceptance."""

from typing import Annotated

import torch
from torch import Tensor

from decode.batch import VerifyBatch
from decode.sampling.logits_processors import ScoredNodes
from decode.sampling.sampler import MIN_TEMPERATURE
from decode.verify.base import Verifier, VerifyOutput
from decode.verify.paths import at_parents, follow_longest
from spec_common.typed_config import Range, config
from spec_kernels import typical_floor


@config
class TypicalAcceptance(Verifier):
    """Accepts any draft that the target finds plausible. This changes sampled text; greedy text stays as it is.

    A token is plausible if its probability reaches min(posterior_threshold, posterior_alpha * exp(-entropy)).
    The longest plausible path wins, then the likeliest. The token after it is sampled among the plausible ones.
    """

    posterior_threshold: Annotated[float, Range(gt=0, le=1)] = 0.09
    posterior_alpha: Annotated[float, Range(gt=0, le=1)] = 0.3

    depends_on_draft = True
    lossy = True

    def accept(self, batch: VerifyBatch, nodes: ScoredNodes, logits: Tensor) -> VerifyOutput:
        sampler = batch.sampler
        if sampler.greedy:
            return super().accept(batch, nodes, logits)
        tree = nodes.tree
        positions = nodes.positions
        logits = nodes.packing.unpack(logits)
        logits = sampler.filter(logits)
        temperatures = sampler.temperatures[:, None].expand_as(positions)
        floors, normalizers = typical_floor(
            logits.flatten(0, 1),
            temperatures.flatten().clamp(min=MIN_TEMPERATURE),
            self.posterior_threshold,
            self.posterior_alpha,
        )
        logits.masked_fill_(logits < floors.view_as(positions)[:, :, None], -torch.inf)
        choices = sampler.draw(logits, positions)
        node_logits = at_parents(tree, logits)
        is_exact = tree.tokens == choices.gather(1, tree.parents)
        passed = torch.where(temperatures > 0, node_logits > -torch.inf, is_exact)
        scores = node_logits - normalizers.view_as(positions).gather(1, tree.parents)
        return follow_longest(batch, tree, passed, scores, choices)
