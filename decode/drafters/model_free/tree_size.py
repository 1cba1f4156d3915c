"""The size of a tree that costs nothing to draft, so that only the target's pass limits it."""

from dataclasses import dataclass

from decode.core import hardware
from decode.drafters.base import DecodingConfig
from spec_common.errors import require_positive

DEPTH = 8
# A CPU pays for every node, and a GPU hardly notices the first few dozen.
CPU_TOKENS, GPU_TOKENS = 7, 63


@dataclass(kw_only=True)
class SizedTreeConfig(DecodingConfig):
    max_draft_len: int | None = None
    max_total_draft_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_draft_len", "max_total_draft_tokens")

    def depth_and_tokens(self) -> tuple[int, int]:
        usual = CPU_TOKENS if hardware.default_device().type == "cpu" else GPU_TOKENS
        tokens = self.max_total_draft_tokens or max(usual, self.max_draft_len or 0)
        return self.max_draft_len or min(DEPTH, tokens), tokens
