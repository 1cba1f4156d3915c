"""The data section of a recipe. It needs no torch, so that bad data can be reported before that loads."""

from dataclasses import dataclass
from typing import Literal

from spec_common.errors import require, require_not_negative, require_positive


@dataclass
class SourceConfig:
    """One entry of data.mix.

    Args:
        path: As data.path.
        weight: Its share of the chats. Without weights, each source has the share that its size gives it.
        subset: As data.subset.
        split: As data.split.
        rows: As data.rows.
    """

    path: str
    weight: float | None = None
    subset: str | None = None
    split: str = "train"
    rows: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "weight", "rows", prefix=f"For {self.path}, ")


@dataclass
class DataConfig:
    """What the head learns from.

    Args:
        path: A file, folder, glob or Hub data set of chats, prompts, texts or tokens. Without it or a mix, the target
            writes the prompts. Setting it resets the subset, split, rows, mix and chats of a base recipe.
        subset: The subset of a Hub data set.
        split: The split of a Hub data set.
        rows: Read only so many of the first rows. A Hub data set is then streamed, not downloaded.
        mix: Several sources in place of path, such as [{path: logs.jsonl, weight: 3}, {path: acme/chats, weight: 1}].
        skip_bad_rows: Count the rows that are broken and go on, rather than stop at the first.
        chats: How many chats to draw from the data (default: all), or to have the target write.
        replies: Who writes the replies. A head should learn what the target says, so keep `target` unless the
            data's replies came from it.
        temperature: The temperature of the target's replies.
        max_length: The most tokens in a sample, prompt included.
        max_prompt_tokens: The most tokens in a prompt that the target writes.
        max_reply_tokens: The most tokens in a reply that the target writes.
        batch_size: How many texts the target writes at once, on each rank.
        server: The URL of an OpenAI-compatible server that runs the target, to write in its place.
        server_model: The target's name on that server, if it has several models.
    """

    path: str | None = None
    subset: str | None = None
    split: str = "train"
    rows: int | None = None
    mix: list[SourceConfig] | None = None
    skip_bad_rows: bool = False
    chats: int | None = None
    replies: Literal["target", "data"] = "target"
    temperature: float = 0.0
    max_length: int = 2048
    max_prompt_tokens: int = 256
    max_reply_tokens: int = 1024
    batch_size: int = 144
    server: str | None = None
    server_model: str | None = None

    def __post_init__(self) -> None:
        lengths = ("max_length", "max_prompt_tokens", "max_reply_tokens")
        require_positive(self, "chats", "batch_size", *lengths, prefix="data.")
        require_not_negative(self, "temperature", prefix="data.")
        require(self.server or not self.server_model, "data.server_model needs a server. Set data.server too.")
        require(
            not self.server or self.replies == "target",
            "With data.replies 'data', data.server has nothing to write. Remove one of the two.",
        )
        require(not (self.path and self.mix), "data.path and data.mix are both set. Move the path into the mix.")
        require(len({one.weight is None for one in self.sources}) < 2, "Give a weight to all of data.mix, or to none.")
        require(
            self.path or (self.subset, self.split, self.rows) == (None, "train", None),
            "data.subset, data.split and data.rows apply to data.path. Set it, or reset them to null, train and null.",
        )
        if not self.sources:
            require(self.chats, "There is no data. Set data.path, or data.chats for the target to write that many.")
            require(
                self.replies == "target" and not self.skip_bad_rows,
                "data.replies and data.skip_bad_rows apply to a data set. Set data.path, or reset them.",
            )

    @property
    def sources(self) -> list[SourceConfig]:
        return [SourceConfig(self.path, None, self.subset, self.split, self.rows)] if self.path else self.mix or []
