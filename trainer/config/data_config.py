"""Defines the data section of a recipe. It does not import torch, so that bad data is reported at once."""

from typing import Any, Literal

from spec_common.data.values import is_json
from spec_common.errors import require
from spec_common.typed_config import NonNegative, PathText, Positive, config


@config(prefix="In data.mix, ")
class SourceConfig:
    """Each entry of data.mix has these keys.

    Args:
        path: The same as data.path.
        weight: Its share of the chats. Without weights, each source's share is in proportion to its size.
        subset: The same as data.subset.
        split: The same as data.split.
        rows: The same as data.rows.
        field: The same as data.field.
    """

    path: PathText
    weight: Positive[float] | None = None
    subset: str | None = None
    split: str = "train"
    rows: Positive[int] | None = None
    field: str | None = None

    def __post_init__(self) -> None:
        _check_field(self.field, "In data.mix, field")


def _check_field(field: str | None, what: str) -> None:
    require(
        field is None or all(map(str.strip, field.split("."))),
        f"{what} is {field!r}, which has an empty name. Join the names with single dots, as in payload.request.",
    )


@config(prefix="data.")
class DataConfig:
    """Sets the training data.

    Args:
        path: A file, folder, glob or Hub data set of chats, logs, prompts, texts or tokens. Without it or a mix, the
            target generates the prompts. Setting it resets a base recipe's field, subset, split, rows, mix, chats and
            invent.
        field: Where in each row the chat or the logged call is, as a dotted path such as payload.request.
        subset: The subset of a Hub data set.
        split: The split of a Hub data set.
        rows: Read only this many rows from the start. A Hub data set is then streamed, not downloaded.
        mix: Several sources in place of path, such as [{path: logs.jsonl, weight: 3}, {path: acme/chats, weight: 1}].
        skip_bad_rows: Count and skip malformed rows, rather than stop at the first.
        chats: How many chats to sample from the data (default: all), or to have the target generate. With minutes,
            it is only a limit.
        invent: With no data, what the target invents. `prompts` are whatever it writes in an empty user's turn, which
            is mostly short requests for advice. `tasks` begin from our seeds for summaries, questions, translation,
            code, mathematics and more, some with long contexts or a second turn.
        replies: Where the replies come from. A head should learn what the target says, so keep `target` unless the
            target generated the data's replies.
        history: What a later turn of a chat follows. With `data` it follows the data's replies, and each generated
            reply is a sample. With `target` it follows the target's own, and the turns share one sample wherever the
            template keeps them as they were generated. Setting data.replies resets it.
        chat_template_kwargs: Variables for the chat template, such as {"enable_thinking": false}. Use those that you
            will serve with. A row's column of this name overrides them.
        temperature: The temperature of the target's replies.
        precision: With `fastest`, a CPU generates with int8 weights and a 16-bit KV cache, which takes a second copy
            of the target. A GPU is fastest in target.dtype. Validation always uses the exact target.
        max_length: The maximum number of tokens in a sample, prompt included.
        max_prompt_tokens: The maximum number of tokens in a prompt that the target generates.
        max_reply_tokens: The maximum number of tokens in a reply that the target generates.
        batch_size: How many texts the target generates at once, on each rank.
        server: The URL of an OpenAI-compatible server that runs the target. It then does the generating.
        server_model: The target's name on that server, if the server has several models.
    """

    path: PathText | None = None
    subset: str | None = None
    split: str = "train"
    rows: Positive[int] | None = None
    mix: list[SourceConfig] | None = None
    skip_bad_rows: bool = False
    chats: Positive[int] | None = None
    invent: Literal["prompts", "tasks"] = "prompts"
    replies: Literal["target", "data"] = "target"
    temperature: NonNegative[float] = 0.0
    precision: Literal["exact", "fastest"] = "exact"
    max_length: Positive[int] = 2048
    max_prompt_tokens: Positive[int] = 256
    max_reply_tokens: Positive[int] = 1024
    batch_size: Positive[int] = 144
    server: str | None = None
    server_model: str | None = None
    history: Literal["data", "target"] = "data"
    chat_template_kwargs: dict[str, Any] | None = None
    field: str | None = None

    def __post_init__(self) -> None:
        _check_field(self.field, "data.field")
        require(
            self.path or not self.field, "data.field applies to data.path. Set that, or give each of a mix a field."
        )
        self.chat_template_kwargs = self.chat_template_kwargs or None
        require(
            is_json(self.chat_template_kwargs),
            "data.chat_template_kwargs has a name or a value that JSON cannot hold, such as a date. Put it in quotes.",
        )
        require(self.server or not self.server_model, "data.server_model needs a server. Set data.server too.")
        require(
            not self.server or self.replies == "target",
            "With data.replies 'data', data.server has nothing to generate. Remove one of the two.",
        )
        require(
            self.history == "data" or self.replies == "target",
            "With data.replies 'data', the target generates no history. Set data.history to 'data' too.",
        )
        require(not (self.path and self.mix), "data.path and data.mix are both set. Move the path into the mix.")
        require(
            not self.sources or self.invent == "prompts",
            "data.invent applies only without data. Remove it, or the data.",
        )
        num_weighted = sum(source.weight is not None for source in self.sources)
        require(num_weighted in (0, len(self.sources)), "Give a weight to all of data.mix, or to none.")
        require(
            self.path or (self.subset, self.split, self.rows) == (None, "train", None),
            "data.subset, data.split and data.rows apply to data.path. Set it, or reset them to null, train and null.",
        )
        if not self.sources:
            require(
                self.replies == "target" and not self.skip_bad_rows,
                "data.replies and data.skip_bad_rows apply to a data set. Set data.path, or reset them.",
            )

    @property
    def sources(self) -> list[SourceConfig]:
        """Returns the data sets to read. There are none if the target generates the prompts."""
        if self.path:
            return [SourceConfig(self.path, None, self.subset, self.split, self.rows, self.field)]
        return self.mix or []
