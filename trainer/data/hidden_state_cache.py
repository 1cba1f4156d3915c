"""The target's features on disk, a file for each sample, which all ranks share and a resumed run finds again."""

import shutil
from pathlib import Path

from torch import Tensor

from heads.weights import hash_json
from spec_common.atomic_io import atomic_file
from spec_common.checksums import DamagedFileError, load_tensors, save_tensors
from spec_common.console import log
from spec_common.errors import InputError, require
from trainer.distributed.collectives import Ranks

FORMAT_VERSION = 1
CUT_SHORT = "file not fully covered"  # safetensors says this of a file with a whole header and too little data.


class HiddenStateCache:
    def __init__(self, root: Path, decided_by: object, most_bytes: int, budget_gib: float, ranks: Ranks) -> None:
        """All ranks make it together. What is under `root` from anything but `decided_by` is deleted."""
        needed = f"The feature cache may take {most_bytes / 2**30:.3g} GiB"
        advice = "set train.feature_cache_gib to 0, which computes the features in each epoch."
        require(
            most_bytes <= budget_gib * 2**30,
            f"{needed}, and train.feature_cache_gib is {budget_gib:g}. Raise it, or {advice}",
        )
        self.folder = root / hash_json([FORMAT_VERSION, decided_by])
        if ranks.leads:
            self.folder.mkdir(parents=True, exist_ok=True)
            for stale in set(root.glob("[0-9a-f]" * 16)) - {self.folder}:
                shutil.rmtree(stale)
            room = shutil.disk_usage(root).free + sum(file.stat().st_size for file in self.folder.iterdir())
            require(
                most_bytes <= room,
                f"{needed}, and the disk of {root} has room for {room / 2**30:.3g}. Free some, or {advice}",
            )
        ranks.gather()

    def get(self, key: bytes) -> Tensor | None:
        """Returns None for a file that is missing or cut short, as after a copy that was interrupted.

        Other damage is refused. Features that are computed again can differ in rounding, because they come from another
        batch, or from a prefill in place of decoding. The user decides whether to accept that.
        """
        path = self._path(key)
        try:
            tensors, _ = load_tensors(path)
            if "features" not in tensors:
                raise DamagedFileError("it holds no features")
        except FileNotFoundError:
            return None
        except DamagedFileError as error:
            if CUT_SHORT in str(error) or not path.stat().st_size:
                log.print(f"{path} is cut short, so its features are computed again. They may differ in rounding.")
                return None
            raise InputError(
                f"{path} is damaged: {error}. Delete it, or all of {self.folder.parent}, and add --resume. "
                "The features are then computed again, and may differ in rounding."
            ) from error
        return tensors["features"]

    def put(self, key: bytes, hidden_states: Tensor) -> None:
        with atomic_file(self._path(key), tidy=False) as pending:
            save_tensors(pending, {"features": hidden_states.cpu().contiguous()}, {})

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()[:32]}.safetensors"
