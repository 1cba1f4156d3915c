"""The target's features on disk, a file for each sample, which all ranks share and a resumed run finds again."""

import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from heads.errors import require
from heads.files import replacing
from heads.weights import hash_json
from trainer.ranks import Ranks

FORMAT_VERSION = 1


class FeatureCache:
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
        """None also for a file that is cut short, which is then written again."""
        try:
            return load(self._path(key).read_bytes())["features"]
        except (FileNotFoundError, SafetensorError):
            return None

    def put(self, key: bytes, features: Tensor) -> None:
        with replacing(self._path(key)) as pending:
            save_file({"features": features.cpu().contiguous()}, pending)

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()[:32]}.safetensors"
