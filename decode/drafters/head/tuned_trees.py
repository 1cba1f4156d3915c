"""Reads and writes `tuning.json`, which lies beside a head and holds the fastest tree for each batch size.

An entry is named after the device and the precision that it was measured with. The first release named only the device.
Such an entry serves every precision that has no entry of its own.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from decode.core import hardware
from decode.core.hardware import device_name
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter, Trees
from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from heads.formats.native import TUNING, SavedHead, head_folder
from heads.weights import dtype_name
from spec_common.atomic_io import write_json
from spec_common.checksums import verify_json, with_checksum
from spec_common.errors import InputError, first_line
from spec_common.typed_config import typed

FORMAT_VERSION = 1
SEPARATOR = " | "  # It stands between the device and the precision in an entry's name.
ANY_PRECISION = ""
TreesByBatchSize = dict[int, TreeShape]


@dataclass
class TunedTrees:
    """Holds a head's trees for each precision, because a drafter is built before the target's precision is known."""

    by_precision: Mapping[str, Trees]
    default: Trees


class TunedHeadDrafter(HeadDrafter):
    """Drafts the trees that were tuned for the precision of the target that it is prepared for."""

    def __init__(self, saved: SavedHead, trees: TunedTrees) -> None:
        super().__init__(saved.head, trees.default, saved)
        choices = {precision: HeadDrafter(saved.head, tuned) for precision, tuned in trees.by_precision.items()}
        self.builders_by_precision = {precision: drafter.tree_builders for precision, drafter in choices.items()}
        # The engine reads both limits before it calls `prepare`, so they must hold for every choice.
        self.size = max(drafter.size for drafter in (self, *choices.values()))
        self.num_lookahead_slots = max(drafter.num_lookahead_slots for drafter in (self, *choices.values()))

    def prepare(self, target: Target, max_batch_size: int) -> None:
        self.tree_builders = self.builders_by_precision.get(_precision(target.source), self.tree_builders)
        super().prepare(target, max_batch_size)


def tuned_trees_by_precision(head: str | Path | None) -> dict[str, TreesByBatchSize]:
    """Returns the trees that were tuned on this machine's device, by precision."""
    if not head:
        return {}
    found = {}
    for name, trees in _read(head_folder(head) / TUNING).items():
        device, _, precision = name.partition(SEPARATOR)
        if device == _this_device() and trees:
            found[precision] = trees
    return found


def tuned_trees(head: str | Path | None, source: ModelCheckpoint) -> TreesByBatchSize | None:
    """Returns this machine's trees for the precision of `source`."""
    found = tuned_trees_by_precision(head)
    return found.get(_precision(source)) or found.get(ANY_PRECISION)


def with_single_request_tree(trees: TreesByBatchSize | None, saved: SavedHead) -> TreesByBatchSize:
    """Returns the tuned trees, with the head's validated tree for batch size 1 if none was tuned for that size.

    A tree that was tuned only for large batches would be too small for one request.
    """
    return {1: TreeShape(**saved.tree)} | (trees or {})


def save_tuned_trees(head: str | Path, trees: Mapping[int, TreeShape], source: ModelCheckpoint) -> Path:
    """Saves the trees for the precision of `source`."""
    path = head_folder(head) / TUNING
    name = f"{_this_device()}{SEPARATOR}{_precision(source)}"
    entries = {**_read(path), name: trees}
    plain = {name: {size: asdict(shape) for size, shape in shapes.items()} for name, shapes in entries.items()}
    write_json(path, with_checksum({"format_version": FORMAT_VERSION, "devices": plain}))
    return path


def _this_device() -> str:
    return device_name(hardware.default_device())


def _precision(source: ModelCheckpoint) -> str:
    dtype = dtype_name(source.dtype)
    if source.quantization:
        return f"{dtype}, {source.quantization.get('quant_method', 'bitsandbytes')} weights"
    return f"{dtype}, {source.weights} weights" if source.weights else dtype


def _read(path: Path) -> dict[str, TreesByBatchSize]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version <= FORMAT_VERSION:
            verify_json(content)
            return {name: _parse_trees(entry) for name, entry in content["devices"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} cannot be read ({first_line(error)}). Delete it, and run `headstart tune` again."
        ) from error
    raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Headstart.")


def _parse_trees(entry: Mapping[str, Any]) -> TreesByBatchSize:
    trees = {}
    for size, shape in entry.items():
        if int(size) < 1:
            raise ValueError(f"it has a tree for batch size {size}")
        if shape.keys() != {"depth", "top_k", "tokens"}:
            raise ValueError("a tree needs exactly the keys depth, top_k and tokens")
        trees[int(size)] = TreeShape(**{key: typed(value, int, key) for key, value in shape.items()})
    return trees
