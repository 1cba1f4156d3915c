"""Everything that decides a run. The docstrings are the text of `fit --help`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from decode.tree import TreeShape
from heads import Eagle3Config, HeadConfig
from heads.errors import require, require_not_negative, require_positive


@dataclass
class TargetConfig:
    """The frozen model that the head drafts for.

    Args:
        model: A Hub name or a folder.
        dtype: auto is float32 on a CPU and half precision on a GPU. With half precision the head computes
            in bfloat16, and its weights, moments and loss stay in float32.
    """

    model: str = ""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "float64"] = "auto"

    def __post_init__(self) -> None:
        require(self.model, "target.model is not set. Give a Hub name or a folder.")


@dataclass
class DataConfig:
    """What the head learns from.

    Args:
        path: A file, folder, glob or Hub data set of chats or prompts. Without it the target writes the prompts.
        subset: The subset of a Hub data set.
        split: The split of a Hub data set.
        chats: How many chats to draw from the data (default: all), or to have the target write.
        replies: Who writes the replies. A head should learn what the target says, so keep `target` unless the
            data's replies came from it.
        temperature: The temperature of the target's replies.
        max_length: The most tokens in a sample, prompt included.
        max_prompt_tokens: The most tokens in a prompt that the target writes.
        max_reply_tokens: The most tokens in a reply that the target writes.
        batch_size: How many texts the target writes at once.
    """

    path: str | None = None
    subset: str | None = None
    split: str = "train"
    chats: int | None = None
    replies: Literal["target", "data"] = "target"
    temperature: float = 0.0
    max_length: int = 2048
    max_prompt_tokens: int = 256
    max_reply_tokens: int = 1024
    batch_size: int = 144

    def __post_init__(self) -> None:
        lengths = ("max_length", "max_prompt_tokens", "max_reply_tokens")
        require_positive(self, "chats", "batch_size", *lengths, prefix="data.")
        require_not_negative(self, "temperature", prefix="data.")
        if self.path is None:
            require(self.chats, "There is no data. Set data.path, or data.chats for the target to write that many.")
            require(
                (self.replies, self.subset, self.split) == ("target", None, "train"),
                "data.replies, data.subset and data.split apply to a data set. Set data.path, or reset them "
                "to target, null and train.",
            )


@dataclass
class TrainConfig:
    """How it learns.

    Args:
        epochs: Passes over the data.
        batch_tokens: The most tokens in a batch, padding included. Memory grows with it.
        accumulate: Batches in one optimizer step.
        depth: How many draft steps are unrolled (EAGLE-3's training-time test). Time grows with it.
        optimizer: muon orthogonalises the steps of the hidden matrices, and leaves the rest to AdamW.
        lr: The peak learning rate. It warms up, holds, and then falls to 0.
        momentum: Lower it for a run of only a few hundred steps.
        warm_start: A head to go on training. It keeps its draft vocabulary.
        feature_cache_gib: RAM for keeping the target's features, which saves its pass in every epoch.
        checkpoint_steps: Steps between checkpoints.
    """

    epochs: int = 1
    batch_tokens: int = 8192
    accumulate: int = 1
    depth: int = 7
    optimizer: Literal["muon", "adamw"] = "muon"
    lr: float = 1e-3
    momentum: float = 0.9
    warm_start: str | None = None
    feature_cache_gib: float = 0.0
    checkpoint_steps: int = 500

    def __post_init__(self) -> None:
        counts = ("epochs", "batch_tokens", "accumulate", "depth", "checkpoint_steps")
        require_positive(self, "lr", *counts, prefix="train.")
        require_not_negative(self, "feature_cache_gib", prefix="train.")
        require(0 <= self.momentum < 1, f"train.momentum is {self.momentum}. Set it from 0 to below 1.")


@dataclass
class ValidationConfig:
    """How it is measured: by decoding held-out prompts with the runtime, with the recipe's tree.

    Args:
        prompts: How many prompts are held out of training.
        max_tokens: The most tokens in a reply.
        temperature: 0 is greedy.
        times: How often in the run, evenly spaced, with the last at its end.
    """

    prompts: int = 64
    max_tokens: int = 256
    temperature: float = 0.0
    times: int = 10

    def __post_init__(self) -> None:
        require_positive(self, "prompts", "max_tokens", "times", prefix="validation.")
        require_not_negative(self, "temperature", prefix="validation.")


@dataclass
class WandbConfig:
    """Where the charts go. W&B's own variables, such as WANDB_MODE and WANDB_ENTITY, apply too.

    Args:
        project: The project.
        name: The run. The default is the name of the output folder.
    """

    project: str = "headstart"
    name: str | None = None


@dataclass
class Recipe:
    """The keys of a recipe. Each can be overridden here.

    Args:
        seed: Decides the data, its order and the head's first weights.
    """

    target: TargetConfig
    data: DataConfig
    head: HeadConfig = field(default_factory=Eagle3Config)
    tree: TreeShape = field(default_factory=TreeShape)
    train: TrainConfig = field(default_factory=TrainConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 0

    def __post_init__(self) -> None:
        require_not_negative(self, "seed")
        require(
            self.data.max_length <= self.train.batch_tokens,
            f"A sample of data.max_length {self.data.max_length} would not fit train.batch_tokens "
            f"{self.train.batch_tokens}. Lower the one, or raise the other.",
        )
        require(
            self.data.chats is None or self.data.chats > self.validation.prompts,
            f"Holding out validation.prompts {self.validation.prompts} of data.chats {self.data.chats} leaves "
            "nothing to train on. Lower the one, or raise the other.",
        )
        require(
            self.tree.top_k <= self.head.draft_vocab_size,
            f"tree.top_k {self.tree.top_k} is more than head.draft_vocab_size. Lower it.",
        )


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys as the command line spells them, such as `train.lr`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
