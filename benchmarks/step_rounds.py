"""Times several kinds of step in turns. Every ratio is taken within one round, since a machine's speed drifts."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median

import torch

from decode.core.hardware import seconds
from decode.core.tree import Tree
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.target import Target
from spec_common.console import out

STEPS_IN_A_ROW = 5  # The first step after other work finds the CPU's caches cold, so a median of several is taken.
PLAIN_STEP = "plain step"

Step = Callable[[], object]


def tree_passes(target: Target, prompt: list[int], sizes: Sequence[int]) -> dict[str, Step]:
    """Returns the target's pass over a tree of each size, and over the single token that they are compared with."""
    if not sizes:
        return {}
    runner = SingleSequenceRunner(target, prompt, room=max(sizes))
    return {f"pass over {nodes}": partial(runner.score, _binary_tree(nodes, target.device)) for nodes in (1, *sizes)}


@torch.inference_mode()
def time_round(work: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """Returns the seconds that each step takes."""
    return {name: median(seconds(step, device) for _ in range(STEPS_IN_A_ROW)) for name, step in work.items()}


def print_times(rounds: Sequence[Mapping[str, float]]) -> None:
    """Prints each step's median time, and its median ratio to a plain step or to a pass over one token."""
    for name in rounds[0]:
        baseline = "pass over 1" if name.startswith("pass") else PLAIN_STEP
        milliseconds = median(times[name] for times in rounds) * 1e3
        ratio = median(times[name] / times[baseline] for times in rounds)
        out.print(f"{name:<32}{milliseconds:8.2f} ms, {ratio:.2f} times a {baseline}")


def _binary_tree(nodes: int, device: torch.device) -> Tree:
    places = torch.arange(nodes, device=device)[None]
    depths = (places + 1).log2().long()
    return Tree(places, (places - 1).clamp(min=0) // 2, depths, -depths.float(), nodes.bit_length() - 1)
