"""What a run keeps on disk."""

from pathlib import Path

import yaml

from heads.errors import require
from heads.files import check_writable, write_text
from trainer.recipe import SOLE_HEAD, Lineup, flatten


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.data = path / "data"
        self.questions = path / "validation.jsonl"
        self.checkpoint = path / "last.ckpt"
        self.results = path / "results.json"
        self.plot = path / "comparison.png"

    def head(self, name: str) -> Path:
        return self.path / "head" if name == SOLE_HEAD else self.path / "heads" / name

    def check(self, lineup: Lineup, resume: bool) -> None:
        """Trained weights are never overwritten by another run. Data alone is reused where it still fits."""
        check_writable(self.recipe)
        trained = [path for path in (self.checkpoint, self.path / "head", self.path / "heads") if path.exists()]
        if not trained:
            return
        require(resume, f"{self.path} holds an earlier run. Add --resume to go on with it, or choose another --output.")
        require(self.recipe.exists(), f"{self.path} has lost its {self.recipe.name}. Choose another --output.")
        earlier, now = yaml.safe_load(self.recipe.read_bytes()), lineup.as_dict()
        # The heads' order too, since a checkpoint holds them by it.
        before, after = (dict(flatten(keys), heads=list(keys.get("heads", ()))) for keys in (earlier, now))
        changes = [
            f"{key} was {before[key]} and is now {value}"
            for key, value in after.items()
            if before.get(key, value) != value and not key.startswith("wandb.")
        ]
        require(
            not changes,
            f"The run in {self.path} had another recipe: {'; '.join(changes)}. "
            f"Resume with --recipe {self.recipe}, or choose another --output. To train anew on the data that is "
            f"already written, first delete {' and '.join(map(str, trained))}.",
        )

    def save_recipe(self, lineup: Lineup) -> None:
        write_text(self.recipe, yaml.safe_dump(lineup.as_dict(), sort_keys=False))
