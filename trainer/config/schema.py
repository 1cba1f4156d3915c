"""Everything that decides a run. The docstrings are the text of `fit --help`."""

from dataclasses import dataclass, field
from typing import Literal

from decode.core.sampling_params import SamplingParams
from decode.core.tree import TreeShape
from heads import HeadConfig
from heads.formats.engines import FORMATS
from spec_common.errors import require, require_not_negative, require_positive
from trainer.config.data_config import DataConfig
from trainer.config.data_config import SourceConfig as SourceConfig
from trainer.config.loss import LossConfig

UNROLLED_DEPTH = 7  # EAGLE-3's


@dataclass
class TargetConfig:
    """The frozen model that the head drafts for.

    Args:
        model: A Hub name or a folder. Another model resets the head.taps and head.mask_token_id of a base recipe.
        dtype: auto is float32 on a CPU and half precision on a GPU. With half precision, or with auto on a CPU
            that has instructions for it, the head computes in bfloat16. Its weights, moments and loss stay in float32.
        adapter: A LoRA adapter that the model is served with, as a Hub name or a folder.
        gpus: How many GPUs each rank spreads its copy of the model over, for one that a single GPU cannot hold.
    """

    model: str = ""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "float64"] = "auto"
    adapter: str | None = None
    gpus: int = 1

    def __post_init__(self) -> None:
        require_positive(self, "gpus", prefix="target.")
        require(self.model, "target.model is not set. Give a Hub name or a folder.")


@dataclass
class TrainConfig:
    """How it learns.

    Args:
        epochs: Passes over the data.
        batch_tokens: The most tokens in a batch. Memory grows with it.
        accumulate: Batches in one optimizer step, on all ranks together. More ranks than that share the batches.
        depth: How many draft steps are unrolled, for a head that reuses its weights at each (default: 7). Time
            grows with it. Other heads train every depth that they have.
        anchor_stride: Begin a draft at every so many reply tokens. It saves time where a draft is dear, as DFlash's is.
        optimizer: muon orthogonalises the steps of the hidden matrices, and leaves the rest to AdamW. sgd is for
            checks, since it shows a wrongly scaled gradient.
        lr: The peak learning rate. It warms up, holds, and then falls to 0.
        momentum: Lower it for a run of only a few hundred steps.
        max_gradient_norm: Each head's gradient is clipped to this.
        warm_start: A head to go on training, ours or a published one. It keeps its draft vocabulary, and gives
            the keys under head that are left at their defaults.
        feature_cache_gib: Disk space for keeping the target's features, which saves its pass in every epoch.
        checkpoint_activations: Run the head's passes again in the backward pass, which trades time for memory.
        compile: Compile the head's passes with torch.compile.
        checkpoint_steps: Steps between checkpoints.
    """

    epochs: int = 1
    batch_tokens: int = 8192
    accumulate: int = 1
    depth: int | None = None
    anchor_stride: int = 1
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    lr: float = 1e-3
    momentum: float = 0.9
    max_gradient_norm: float = 1.0
    warm_start: str | None = None
    feature_cache_gib: float = 0.0
    checkpoint_activations: bool = False
    compile: bool = False
    checkpoint_steps: int = 500

    def __post_init__(self) -> None:
        counts = ("epochs", "batch_tokens", "accumulate", "depth", "anchor_stride", "checkpoint_steps")
        require_positive(self, "lr", "max_gradient_norm", *counts, prefix="train.")
        require_not_negative(self, "feature_cache_gib", prefix="train.")
        require(0 <= self.momentum < 1, f"train.momentum is {self.momentum}. Set it from 0 to below 1.")


@dataclass
class ParallelConfig:
    """How the work is shared. None of this changes what is learnt.

    Args:
        ranks: Processes on each node. The default is what torchrun or SLURM has started, else as many as the GPUs
            allow, or one on a CPU.
        zero_stage: What DeepSpeed shards: 1 the optimizer's state, 2 also the gradients, 3 also the weights.
            The default is 2 for several ranks, and no DeepSpeed for one.
        offload_optimizer: Keep the optimizer's state in the host's memory.
        deepspeed_config: A JSON file with further settings for DeepSpeed.
    """

    ranks: int | None = None
    zero_stage: Literal[1, 2, 3] | None = None
    offload_optimizer: bool = False
    deepspeed_config: str | None = None

    def __post_init__(self) -> None:
        require_positive(self, "ranks", prefix="parallel.")


@dataclass(frozen=True)
class TreeConfig(TreeShape):
    """The tree that is validated, saved with the head and served by default.

    Args:
        static: Draft the same ranks in every step, as Medusa's paper does: those accepted most often on the
            held-out prompts. Otherwise each step takes the likeliest nodes.
    """

    static: bool = False

    @property
    def shape(self) -> TreeShape:
        return TreeShape(self.depth, self.top_k, self.tokens)


@dataclass
class ValidationConfig:
    """How it is measured: the target answers held-out prompts once, and the runtime replays that with each head.

    Args:
        prompts: How many prompts are held out of training.
        max_tokens: The most tokens in a reply.
        temperature: 0 is greedy.
        times: How often in the run, evenly spaced, with the last at its end.
        timed_prompts: How many of the prompts are decoded live at the end, to measure speed.
    """

    prompts: int = 64
    max_tokens: int = 256
    temperature: float = 0.0
    times: int = 10
    timed_prompts: int = 4

    def __post_init__(self) -> None:
        require_positive(self, "prompts", "max_tokens", "times", "timed_prompts", prefix="validation.")
        require_not_negative(self, "temperature", prefix="validation.")

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(self.max_tokens, self.temperature, seed=0)


@dataclass
class WandbConfig:
    """Where the charts go. W&B's own variables, such as WANDB_MODE and WANDB_ENTITY, apply too.

    Args:
        project: The project.
        name: The run. The default is the name of the output folder.
        log_head: At the end, upload the best head as an artifact.
    """

    project: str = "headstart"
    name: str | None = None
    log_head: bool = False


@dataclass
class Recipe:
    """The keys of a recipe. Each can be overridden here.

    Args:
        seed: Decides the data, its order and the head's first weights.
        export: Formats to export the best head in at the end, such as vllm or [vllm, sglang]. See `export --help`.
    """

    target: TargetConfig
    data: DataConfig
    head: HeadConfig
    tree: TreeConfig = field(default_factory=TreeConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 0
    export: list[str] | str | None = None

    def __post_init__(self) -> None:
        require_not_negative(self, "seed")
        for name in self.exports:
            require(name in FORMATS, f"export has {name!r}. Choose from {', '.join(FORMATS)}.")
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
            self.tree.top_k <= (self.head.draft_vocab_size or self.tree.top_k),
            f"tree.top_k {self.tree.top_k} is more than head.draft_vocab_size. Lower it.",
        )
        if most := self.head.max_depth:
            drafts = f"This {self.head.kind} head drafts {most} tokens"
            require(self.tree.depth <= most, f"{drafts}, and tree.depth is {self.tree.depth}. Lower tree.depth.")
            require(
                self.train.depth in (None, most),
                f"{drafts} and trains them all, but train.depth is {self.train.depth}. Set train.depth to null.",
            )

    @property
    def exports(self) -> list[str]:
        return [self.export] if isinstance(self.export, str) else self.export or []

    @property
    def depth(self) -> int:
        """How many depths are trained."""
        return self.head.max_depth or self.train.depth or UNROLLED_DEPTH
