"""Describes what the stages work on: the model's shapes, the load, and the files that they share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decode.core.tree import TreeShape

# One line of the report. It has a "name", "passed" and "figures", and a "failure" if it did not pass.
Check = dict[str, Any]

SMALL_TREE = TreeShape(3, 4, 7)


@dataclass(frozen=True)
class Sizes:
    """Holds the sizes of the load for one model's shapes. Lengths are in tokens."""

    positions: int
    tree: TreeShape
    batch_size: int
    prompt_length: int
    reply_length: int
    long_prompt_length: int
    chats: int
    turn_length: int  # of each message in a chat
    disk_gib: float  # for the model, the head and the training run together
    recipe_changes: tuple[str, ...] = ()  # the flags that scale the 8B recipe down


def _smaller_recipe(draft_vocab_size: int, batch_tokens: int) -> tuple[str, ...]:
    return (
        "--head.taps=null",
        f"--head.draft_vocab_size={draft_vocab_size}",
        f"--tree.depth={SMALL_TREE.depth}",
        f"--tree.top_k={SMALL_TREE.top_k}",
        f"--tree.tokens={SMALL_TREE.tokens}",
        f"--train.depth={SMALL_TREE.depth}",
        f"--data.max_length={batch_tokens}",
        f"--train.batch_tokens={batch_tokens}",
        "--train.accumulate=2",
    )


SIZES = {
    "8b": Sizes(
        positions=131072,
        tree=TreeShape(7, 8, 59),
        batch_size=64,
        prompt_length=1024,
        reply_length=256,
        long_prompt_length=32768,
        chats=400,
        turn_length=128,
        disk_gib=32,
    ),
    "135m": Sizes(
        positions=8192,
        tree=SMALL_TREE,
        batch_size=8,
        prompt_length=32,
        reply_length=48,
        long_prompt_length=2048,
        chats=40,
        turn_length=16,
        disk_gib=2,
        recipe_changes=_smaller_recipe(draft_vocab_size=8192, batch_tokens=512),
    ),
    "tiny": Sizes(
        positions=1024,
        tree=SMALL_TREE,
        batch_size=4,
        prompt_length=24,
        reply_length=32,
        long_prompt_length=512,
        chats=24,
        turn_length=8,
        disk_gib=0.1,
        recipe_changes=_smaller_recipe(draft_vocab_size=128, batch_tokens=128),
    ),
}


@dataclass(frozen=True)
class Job:
    folder: Path
    shapes: str
    dtype: str

    @property
    def sizes(self) -> Sizes:
        return SIZES[self.shapes]

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def head(self) -> Path:
        return self.folder / "head"

    @property
    def chats(self) -> Path:
        return self.folder / "chats.jsonl"

    @property
    def run(self) -> Path:
        return self.folder / "run"

    def results(self, stage: str) -> Path:
        return self.folder / f"{stage}.json"


def make_check(name: str, figures: dict[str, float | None], failure: str | None = None) -> Check:
    """Returns a line of the report, without the figures that could not be measured."""
    measured = {key: value for key, value in figures.items() if value is not None}
    check = {"name": name, "passed": failure is None, "figures": measured}
    return check if failure is None else check | {"failure": failure}
