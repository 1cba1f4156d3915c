"""What a run keeps on disk."""

from dataclasses import asdict
from pathlib import Path

import yaml

from heads.errors import require
from heads.files import check_writable, write_text
from trainer.recipe import Recipe, flatten


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.data = path / "data"
        self.questions = path / "validation.jsonl"
        self.checkpoint = path / "last.ckpt"
        self.head = path / "head"

    def check(self, recipe: Recipe, resume: bool) -> None:
        """Trained weights are never overwritten by another run. Data alone is reused where it still fits."""
        check_writable(self.recipe)
        if not (self.checkpoint.exists() or self.head.exists()):
            return
        require(resume, f"{self.path} holds an earlier run. Add --resume to go on with it, or choose another --output.")
        require(self.recipe.exists(), f"{self.path} has lost its {self.recipe.name}. Choose another --output.")
        before = dict(flatten(yaml.safe_load(self.recipe.read_bytes())))
        changes = [
            f"{key} was {before[key]} and is now {value}"
            for key, value in flatten(asdict(recipe))
            if before.get(key, value) != value and not key.startswith("wandb.")
        ]
        require(
            not changes,
            f"The run in {self.path} had another recipe: {'; '.join(changes)}. "
            f"Resume with --recipe {self.recipe}, or choose another --output. To train anew on the data that is "
            f"already written, first delete {self.checkpoint} and {self.head}.",
        )

    def save_recipe(self, recipe: Recipe) -> None:
        write_text(self.recipe, yaml.safe_dump(asdict(recipe), sort_keys=False))
