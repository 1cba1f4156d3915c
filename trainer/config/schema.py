"""Defines the sections of a recipe. Their docstrings are the text of `fit --help`."""

from dataclasses import field
from typing import Annotated, Literal

from decode.core.sampling_params import SamplingParams
from decode.core.tree import TreeShape
from heads import HeadConfig
from heads.formats.engines import FORMATS
from spec_common.errors import require
from spec_common.typed_config import NonNegative, PathText, Positive, Range, config
from trainer.config.data_config import DataConfig
from trainer.config.loss import LossConfig

DEFAULT_UNROLL_DEPTH = 7  # as in the EAGLE-3 paper


@config(prefix="target.")
class TargetConfig:
    """Names the target: the frozen model that the head drafts for.

    Args:
        model: A Hub name or a folder. Changing it resets the target.revision, head.taps and head.mask_token_id of a
            base recipe.
        revision: A branch, tag or commit of a model on the Hub (default: main). The head records its commit.
        dtype: auto is float32 on a CPU and half precision on a GPU. The head computes in bfloat16 if the target is
            in half precision, or with auto on a CPU that has bfloat16 instructions. The head's weights, optimizer
            state and loss stay in float32.
        adapter: A LoRA adapter that the model is served with, as a Hub name or a folder.
        tensor_parallel: How many ranks share one copy of the model, each with a part of every layer. Raise it if one
            GPU cannot hold the model. Every rank also trains the head. Setting it resets a base recipe's target.gpus.
        gpus: How many GPUs each rank spreads its own copy of the model over. The layers then run in turn, so use it
            only for a model that tensor_parallel refuses. Setting it resets a base recipe's target.tensor_parallel.
    """

    model: PathText = ""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "float64"] = "auto"
    adapter: PathText | None = None
    gpus: Positive[int] = 1
    revision: str | None = None
    tensor_parallel: Positive[int] = 1

    def __post_init__(self) -> None:
        require(self.model, "target.model is not set. Give a Hub name or a folder.")
        require(
            self.tensor_parallel == 1 or self.gpus == 1,
            "target.tensor_parallel and target.gpus are two ways to split the model. Set one of them to 1.",
        )


@config(prefix="train.")
class TrainConfig:
    """Sets how the head is trained.

    Args:
        epochs: Passes over the data. With minutes, it is only a limit, and by default there is none. Raise it
            with --resume to extend a finished run.
        batch_tokens: The maximum number of tokens in a batch. Memory use grows with it.
        accumulate: Batches in one optimizer step, across all ranks. If there are more ranks, they split the batches.
        depth: How many draft steps are unrolled, for a head that reuses its weights at each step (default: 7).
            Training time grows with it. Other heads train every depth that they have.
        anchor_stride: Start a draft at every Nth reply token. This saves time where drafts are expensive, as
            DFlash's are.
        optimizer: muon orthogonalises the updates of the hidden matrices, and uses AdamW for the other weights. sgd
            is for testing, since it reveals a wrongly scaled gradient.
        lr: The peak learning rate. The schedule warms up, stays constant, and then decays to 0.
        momentum: The optimizer's momentum. Lower it for a run of only a few hundred steps.
        muon_rows: Muon orthogonalises strips of at most this many rows, which is much faster for a wide head. null
            is whole matrices.
        freeze_output: Keep a head's own output layer frozen, as the target's is for a head that has none. That is
            faster, and a rare token keeps its pretrained row.
        max_gradient_norm: Each head's gradient is clipped to this norm.
        warm_start: A head to continue training, from Headstart or published elsewhere. It supplies the keys under
            head that are left at their defaults. It keeps its draft vocabulary, and a larger head.draft_vocab_size
            adds tokens from the new replies. It is validated first, and is saved unchanged unless training beats it.
        feature_cache_gib: Disk space for caching the target's hidden states, so that later epochs skip its forward
            pass.
        checkpoint_activations: Recompute the head's activations in the backward pass, which trades time for memory.
        compile: Compile the head with torch.compile.
        checkpoint_steps: Steps between checkpoints.
    """

    epochs: Positive[int] | None = 1
    batch_tokens: Positive[int] = 8192
    accumulate: Positive[int] = 1
    depth: Positive[int] | None = None
    anchor_stride: Positive[int] = 1
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    lr: Positive[float] = 1e-3
    momentum: Annotated[float, Range(ge=0, lt=1)] = 0.9
    max_gradient_norm: Positive[float] = 1.0
    warm_start: PathText | None = None
    feature_cache_gib: NonNegative[float] = 0.0
    checkpoint_activations: bool = False
    compile: bool = False
    checkpoint_steps: Positive[int] = 500
    muon_rows: Positive[int] | None = None
    freeze_output: bool = False

    def __post_init__(self) -> None:
        require(self.optimizer == "muon" or not self.muon_rows, "train.muon_rows applies only to Muon. Set it to null.")


@config(prefix="parallel.")
class ParallelConfig:
    """Sets how training is distributed. These keys change only the rounding, and not what the head is taught. In half
    precision that rounding can flip a near-tie, so the target may generate other replies on another number of ranks.

    Args:
        ranks: Processes on each node. The default is what torchrun or SLURM has started, else as many as the GPUs
            allow, or on a CPU target.tensor_parallel.
        zero_stage: What DeepSpeed shards: 1 the optimizer's state, 2 also the gradients, 3 also the weights,
            of which it gathers one matrix or a few experts at a time. The default is 2 for several ranks, and no
            DeepSpeed for one.
        offload_optimizer: Keep the optimizer's state in the host's memory.
        deepspeed_config: A JSON file with further settings for DeepSpeed.
    """

    ranks: Positive[int] | None = None
    zero_stage: Literal[1, 2, 3] | None = None
    offload_optimizer: bool = False
    deepspeed_config: PathText | None = None


@config(frozen=True, prefix="tree.")
class TreeConfig(TreeShape):
    """Shapes the draft tree that is validated, saved with the head and served by default.

    Args:
        static: Use one fixed tree in every step, as Medusa's paper does, made of the top-k positions that were
            accepted most often on the held-out prompts. Otherwise each step takes the likeliest nodes.
    """

    static: bool = False

    @property
    def shape(self) -> TreeShape:
        return TreeShape(self.depth, self.top_k, self.tokens)


@config(prefix="validation.")
class ValidationConfig:
    """Sets how heads are validated. The target answers held-out prompts once, and each head drafts against a replay.

    Args:
        prompts: How many prompts are held out of training.
        max_tokens: The maximum number of tokens in a reply.
        temperature: The temperature of the replies. 0 is greedy.
        times: How many validations the run has. They are evenly spaced, with the last at its end.
        timed_prompts: How many of the prompts are really decoded at the end, to measure speed.
    """

    prompts: Positive[int] = 64
    max_tokens: Positive[int] = 256
    temperature: NonNegative[float] = 0.0
    times: Positive[int] = 10
    timed_prompts: Positive[int] = 4

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(self.max_tokens, self.temperature, seed=0)


@config(prefix="wandb.")
class WandbConfig:
    """Sets where metrics are logged. W&B's own variables, such as WANDB_MODE and WANDB_ENTITY, apply too.

    Args:
        project: The W&B project.
        name: The name of the run. The default is the name of the output folder.
        log_head: At the end, upload the best head as an artifact.
    """

    project: str = "headstart"
    name: str | None = None
    log_head: bool = False


@config
class Recipe:
    """These are the keys of a recipe. Each can be overridden on the command line.

    Args:
        minutes: How long the whole run may take. Short measurements then choose the numbers of chats and steps.
            Setting it resets the data.chats and train.epochs of a base recipe.
        seed: Seeds the choice of data, its order and the head's initial weights.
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
    seed: NonNegative[int] = 0
    export: list[str] | str | None = None
    minutes: Positive[float] | None = None

    def __post_init__(self) -> None:
        require(
            self.train.epochs or self.minutes, "train.epochs is null, so the run would not end. Set it, or minutes."
        )
        require(
            self.data.sources or self.data.chats or self.minutes,
            "There is no data. Set data.path, or data.chats or minutes for the target to generate some.",
        )
        for name in self.exports:
            require(name in FORMATS, f"export has {name!r}. Choose from {', '.join(FORMATS)}.")
        require(
            self.data.max_length <= self.train.batch_tokens,
            f"A sample of data.max_length {self.data.max_length} would not fit train.batch_tokens "
            f"{self.train.batch_tokens}. Lower data.max_length or raise train.batch_tokens.",
        )
        require(
            self.data.chats is None or self.data.chats > self.validation.prompts,
            f"Holding out validation.prompts {self.validation.prompts} of data.chats {self.data.chats} leaves "
            "nothing to train on. Lower validation.prompts or raise data.chats.",
        )
        require(
            self.tree.top_k <= (self.head.draft_vocab_size or self.tree.top_k),
            f"tree.top_k {self.tree.top_k} is more than head.draft_vocab_size. Lower it.",
        )
        require(
            self.head.needs_unrolling or (self.train.depth is None and not self.loss.features),
            f"train.depth and loss.features do not apply to a {self.head.kind} head. Set them to null and 0.",
        )
        max_depth = self.head.max_depth
        if max_depth:
            drafts = f"This {self.head.kind} head drafts {max_depth} tokens"
            require(self.tree.depth <= max_depth, f"{drafts}, and tree.depth is {self.tree.depth}. Lower tree.depth.")
            require(
                self.train.depth in (None, max_depth),
                f"{drafts} and trains them all, but train.depth is {self.train.depth}. Set train.depth to null.",
            )

    @property
    def exports(self) -> list[str]:
        return [self.export] if isinstance(self.export, str) else self.export or []

    @property
    def depth(self) -> int:
        """Returns how many depths are trained."""
        if not self.head.needs_unrolling:
            return 1
        return self.head.max_depth or self.train.depth or DEFAULT_UNROLL_DEPTH
