"""`tuning.json`, beside a head: for each device that it was tuned on, the fastest tree for each batch size."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from decode import hardware
from decode.hardware import device_name
from decode.tree import TreeShape
from heads.errors import InputError, first_line
from heads.files import write_json
from heads.saved import TUNING, head_folder

FORMAT_VERSION = 1


def tuned_trees(head: str | Path | None) -> dict[int, TreeShape] | None:
    """Those for this machine."""
    return _read(head_folder(head) / TUNING).get(_this_device()) if head else None


def save_tuned_trees(head: str | Path, trees: Mapping[int, TreeShape]) -> Path:
    path = head_folder(head) / TUNING
    devices = {**_read(path), _this_device(): trees}
    plain = {name: {size: asdict(shape) for size, shape in shapes.items()} for name, shapes in devices.items()}
    write_json(path, {"format_version": FORMAT_VERSION, "devices": plain})
    return path


def _this_device() -> str:
    return device_name(hardware.default_device())


def _read(path: Path) -> dict[str, dict[int, TreeShape]]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) <= FORMAT_VERSION:
            return {
                name: {int(size): TreeShape(**shape) for size, shape in shapes.items()}
                for name, shapes in content["devices"].items()
            }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} cannot be read ({first_line(error)}). Delete it, and run `python -m decode tune` again."
        ) from error
    raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Headstart.")
