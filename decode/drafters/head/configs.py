"""How users name a head, under TensorRT-LLM's names. Each config takes a head of any kind."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace

from decode.core.tree import TreeShape
from decode.drafters.base import Drafter, ModelDecodingConfig
from decode.drafters.head.drafter import HeadDrafter, Trees
from decode.drafters.head.tree_builder import RankPath, StaticTreeBuilder
from decode.drafters.head.tuned_trees import ANY_PRECISION, TunedHeadDrafter, TunedTrees, tunings
from decode.model.checkpoint import check_takes_heads
from decode.verify.base import Verifier
from decode.verify.relaxed import RelaxedAcceptance
from decode.verify.typical import TypicalAcceptance
from heads import TargetSpec
from heads.formats.load import load_head
from heads.formats.native import SavedHead
from heads.models.mtp import MTP, MTPConfig
from spec_common.errors import require, require_positive


@dataclass(kw_only=True)
class HeadDecodingConfig(ModelDecodingConfig):
    """With no shape given, the head's tuned trees, or else its validated one. `max_draft_len` alone is a chain."""

    max_draft_len: int | None = None
    use_dynamic_tree: bool | None = None
    dynamic_tree_max_topK: int | None = None
    max_total_draft_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_draft_len", "dynamic_tree_max_topK", "max_total_draft_tokens")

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
        wishes = (self.max_draft_len, self.use_dynamic_tree, self.dynamic_tree_max_topK, self.max_total_draft_tokens)
        validated = TreeShape(**saved.tree)
        if any(wishes):
            return self._shape(validated)
        untuned: Trees = saved.static_paths or self._shape(validated)
        # A tree that was tuned for large batches alone would be too small for one request.
        tuned = {precision: {1: validated} | trees for precision, trees in tunings(self.speculative_model).items()}
        if not tuned:
            return untuned
        return TunedTrees(tuned, default=tuned.get(ANY_PRECISION, untuned))

    def _shape(self, saved: TreeShape) -> TreeShape:
        top_k, tokens = self.dynamic_tree_max_topK, self.max_total_draft_tokens
        depth = self.max_draft_len or min(saved.depth, tokens or saved.depth)
        dynamic = self.use_dynamic_tree
        if dynamic is None:
            dynamic = bool(top_k or tokens or not self.max_draft_len)
        if dynamic:
            tokens = tokens or max(saved.tokens, depth)
            # A chain has no room for more tokens than its depth.
            widest = TreeShape.top_k if saved.top_k == 1 and tokens > depth else saved.top_k
            return TreeShape(depth, top_k or min(widest, tokens), tokens)
        require(
            top_k in (None, 1) and tokens in (None, depth),
            "dynamic_tree_max_topK and max_total_draft_tokens shape a tree. Set use_dynamic_tree, or drop them.",
        )
        return TreeShape(depth, 1, depth)

    def _static(self, field: str, paths: Sequence[RankPath]) -> Sequence[RankPath]:
        """The user's own paths of ranks, which the other fields may describe but not contradict."""
        depth, tokens = StaticTreeBuilder(paths).shape.depth, len(paths)
        require(
            self.max_draft_len in (None, depth, tokens)
            and self.max_total_draft_tokens in (None, tokens)
            and not (self.use_dynamic_tree or self.dynamic_tree_max_topK),
            f"{field} is a static tree of depth {depth} with {tokens} draft tokens. Drop the shape's other fields.",
        )
        return paths


@dataclass(kw_only=True)
class EagleDecodingConfig(HeadDecodingConfig):
    eagle_choices: Sequence[RankPath] | None = None
    greedy_sampling: bool = True  # False asks for typical acceptance, which changes the text
    posterior_threshold: float | None = None
    eagle3_layers_to_capture: Collection[int] | None = None  # only checked: a head knows its own
    eagle3_one_model: bool = True  # no meaning here, where a head always runs in the target's step

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.posterior_threshold is None or not self.greedy_sampling,
            "posterior_threshold belongs to typical acceptance. Set greedy_sampling=False, or drop it.",
        )

    def verifier(self) -> Verifier | None:
        if self.greedy_sampling:
            return None
        return TypicalAcceptance() if self.posterior_threshold is None else TypicalAcceptance(self.posterior_threshold)

    def load(self, target: TargetSpec) -> SavedHead:
        saved = super().load(target)
        layers = {tap - 1 for tap in saved.head.taps}  # TensorRT-LLM names the layer that a feature comes out of
        require(
            self.eagle3_layers_to_capture is None or set(self.eagle3_layers_to_capture) == layers,
            f"eagle3_layers_to_capture is {self.eagle3_layers_to_capture}, and {self.model_name} was trained on the "
            f"outputs of layers {sorted(layers)}. Drop the field.",
        )
        return saved

    def trees(self, saved: SavedHead) -> Trees | TunedTrees:
        return super().trees(saved) if self.eagle_choices is None else self._static("eagle_choices", self.eagle_choices)


class Eagle3DecodingConfig(EagleDecodingConfig):
    pass


@dataclass(kw_only=True)
class MedusaDecodingConfig(HeadDecodingConfig):
    """As in TensorRT-LLM, `num_medusa_heads` is the tree's depth, and `max_draft_len` counts all its tokens."""

    medusa_choices: Sequence[RankPath] | None = None
    num_medusa_heads: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "num_medusa_heads")

    def trees(self, saved: SavedHead) -> Trees | TunedTrees:
        if self.medusa_choices is not None:
            paths = self._static("medusa_choices", self.medusa_choices)
            require(
                max(map(len, paths)) <= (self.num_medusa_heads or len(paths)),
                f"medusa_choices is deeper than the {self.num_medusa_heads} of num_medusa_heads. Drop one of them.",
            )
            return paths
        tokens = self.max_draft_len or self.max_total_draft_tokens
        require(
            self.max_total_draft_tokens in (None, tokens),
            "For Medusa, max_draft_len and max_total_draft_tokens both count the tree's tokens. Drop one of them.",
        )
        depth = self.num_medusa_heads and min(self.num_medusa_heads, tokens or self.num_medusa_heads)
        dynamic = True if depth and self.use_dynamic_tree is None else self.use_dynamic_tree
        shaped = replace(self, max_draft_len=depth, max_total_draft_tokens=tokens, use_dynamic_tree=dynamic)
        return HeadDecodingConfig.trees(shaped, saved)


@dataclass(kw_only=True)
class MTPDecodingConfig(HeadDecodingConfig):
    """With no `speculative_model`, the module in the target's own checkpoint, as it is."""

    num_nextn_predict_layers: int | None = None  # the old name of max_draft_len
    use_relaxed_acceptance_for_thinking: bool = False  # it changes the text
    relaxed_topk: int = 1
    relaxed_delta: float = 0.0
    begin_thinking_phase_token: int = 128798  # DeepSeek-R1's
    end_thinking_phase_token: int = 128799
    use_mtp_vanilla: bool = False
    mtp_eagle_one_model: bool = True  # no meaning here, where a head always runs in the target's step

    def __post_init__(self) -> None:
        require(
            self.max_draft_len is None or self.num_nextn_predict_layers in (None, self.max_draft_len),
            "num_nextn_predict_layers is the old name of max_draft_len, and they differ. Drop it.",
        )
        if self.max_draft_len is None:
            self.max_draft_len = self.num_nextn_predict_layers
        super().__post_init__()
        require(
            not self.use_mtp_vanilla,
            "use_mtp_vanilla asks for a module at each depth, and here one module drafts them all. Drop it.",
        )
        require(
            self.use_relaxed_acceptance_for_thinking or (self.relaxed_topk, self.relaxed_delta) == (1, 0),
            "relaxed_topk and relaxed_delta need use_relaxed_acceptance_for_thinking=True. Set it, or drop them.",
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
        head.load_released()
        # It was trained for one step, and is seldom right beyond three.
        return SavedHead(head, None, asdict(TreeShape(depth=3, top_k=1, tokens=3)))
