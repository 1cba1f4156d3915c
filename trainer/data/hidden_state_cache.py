"""Caches the target's hidden states on disk, in one file for each sample. All ranks and resumed runs share it."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from heads.weights import hash_json
from spec_common.atomic_io import atomic_file
from spec_common.checksums import DamagedFileError, load_tensors, save_tensors
from spec_common.console import log
from spec_common.errors import InputError, require
from trainer.distributed.collectives import Ranks

FORMAT_VERSION = 1
TENSOR_NAME = "features"
TRUNCATED = "file not fully covered"  # safetensors says this of a file with a whole header and too little data.


class HiddenStateCache:
    """Stores hidden states in a folder named by the hash of all that they depend on, apart from their tokens."""

    def __init__(
        self, root: Path, inputs: object, max_bytes: int, budget_gib: float, ranks: Ranks, earlier_inputs: object = None
    ) -> None:
        """Must be called on all ranks. It deletes the caches under `root` that were made for other `inputs`.

        Earlier releases hashed the data too. If the folder of those `earlier_inputs` exists, it is used.
        """
        needed = f"The hidden-state cache may take {max_bytes / 2**30:.3g} GiB"
        advice = "set train.feature_cache_gib to 0, which computes the hidden states in each epoch."
        require(
            max_bytes <= budget_gib * 2**30,
            f"{needed}, and train.feature_cache_gib is {budget_gib:g}. Raise it, or {advice}",
        )
        earlier_folder = root / hash_json([FORMAT_VERSION, earlier_inputs])
        self.folder = earlier_folder if earlier_folder.exists() else root / hash_json([FORMAT_VERSION, inputs])
        self.was_filled = any(self.folder.glob("*"))  # whether it held anything when it was opened
        if ranks.leads:
            self.folder.mkdir(parents=True, exist_ok=True)
            for stale in set(root.glob("[0-9a-f]" * 16)) - {self.folder}:
                shutil.rmtree(stale)
            stored_bytes = sum(file.stat().st_size for file in self.folder.iterdir())
            available_bytes = shutil.disk_usage(root).free + stored_bytes
            require(
                max_bytes <= available_bytes,
                f"{needed}, and the disk of {root} has room for {available_bytes / 2**30:.3g} GiB. "
                f"Free some, or {advice}",
            )
        ranks.gather()

    def get(self, key: bytes) -> Tensor | None:
        """Returns None for a file that is missing or cut short, as after a copy that was interrupted.

        Other damage is an error. Recomputed hidden states can differ in rounding, because they come from another batch,
        or from a prefill instead of decode steps. The user decides whether to accept that.
        """
        path = self._path(key)
        try:
            tensors, _ = load_tensors(path)
            if TENSOR_NAME not in tensors:
                raise DamagedFileError("it holds no hidden states")
        except FileNotFoundError:
            return None
        except DamagedFileError as error:
            if TRUNCATED in str(error) or not path.stat().st_size:
                log.print(f"{path} is cut short, so its hidden states are recomputed. They may differ in rounding.")
                return None
            raise InputError(
                f"{path} is damaged: {error}. Delete it, or all of {self.folder.parent}, and add --resume. "
                "The hidden states are then recomputed, and may differ in rounding."
            ) from error
        return tensors[TENSOR_NAME]

    def put(self, key: bytes, hidden_states: Tensor) -> None:
        with atomic_file(self._path(key), tidy=False) as pending:
            save_tensors(pending, {TENSOR_NAME: hidden_states.cpu().contiguous()}, {})

    def keep_only(self, keys: Iterable[bytes]) -> None:
        for path in set(self.folder.glob("*.safetensors")) - set(map(self._path, keys)):
            path.unlink()

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()[:32]}.safetensors"
