"""Chooses the default size of a tree that costs nothing to draft, so that only the cost of verifying limits it."""

from decode.core import hardware
from decode.drafters.base import DecodingConfig
from spec_common.typed_config import Positive, config

DEFAULT_DEPTH = 8
# On a CPU every node adds to the cost of a step. On a GPU the first few dozen are almost free.
CPU_TOKENS = 7
GPU_TOKENS = 63


@config(kw_only=True)
class SizedTreeConfig(DecodingConfig):
    """Holds a tree's depth and number of draft tokens, whose defaults depend on the device."""

    max_draft_len: Positive[int] | None = None
    max_total_draft_tokens: Positive[int] | None = None

    def depth_and_tokens(self) -> tuple[int, int]:
        default_tokens = CPU_TOKENS if hardware.default_device().type == "cpu" else GPU_TOKENS
        tokens = self.max_total_draft_tokens or max(default_tokens, self.max_draft_len or 0)
        depth = self.max_draft_len or min(DEFAULT_DEPTH, tokens)
        return depth, tokens
