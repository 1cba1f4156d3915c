"""Defines the configs for drafting with a head, under TensorRT-LLM's names."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

from pydantic import SkipValidation

from decode.core.tree import TreeShape
from decode.drafters.base import Drafter, ModelDecodingConfig
from decode.drafters.head.drafter import HeadDrafter, Trees
from decode.drafters.head.tuned_trees import (
    ANY_PRECISION,
    TunedHeadDrafter,
    TunedTrees,
    tuned_trees,
    tuned_trees_by_precision,
    with_single_request_tree,
)
from decode.drafters.tree_builder import RankPath, StaticTreeBuilder
from decode.model.checkpoint import ModelCheckpoint
from decode.model.description import check_takes_heads
from decode.verify.base import Verifier
from decode.verify.relaxed import RelaxedAcceptance
from decode.verify.typical import TypicalAcceptance
from heads import TargetSpec
from heads.formats.load import load_head
from heads.formats.mtp_checkpoint import load_released
from heads.formats.native import SavedHead
from heads.models.dflash import DFlashConfig
from heads.models.mtp import MTP, MTPConfig
from spec_common.errors import require
from spec_common.typed_config import NonNegative, Positive, config

# A target's own MTP module was trained to predict one token ahead, and is seldom right beyond three.
NATIVE_MTP_TREE = TreeShape(depth=3, top_k=1, tokens=3)


@config(kw_only=True)
class HeadDecodingConfig(ModelDecodingConfig):
    """Configures drafting with a trained head.

    If no field gives a shape, it drafts the head's tuned trees, or else the tree that the head was validated with.
    `max_draft_len` alone gives a chain.
    """

    max_draft_len: Positive[int] | None = None
    use_dynamic_tree: SkipValidation[bool | None] = None
    dynamic_tree_max_topK: Positive[int] | None = None
    max_total_draft_tokens: Positive[int] | None = None

    def build(self, target: TargetSpec) -> Drafter:
        check_takes_heads(target)
        saved = self.load(target)
        trees = self.trees(saved)
        if isinstance(trees, TunedTrees):
            return TunedHeadDrafter(saved, trees)
        return HeadDrafter(saved.head, trees, saved)

    def load(self, target: TargetSpec) -> SavedHead:
        return load_head(self.model_name, target)

    def trees(self, saved: SavedHead) -> Trees | TunedTrees:
        """Returns the trees to draft: those that the fields describe, or else the head's own."""
        validated = TreeShape(**saved.tree)
        if self.max_draft_len or self.use_dynamic_tree or self.dynamic_tree_max_topK or self.max_total_draft_tokens:
            return self._shape(validated)
        untuned: Trees = saved.static_paths or self._shape(validated)
        if self.use_dynamic_tree is not None:  # It is false, and tuned trees are dynamic.
            return untuned
        tuned = {
            precision: with_single_request_tree(trees, saved)
            for precision, trees in tuned_trees_by_precision(self.speculative_model).items()
        }
        if not tuned:
            return untuned
        return TunedTrees(tuned, default=tuned.get(ANY_PRECISION, untuned))

    def single_request_tree(self, saved: SavedHead, source: ModelCheckpoint) -> TreeShape:
        """Returns the head's own dynamic tree for batch size 1: the one tuned for `source`, or the validated one."""
        return with_single_request_tree(tuned_trees(self.speculative_model, source), saved)[1]

    def _shape(self, validated: TreeShape) -> TreeShape:
        """Returns the shape that the fields describe, and takes what they leave open from `validated`."""
        top_k = self.dynamic_tree_max_topK
        tokens = self.max_total_draft_tokens
        depth = self.max_draft_len or min(validated.depth, tokens or validated.depth)
        dynamic = self.use_dynamic_tree
        if dynamic is None:
            dynamic = bool(top_k or tokens or not self.max_draft_len)
        if not dynamic:
            require(
                top_k in (None, 1) and tokens in (None, depth),
                "dynamic_tree_max_topK and max_total_draft_tokens apply only to a dynamic tree. "
                "Set use_dynamic_tree=True, or remove them.",
            )
            return TreeShape(depth, 1, depth)
        tokens = tokens or max(validated.tokens, depth)
        default_top_k = validated.top_k
        if default_top_k == 1 and tokens > depth:  # A chain has no room for more tokens than its depth.
            default_top_k = TreeShape.top_k
        return TreeShape(depth, top_k or min(default_top_k, tokens), tokens)

    def _check_static_tree(self, field: str, paths: Sequence[RankPath]) -> Sequence[RankPath]:
        """Returns the user's paths of ranks, after checking that no other field contradicts them."""
        depth = StaticTreeBuilder(paths).shape.depth
        tokens = len(paths)
        require(
            self.max_draft_len in (None, depth, tokens)
            and self.max_total_draft_tokens in (None, tokens)
            and not (self.use_dynamic_tree or self.dynamic_tree_max_topK),
            f"{field} is a static tree of depth {depth} with {tokens} draft tokens. "
            "Remove the other fields that set the tree's shape.",
        )
        return paths


@config(kw_only=True)
class EagleDecodingConfig(HeadDecodingConfig):
    """Adds TensorRT-LLM's fields for EAGLE."""

    eagle_choices: SkipValidation[Sequence[RankPath] | None] = None
    greedy_sampling: SkipValidation[bool] = True  # False selects typical acceptance, which changes the output.
    posterior_threshold: SkipValidation[float | None] = None
    eagle3_layers_to_capture: SkipValidation[Collection[int] | None] = None  # It is only compared with the head's taps.
    eagle3_one_model: SkipValidation[bool] = True  # It is ignored, since a head always runs inside the step.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.posterior_threshold is None or not self.greedy_sampling,
            "posterior_threshold applies only to typical acceptance. Set greedy_sampling=False, or remove it.",
        )

    def verifier(self) -> Verifier | None:
        if self.greedy_sampling:
            return None
        return TypicalAcceptance() if self.posterior_threshold is None else TypicalAcceptance(self.posterior_threshold)

    def load(self, target: TargetSpec) -> SavedHead:
        saved = super().load(target)
        # A tap is the layer that a hidden state goes into. TensorRT-LLM names the layer that it comes out of.
        layers = {tap - 1 for tap in saved.head.taps}
        require(
            self.eagle3_layers_to_capture is None or set(self.eagle3_layers_to_capture) == layers,
            f"eagle3_layers_to_capture is {self.eagle3_layers_to_capture}, and {self.model_name} was trained on the "
            f"outputs of layers {sorted(layers)}. Remove the field.",
        )
        return saved

    def trees(self, saved: SavedHead) -> Trees | TunedTrees:
        if self.eagle_choices is None:
            return super().trees(saved)
        return self._check_static_tree("eagle_choices", self.eagle_choices)


@config(kw_only=True)
class Eagle3DecodingConfig(EagleDecodingConfig):
    """Has the same fields as `EagleDecodingConfig`, under TensorRT-LLM's name for EAGLE-3."""


@config(kw_only=True)
class DFlashDecodingConfig(HeadDecodingConfig):
    """Adds TensorRT-LLM's fields for DFlash. They are only compared with what the head was trained with."""

    mask_token_id: NonNegative[int] | None = None
    target_layer_ids: list[int] | None = None

    def load(self, target: TargetSpec) -> SavedHead:
        saved = super().load(target)
        config = saved.head.config
        require(
            isinstance(config, DFlashConfig),
            f"{self.model_name} holds a head of the kind {config.kind}, and {type(self).__name__} is for the kind "
            "dflash. Use HeadDecodingConfig.",
        )
        for field, trained in self._trained_values(config).items():
            given = getattr(self, field)
            require(
                given in (None, trained),
                f"{field} is {given}, and {self.model_name} was trained with {trained}. Remove the field.",
            )
        return saved

    def _trained_values(self, config: Any) -> dict[str, Any]:
        """Returns the head's own value for each field that is compared with it."""
        return {"mask_token_id": config.mask_token_id, "target_layer_ids": [tap - 1 for tap in config.taps]}


@config(kw_only=True)
class DSparkDecodingConfig(DFlashDecodingConfig):
    """Adds TensorRT-LLM's fields for DSpark. They too are only compared with what the head was trained with."""

    block_size: Positive[int] | None = None
    markov_rank: NonNegative[int] | None = None
    markov_head_type: Literal["vanilla"] | None = None  # We implement neither the gated nor the recurrent type.

    def _trained_values(self, config: Any) -> dict[str, Any]:
        return super()._trained_values(config) | {"block_size": config.block_size, "markov_rank": config.markov_rank}


@config(kw_only=True)
class MedusaDecodingConfig(HeadDecodingConfig):
    """Adds TensorRT-LLM's fields for Medusa. `num_medusa_heads` is the depth, and `max_draft_len` counts all nodes."""

    medusa_choices: SkipValidation[Sequence[RankPath] | None] = None
    num_medusa_heads: Positive[int] | None = None

    def trees(self, saved: SavedHead) -> Trees | TunedTrees:
        if self.medusa_choices is not None:
            paths = self._check_static_tree("medusa_choices", self.medusa_choices)
            require(
                max(map(len, paths)) <= (self.num_medusa_heads or len(paths)),
                f"medusa_choices is deeper than the {self.num_medusa_heads} of num_medusa_heads. Remove one of them.",
            )
            return paths
        tokens = self.max_draft_len or self.max_total_draft_tokens
        require(
            self.max_total_draft_tokens in (None, tokens),
            "For Medusa, max_draft_len and max_total_draft_tokens both count the tree's tokens. Remove one of them.",
        )
        depth = self.num_medusa_heads
        if depth and tokens:
            depth = min(depth, tokens)
        dynamic = self.use_dynamic_tree
        if depth and dynamic is None:
            dynamic = True
        shaped = replace(self, max_draft_len=depth, max_total_draft_tokens=tokens, use_dynamic_tree=dynamic)
        return HeadDecodingConfig.trees(shaped, saved)


@config(kw_only=True)
class MTPDecodingConfig(HeadDecodingConfig):
    """Adds TensorRT-LLM's fields for MTP. Without `speculative_model`, it uses the target's own MTP module."""

    num_nextn_predict_layers: Positive[int] | None = None  # the old name of max_draft_len
    use_relaxed_acceptance_for_thinking: SkipValidation[bool] = False  # It changes the output.
    # `RelaxedAcceptance` checks the next four.
    relaxed_topk: SkipValidation[int] = 1
    relaxed_delta: SkipValidation[float] = 0.0
    begin_thinking_phase_token: SkipValidation[int] = RelaxedAcceptance.begin_thinking_phase_token
    end_thinking_phase_token: SkipValidation[int] = RelaxedAcceptance.end_thinking_phase_token
    use_mtp_vanilla: SkipValidation[bool] = False
    mtp_eagle_one_model: SkipValidation[bool] = True  # It is ignored, since a head always runs inside the step.

    def __post_init__(self) -> None:
        require(
            self.max_draft_len is None or self.num_nextn_predict_layers in (None, self.max_draft_len),
            "num_nextn_predict_layers is the old name of max_draft_len, and they differ. Set only one of them.",
        )
        if self.max_draft_len is None:
            self.max_draft_len = self.num_nextn_predict_layers
        super().__post_init__()
        require(
            not self.use_mtp_vanilla,
            "use_mtp_vanilla (one module for each depth) is not supported: one module drafts all depths. Remove it.",
        )
        require(
            self.use_relaxed_acceptance_for_thinking or (self.relaxed_topk, self.relaxed_delta) == (1, 0),
            "relaxed_topk and relaxed_delta need use_relaxed_acceptance_for_thinking=True. Set it, or remove them.",
        )

    def verifier(self) -> Verifier | None:
        if not self.use_relaxed_acceptance_for_thinking:
            return None
        thinking = self.begin_thinking_phase_token, self.end_thinking_phase_token
        return RelaxedAcceptance(self.relaxed_topk, self.relaxed_delta, *thinking)

    def load(self, target: TargetSpec) -> SavedHead:
        if self.speculative_model:
            return super().load(target)
        head = MTP(MTPConfig(native=True), target)
        load_released(head)
        return SavedHead(head, None, asdict(NATIVE_MTP_TREE))
