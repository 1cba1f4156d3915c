"""Reads users' files and Hub data sets, and gives every row one shape."""

import glob
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from decode.chats import Chat, to_chat
from decode.console import log
from decode.source import ModelSource
from heads.errors import InputError, first_line, require
from trainer.recipe import DataConfig

BUILDERS = {".jsonl": "json", ".json": "json", ".parquet": "parquet"}
CATEGORY_COLUMNS = ("category", "source")
SHAPES = 'Write rows like {"messages": [{"role": "user", "content": "Hi"}]}, ShareGPT\'s, or {"prompt": "Hi"}.'


class ChatFile(Sequence[Chat]):
    """The chosen rows, in a seeded order. They stay on disk, and are all checked before any long work."""

    def __init__(self, config: DataConfig, source: ModelSource, seed: int) -> None:
        assert config.path is not None
        self.name, self.rows = config.path, _load(config.path, config.subset, config.split)
        rows = range(len(self.rows))
        self.order = random.Random(seed).sample(rows, len(rows[: config.chats]))
        if len(self) < len(rows):
            log.print(f"Drawing {len(self):,} of the {len(rows):,} chats in {self.name}; data.chats sets how many.")
        answered = False
        for row, chat in zip(self.order, self, strict=True):
            answered |= any(message["role"] == "assistant" for message in chat)
            try:
                source.chat_text(chat, add_generation_prompt=False)
            except InputError as error:
                raise InputError(f"{self.name}, row {row + 1}: {error}") from None
        require(
            config.replies == "target" or answered,
            f"data.replies is 'data', but {self.name} has no assistant turns. Set it to 'target'.",
        )

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: Any) -> Any:
        row = self.order[index]
        try:
            return to_chat(self.rows[row])
        except InputError as error:
            raise InputError(f"{self.name}, row {row + 1}: {error}. {SHAPES}") from None

    def category(self, index: int) -> str | None:
        """Fit to be part of a chart's name."""
        row = self.rows[self.order[index]]
        name = next((row[column] for column in CATEGORY_COLUMNS if row.get(column) is not None), "")
        return re.sub(r"[^\w-]+", "_", str(name))[:64] or None


def _load(path: str, subset: str | None, split: str) -> Any:
    import datasets  # slow to import, and a run without data needs none

    datasets.disable_progress_bars()
    local = Path(path).expanduser()
    found = sorted(local.iterdir()) if local.is_dir() else [local] if local.exists() else _matches(local)
    files = [file for file in found if _builder(file)]
    builders = {_builder(file) for file in files}
    # A Hub name is owner/name. Anything else was meant as a path.
    if found or local.exists() or _builder(local) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        require(found or local.exists(), f"There is no file at {path}. Check data.path.")
        require(
            len(builders) == 1,
            f"{path} should hold files of one type, among {', '.join(BUILDERS)}. Point data.path at such files.",
        )
        require(
            (subset, split) == (None, "train"),
            f"data.subset and data.split choose within a Hub data set, and {path} is local. "
            "Set --data.subset null --data.split train.",
        )
    try:
        if files:
            names = [glob.escape(str(file)) for file in files]
            return datasets.load_dataset(builders.pop(), data_files=names, split="train")
        return datasets.load_dataset(path, subset, split=split)
    except Exception as error:  # datasets passes on the errors of Arrow, pandas and the Hub client
        advice = SHAPES if files else "Check data.path, data.subset and data.split; if it is gated, `hf auth login`."
        raise InputError(f"Cannot read {path}: {first_line(error.__cause__ or error)} {advice}") from error


def _matches(pattern: Path) -> list[Path]:
    return [Path(name) for name in sorted(glob.glob(str(pattern)))]


def _builder(file: Path) -> str | None:
    return BUILDERS.get(Path(file.name.lower().removesuffix(".gz")).suffix)
