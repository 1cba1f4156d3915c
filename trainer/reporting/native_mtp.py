"""Measures the MTP module that a target ships. It needs no training, so it is the figure that a head has to beat."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from decode.core.tree import TreeShape
from decode.drafters.base import Drafter
from decode.drafters.head.configs import NATIVE_MTP_TREE, MTPDecodingConfig
from decode.drafters.head.drafter import HeadDrafter
from heads import TargetSpec
from heads.formats.mtp_checkpoint import ships_module
from spec_common.console import log
from spec_common.errors import InputError

CHAIN = f"shipped MTP, chain of {NATIVE_MTP_TREE.depth}"
SAME_TREE = "shipped MTP, same tree"


def num_drafters(target: TargetSpec) -> int:
    """Returns the most drafters that `drafters` gives for this target."""
    return 2 if ships_module(target) else 0


def drafters(target: TargetSpec, tree: TreeShape) -> dict[str, Callable[[], Drafter]]:
    """Returns builders for the module as `--drafter mtp` runs it, and with a head's tree, by their labels."""
    if not ships_module(target):
        return {}
    try:
        module = MTPDecodingConfig().load(target).head
    except InputError as error:  # It must not cost a finished run its results.
        log.print(f"The target's own MTP module is left out of the results. {error}")
        return {}
    builders: dict[str, Callable[[], Drafter]] = {CHAIN: lambda: HeadDrafter(module, NATIVE_MTP_TREE)}
    if tree != NATIVE_MTP_TREE:
        builders[SAME_TREE] = lambda: HeadDrafter(module, tree)
    return builders


def comparison(mtp_rows: Sequence[dict[str, Any]], speedup: float) -> Iterator[str]:
    """Yields the sentences that compare the module with the run's best speed-up."""
    for row in mtp_rows:
        yield (
            f"The target's {row['name']}: acceptance length {row['acceptance_length']:.3f}, "
            f"and {row['speedup']:.2f} times plain decoding's speed."
        )
    if any(row["name"] == CHAIN and row["speedup"] > speedup for row in mtp_rows):
        yield "`--drafter mtp` was faster here than what this run trained. Use it, or train for longer."
