"""Chooses the draft-size policy for an engine's settings and device."""

from collections.abc import Callable
from functools import partial

from decode.drafters.base import Drafter
from decode.engine.config import EngineConfig
from decode.engine.draft_size.cost_model import PassCost
from decode.engine.draft_size.policy import AdaptiveDraftSize, DraftSizePolicy
from decode.engine.draft_size.pruning import CostAwarePruning
from decode.model.target import Target


def default_policy(target: Target, drafter: Drafter, config: EngineConfig) -> DraftSizePolicy:
    limit = partial(_max_draft_tokens, drafter, config.draft_limit)
    if not config.adaptive_draft or drafter.size == 1:
        return DraftSizePolicy(drafter.size, limit)
    # Pruning reads the draft inside the step, which only an eager step on a CPU can do at no cost.
    if target.device.type == "cpu" and not config.cuda_graphs and not config.overlap:
        return CostAwarePruning(drafter.size, PassCost.of(target), limit)
    return AdaptiveDraftSize(drafter.size, PassCost.of(target), limit)


def _max_draft_tokens(drafter: Drafter, limit: Callable[[int], int] | None, batch_size: int) -> int:
    tokens = drafter.size_for(batch_size) - 1
    return min(tokens, limit(batch_size)) if limit else tokens
