"""Saves and loads a head in Headstart's own format: a folder with `config.json` and `model.safetensors`."""

import json
import math
import re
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
from heads.weights import describe_faults, find_file, read_weights, tensor_mismatches, weight_files
from spec_common.atomic_io import atomic_file, write_json
from spec_common.checksums import DamagedFileError, load_tensors, save_tensors
from spec_common.errors import InputError, first_line, require
from spec_common.typed_config import typed

FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TUNING = "tuning.json"
CARD = "README.md"
# A config with the wrong structure or types can raise these, in our code or in the libraries that build a head from it.
MALFORMED = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)
MAX_SIZE = 2**31 - 1
COPY_AGAIN = "Copy or download the head again."


@dataclass
class SavedHead:
    """Holds a head, with the metadata that is saved beside its weights."""

    head: Head
    target_weights_hash: str | None  # None for a head that we did not train
    tree: dict[str, int]  # the tree that it was validated with, and is served with by default
    static_paths: list[list[int]] | None = None
    training: dict[str, Any] | None = None  # its recipe and results, for its model card

    def has_other_embeddings(self, embed: Any) -> bool:
        """Tells whether the head came with embeddings that are not those of this target."""
        table = self.head.own_embeddings
        return table is not None and not is_copy_of(table, embed)

    def metadata(self) -> dict[str, Any]:
        """Returns everything but the head's options and weights, for a JSON file."""
        return {
            "target": asdict(self.head.target),
            "target_weights_hash": self.target_weights_hash,
            "tree": self.tree,
            "static_paths": self.static_paths,
            "training": self.training,
        }

    @classmethod
    def from_metadata(cls, head: Head, metadata: dict[str, Any]) -> "SavedHead":
        """Checks metadata that was read from a file, and attaches it to the head."""
        hints = get_type_hints(cls)
        stored = {"static_paths": None, "training": None} | metadata
        names = ("target_weights_hash", "tree", "static_paths", "training")
        saved = cls(head, **{name: typed(stored[name], hints[name], f"The head's {name}") for name in names})
        require(
            saved.tree.keys() == {"depth", "top_k", "tokens"},
            "The head's tree must have the keys depth, top_k and tokens, and no others.",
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
        config = {"format_version": FORMAT_VERSION, "head": asdict(self.head.config), **self.metadata()}
        write_json(folder / CONFIG, config)
        (folder / TUNING).unlink(missing_ok=True)  # it was measured with other weights

    @classmethod
    def load(cls, name: str | Path) -> "SavedHead":
        """Loads a head in our own format. `heads.formats.load.load_head` loads any format."""
        location = locate(name)
        config = read_config(location)
        with report_malformed(name):
            check_version(config["format_version"], FORMAT_VERSION, location)
            kind = typed(config["head"]["kind"], str, f"The kind in the {CONFIG} in {location}")
            require(kind in HEADS, f"The head in {name} has the unknown kind {kind!r}. Upgrade Headstart.")
            options = typed(config["head"], HEADS[kind][0], f"the head of the {CONFIG} in {location}")
            target = typed(config["target"], TargetSpec, f"the target of the {CONFIG} in {location}")
            head = head_from_tensors(options, target, read_checksummed(location, [WEIGHTS]), location)
            return cls.from_metadata(head, config)


def head_folder(name: str | Path) -> Path:
    """Returns the head's folder, given either that or the folder of its run."""
    folder = Path(name).expanduser()
    if (folder / "head").is_dir() and not (folder / CONFIG).exists():
        folder /= "head"
    if (folder / "heads").is_dir() and not (folder / CONFIG).exists():
        heads = ", ".join(map(str, sorted((folder / "heads").iterdir())))
        raise InputError(f"{name} is a run of several heads. Name one of them: {heads}.")
    return folder


def locate(name: str | Path) -> str:
    """Returns the head's folder if there is one, and otherwise `name`, as a name on the Hub."""
    folder = head_folder(name)
    return str(folder) if folder.exists() else str(name)


def read_config(location: str) -> dict[str, Any]:
    """Reads the `config.json` of a head in any format."""
    _refuse_gguf(Path(location))
    path = Path(location, CONFIG) if Path(location).exists() else find_file(location, CONFIG)
    if path is None:
        raise InputError(
            f"There is no head at {location}: it is not a folder, and it was not found on the Hub. "
            "Give the head/ folder of a `fit` run. For a private repository, run `hf auth login`."
        )
    with report_malformed(location):
        return dict(json.loads(path.read_bytes()).items())  # `items` fails on anything but a JSON object


def _refuse_gguf(path: Path) -> None:
    is_gguf_file = path.suffix == ".gguf" and path.is_file()
    is_gguf_folder = path.is_dir() and not (path / CONFIG).exists() and any(path.glob("*.gguf"))
    require(
        not (is_gguf_file or is_gguf_folder),
        f"{path} is in llama.cpp's GGUF format, which Headstart cannot load. Give the head/ folder of a `fit` run.",
    )


def read_checksummed(location: str, filenames: Sequence[str]) -> dict[str, Tensor]:
    """Reads weights that we wrote, and verifies their checksum if they have one.

    A user who loads the tensors and saves them again leaves the checksum behind, so an edited head still loads.
    """
    paths = weight_files(location, filenames)
    if len(paths) != 1 or paths[0].suffix != ".safetensors":
        return read_weights(location, filenames)
    try:
        tensors, _ = load_tensors(paths[0])
    except DamagedFileError as error:
        raise InputError(
            f"{paths[0]} is damaged or incomplete: {error}. {COPY_AGAIN} "
            "If you changed its tensors on purpose, save them without the file's old metadata."
        ) from error
    return tensors


def check_version(found: int, newest: int, location: str) -> None:
    found = typed(found, int, f"The format_version of the head in {location}")
    require(
        found <= newest,
        f"The head in {location} has format {found}, and this release reads up to {newest}. Upgrade Headstart.",
    )


@contextmanager
def report_malformed(name: str | Path) -> Iterator[None]:
    """Turns any exception that a malformed head can cause into an `InputError` that names the head."""
    try:
        yield
    except InputError:
        raise
    except (*MALFORMED, StrictDataclassError) as error:
        cause = f"{CONFIG} lacks {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
        raise InputError(
            f"{name} is not a valid head: {cause}. Copy it again, or give the head/ folder of a `fit` run."
        ) from error


def head_from_tensors(
    config: HeadConfig,
    target: TargetSpec,
    tensors: dict[str, Tensor],
    location: str,
    stored_name: Callable[[str], str] = str,
) -> Head:
    """Builds a head from `tensors`, which must hold each of its weights and nothing else.

    `stored_name` maps the name of one of the head's weights to its name in `tensors`.
    """
    config = typed(asdict(config), type(config), f"the {CONFIG} in {location}")
    target = typed(asdict(target), type(target), f"the {CONFIG} in {location}")
    _check_spec(target, location)
    # A corrupt count must be refused before that many modules are built.
    for name in ("depth", "blocks", "layers"):
        count = getattr(config, name, 0)
        require(
            count <= len(tensors),
            f"The {CONFIG} in {location} sets {name} to {count}, but there are {len(tensors)} tensors. {COPY_AGAIN}",
        )
    head = build_head(config, target)
    faults = tensor_mismatches(tensors, {stored_name(name): tensor for name, tensor in head.state_dict().items()})
    if not faults:
        tensors["d2t"] = tensors["d2t"].long()
        token_ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
        if token_ids[0] < 0 or token_ids[-1] >= target.vocab_size or (token_ids.diff() <= 0).any():
            faults.append("d2t does not hold offsets to ascending token ids")
    if faults:
        raise InputError(_mismatch_message(faults, location))
    head.load_state_dict({name: tensors[stored_name(name)] for name in head.state_dict()}, assign=True)
    return head


def _check_spec(target: TargetSpec, location: str) -> None:
    sizes = [value for value in vars(target).values() if isinstance(value, int)]
    require(
        min(sizes) > 0 and max(sizes) <= MAX_SIZE and target.num_heads % target.num_kv_heads == 0,
        f"The sizes in the {CONFIG} in {location} are not valid for any model. {COPY_AGAIN}",
    )
    require(
        0 <= target.norm_eps < math.inf,
        f"The norm's epsilon in the {CONFIG} in {location} is {target.norm_eps}, which is not valid. {COPY_AGAIN}",
    )
    require(
        target.commit is None or re.fullmatch("[0-9a-f]+", target.commit),
        f"The target's commit in the {CONFIG} in {location} is not a commit's hash. {COPY_AGAIN}",
    )
    is_static = target.rope.get("rope_type", "default") in STATIC_ROPES
    require(
        is_static and target.rope.get("partial_rotary_factor") in (None, 1),
        f"The rope in the {CONFIG} in {location} is {target.rope}, which no head supports. {COPY_AGAIN}",
    )


def _mismatch_message(faults: list[str], location: str) -> str:
    message = f"The weights in {location} do not match its {CONFIG}: {describe_faults(faults)}."
    if any("d2t" in fault for fault in faults):
        message += " Without a correct d2t, a head with a draft vocabulary drafts the wrong tokens."
    return f"{message} {COPY_AGAIN}"
