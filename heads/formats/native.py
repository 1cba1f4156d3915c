"""A head's folder: `config.json` and `model.safetensors`."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_type_hints

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from heads.base import Head, HeadConfig
from heads.embeddings import is_copy_of
from heads.registry import HEADS, build_head
from heads.spec import STATIC_ROPES, TargetSpec
from heads.weights import find_file, read_weights, tensor_faults, weight_files
from spec_common.atomic_io import atomic_file, write_json
from spec_common.checksums import DamagedFileError, load_tensors, save_tensors
from spec_common.errors import InputError, first_line, require
from spec_common.typed_config import typed

FORMAT_VERSION = 1
CONFIG, WEIGHTS, TUNING, CARD = "config.json", "model.safetensors", "tuning.json", "README.md"
# What a config of the wrong shape or types can raise, in us or in the libraries that build a head from it.
MALFORMED = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


@dataclass
class SavedHead:
    head: Head
    target_weights_hash: str | None  # None for a head that we did not train
    # The tree that it was validated with, and is served with by default.
    tree: dict[str, int]
    static_paths: list[list[int]] | None = None
    training: dict[str, Any] | None = None  # its recipe and what it reached, for its model card

    def has_other_embeddings(self, embed: Any) -> bool:
        """Tells whether the head came with embeddings that are not those of this target."""
        table = self.head.own_embeddings
        return table is not None and not is_copy_of(table, embed)

    def description(self) -> dict[str, Any]:
        """All but the head itself."""
        known = {"target_weights_hash": self.target_weights_hash, "tree": self.tree, "static_paths": self.static_paths}
        return {"target": asdict(self.head.target), **known, "training": self.training}

    @classmethod
    def described(cls, head: Head, about: dict[str, Any]) -> "SavedHead":
        hints, stored = get_type_hints(cls), {"static_paths": None, "training": None} | about
        names = ("target_weights_hash", "tree", "static_paths", "training")
        saved = cls(head, *(typed(stored[name], hints[name], f"The head's {name}") for name in names))
        require(
            saved.tree.keys() == {"depth", "top_k", "tokens"}, "The head's tree needs depth, top_k and tokens alone."
        )
        if saved.training:
            length = typed(saved.training["acceptance_length"], float, "The head's acceptance_length")
            saved.training["acceptance_length"] = length
            for section in ("target", "train"):
                typed(saved.training["recipe"][section], dict[str, Any], f"The {section} of the head's recipe")
        return saved

    def save(self, folder: Path) -> None:
        tensors = {name: value.cpu().contiguous() for name, value in self.head.state_dict().items()}
        with atomic_file(folder / WEIGHTS) as pending:
            save_tensors(pending, tensors, {})
        config = {"format_version": FORMAT_VERSION, "head": asdict(self.head.config), **self.description()}
        write_json(folder / CONFIG, config)
        (folder / TUNING).unlink(missing_ok=True)  # it was measured with other weights

    @classmethod
    def load(cls, name: str | Path) -> "SavedHead":
        """One in our own format. `heads.formats.load.load_head` takes any."""
        place = locate(name)
        config = read_config(place)
        with explained(name):
            check_version(config["format_version"], FORMAT_VERSION, place)
            kind = typed(config["head"]["kind"], str, f"The kind in the {CONFIG} in {place}")
            require(kind in HEADS, f"The head in {name} is of the kind {kind!r}, unknown here. Upgrade Headstart.")
            options = typed(config["head"], HEADS[kind][0], f"the head of the {CONFIG} in {place}")
            target = typed(config["target"], TargetSpec, f"the target of the {CONFIG} in {place}")
            return cls.described(filled_head(options, target, read_checked(place, [WEIGHTS]), place), config)


def head_folder(name: str | Path) -> Path:
    """A run's folder stands for its head's."""
    folder = Path(name).expanduser()
    if (folder / "head").is_dir() and not (folder / CONFIG).exists():
        folder /= "head"
    if (folder / "heads").is_dir() and not (folder / CONFIG).exists():
        heads = ", ".join(map(str, sorted((folder / "heads").iterdir())))
        raise InputError(f"{name} is a run of several heads. Name one of them: {heads}.")
    return folder


def locate(name: str | Path) -> str:
    """The head's folder, or its name on the Hub."""
    return str(folder) if (folder := head_folder(name)).exists() else str(name)


def read_config(place: str) -> dict[str, Any]:
    path = Path(place, CONFIG) if Path(place).exists() else find_file(place, CONFIG)
    if path is None:
        raise InputError(
            f"There is no head at {place}: it is not a folder, and the Hub does not give it. "
            "Name the head/ folder of a `fit` run; for a private one, run `hf auth login`."
        )
    with explained(place):
        return dict(json.loads(path.read_bytes()).items())


def read_checked(place: str, filenames: Sequence[str]) -> dict[str, Tensor]:
    """Reads weights that we wrote, and verifies their checksum if they have one.

    A user who loads the tensors and saves them again leaves the checksum behind, so an edited head still loads.
    """
    paths = weight_files(place, filenames)
    if len(paths) != 1 or paths[0].suffix != ".safetensors":
        return read_weights(place, filenames)
    try:
        tensors, _ = load_tensors(paths[0])
    except DamagedFileError as error:
        raise InputError(
            f"{paths[0]} is damaged or not whole: {error}. Copy the head again. "
            "If you changed its tensors on purpose, save them without the file's old metadata."
        ) from error
    return tensors


def check_version(found: int, newest: int, place: str) -> None:
    found = typed(found, int, f"The format_version of the head in {place}")
    require(
        found <= newest,
        f"The head in {place} has format {found}, and this release reads up to {newest}. Upgrade Headstart.",
    )


@contextmanager
def explained(name: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*MALFORMED, StrictDataclassError) as error:
        cause = f"{CONFIG} lacks {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
        raise InputError(
            f"{name} is not a whole head: {cause}. Copy it again, or name the head/ folder of a `fit` run."
        ) from error


def filled_head(
    config: HeadConfig, target: TargetSpec, tensors: dict[str, Tensor], place: str, stored: Callable[[str], str] = str
) -> Head:
    """Every tensor must be there, and no other. `stored` gives the name that one of ours has in `tensors`."""
    config, target = (typed(asdict(part), type(part), f"the {CONFIG} in {place}") for part in (config, target))
    sizes = [value for value in vars(target).values() if isinstance(value, int)]
    require(
        min(sizes) > 0 and max(sizes) < 2**31 and target.num_heads % target.num_kv_heads == 0,
        f"The sizes in the {CONFIG} in {place} are those of no model. Copy the head again, whole.",
    )
    require(
        0 <= target.norm_eps < math.inf,
        f"The norm's epsilon in the {CONFIG} in {place} is {target.norm_eps}. Copy the head again, whole.",
    )
    require(
        target.rope.get("rope_type", "default") in STATIC_ROPES
        and target.rope.get("partial_rotary_factor") in (None, 1),
        f"The rope in the {CONFIG} in {place} is {target.rope}, which no head here has. Copy the head again, whole.",
    )
    for count in ("depth", "blocks", "layers"):  # before that many modules are built
        require(
            getattr(config, count, 0) <= len(tensors),
            f"The {CONFIG} in {place} has more {count} than there are tensors. Copy the head again, whole.",
        )
    head = build_head(config, target)
    faults = tensor_faults(tensors, {stored(name): tensor for name, tensor in head.state_dict().items()})
    if not faults:
        tensors["d2t"] = tensors["d2t"].long()
        ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
        if ids[0] < 0 or ids[-1] >= target.vocab_size or (ids.diff() <= 0).any():
            faults.append("d2t does not hold offsets to ascending token ids")
    why = " Without that map, a reduced draft vocabulary names the wrong tokens." * any("d2t" in f for f in faults)
    more = f"; and {len(faults) - 8} more" * (len(faults) > 8)
    require(
        not faults,
        f"The weights in {place} do not match its {CONFIG}: {'; '.join(faults[:8])}{more}.{why} "
        "Copy the head again, whole.",
    )
    head.load_state_dict({name: tensors[stored(name)] for name in head.state_dict()}, assign=True)
    return head
