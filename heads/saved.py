"""A head's folder: `config.json` and `model.safetensors`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from heads.base import Head, TargetSpec
from heads.errors import InputError, first_line, require
from heads.files import replacing, write_json
from heads.registry import HEADS, build_head
from heads.tensors import tensor_faults

FORMAT_VERSION = 1
CONFIG, WEIGHTS, TUNING = "config.json", "model.safetensors", "tuning.json"


@dataclass
class SavedHead:
    head: Head
    target_weights_hash: str | None  # None for a module that came with its target
    # The tree that it was validated with, and is served with by default.
    tree: dict[str, int]
    static_paths: list[list[int]] | None = None

    def save(self, folder: Path) -> None:
        with replacing(folder / WEIGHTS) as draft:
            save_file({name: value.cpu().contiguous() for name, value in self.head.state_dict().items()}, draft)
        config = {
            "format_version": FORMAT_VERSION,
            "head": asdict(self.head.config),
            "target": asdict(self.head.target),
            "target_weights_hash": self.target_weights_hash,
            "tree": self.tree,
            "static_paths": self.static_paths,
        }
        write_json(folder / CONFIG, config)
        (folder / TUNING).unlink(missing_ok=True)  # it was measured with other weights

    @classmethod
    def load(cls, name: str | Path) -> "SavedHead":
        """From a folder or the Hub."""
        try:
            config = json.loads(_find(name, CONFIG).read_text(encoding="utf-8"))
            version = config["format_version"]
            require(
                version <= FORMAT_VERSION,
                f"The head in {name} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade Headstart.",
            )
            kind = config["head"]["kind"]
            require(kind in HEADS, f"The head in {name} is of the kind {kind!r}, unknown here. Upgrade Headstart.")
            head = build_head(HEADS[kind][0](**config["head"]), TargetSpec(**config["target"]))
            saved = cls(head, config["target_weights_hash"], config["tree"], config.get("static_paths"))
            tensors = load_file(_find(name, WEIGHTS))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            cause = f"{CONFIG} lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(
                f"{name} is not a whole Headstart head: {cause}. Name the head/ folder of a `fit` run."
            ) from error
        _check_tensors(saved.head, tensors, name)
        saved.head.load_state_dict(tensors, assign=True)
        return saved


def head_folder(name: str | Path) -> Path:
    """A run's folder stands for its head's."""
    folder = Path(name).expanduser()
    if (folder / "head").is_dir() and not (folder / CONFIG).exists():
        folder /= "head"
    if (folder / "heads").is_dir() and not (folder / CONFIG).exists():
        heads = ", ".join(map(str, sorted((folder / "heads").iterdir())))
        raise InputError(f"{name} is a run of several heads. Name one of them: {heads}.")
    return folder


def _find(name: str | Path, file: str) -> Path:
    if (folder := head_folder(name)).exists():
        return folder / file
    try:
        return Path(hf_hub_download(str(name), file))
    except Exception as error:  # the Hub client passes on the errors of its transport
        raise InputError(
            f"There is no head at {name}: it is not a folder, and the Hub does not give it. "
            "Name the head/ folder of a `fit` run; for a private one, run `hf auth login`."
        ) from error


def _check_tensors(head: Head, tensors: dict[str, torch.Tensor], name: str | Path) -> None:
    faults = tensor_faults(tensors, head.state_dict())
    if not faults:
        ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
        if ids[0] < 0 or ids[-1] >= head.target.vocab_size or (ids.diff() <= 0).any():
            faults.append("d2t does not hold offsets to ascending token ids")
    require(
        not faults, f"The weights in {name} do not match its {CONFIG}: {'; '.join(faults)}. Copy the head again, whole."
    )
