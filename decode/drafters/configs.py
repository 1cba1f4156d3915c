"""How users name a drafter. A config is built, and refused, before the target's weights load."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.head import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.drafters.ngram import NGramDecodingConfig
from decode.tree import TreeShape
from heads import TargetSpec
from heads.errors import require, require_positive
from heads.mtp import MTP, MTPConfig
from heads.saved import SavedHead


@dataclass(kw_only=True)
class HeadDecodingConfig(DecodingConfig):
    """Any head. With no shape given, the tree that it was validated with. `max_draft_len` alone is a chain."""

    speculative_model: str | Path
    max_draft_len: int | None = None
    use_dynamic_tree: bool | None = None
    dynamic_tree_max_topK: int | None = None
    max_total_draft_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_draft_len", "dynamic_tree_max_topK", "max_total_draft_tokens")

    def build(self, target: TargetSpec) -> Drafter:
        saved = self._load(target)
        wishes = (self.max_draft_len, self.use_dynamic_tree, self.dynamic_tree_max_topK, self.max_total_draft_tokens)
        static = None if any(wishes) else saved.static_paths
        return HeadDrafter(saved.head, static or self._shape(TreeShape(**saved.tree)), saved.target_weights_hash)

    def _load(self, target: TargetSpec) -> SavedHead:
        saved = SavedHead.load(self.speculative_model)
        check_same_target(saved.head.target, target, str(self.speculative_model))
        return saved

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


class Eagle3DecodingConfig(HeadDecodingConfig):
    """TensorRT-LLM's name for it."""


@dataclass(kw_only=True)
class MTPDecodingConfig(HeadDecodingConfig):
    """With no `speculative_model`, the module in the target's own checkpoint, as it is."""

    speculative_model: str | Path = ""

    def _load(self, target: TargetSpec) -> SavedHead:
        if self.speculative_model:
            return super()._load(target)
        head = MTP(MTPConfig(native=True), target)
        head.load_released()
        # It was trained for one step, and is seldom right beyond three.
        return SavedHead(head, None, asdict(TreeShape(depth=3, top_k=1, tokens=3)))


def check_same_target(trained: TargetSpec, target: TargetSpec, head_name: str) -> None:
    differences = [
        f"{field} {getattr(trained, field)} against {getattr(target, field)}"
        for field in ("hidden_size", "num_layers")
        if getattr(trained, field) != getattr(target, field)
    ]
    if trained.tokenizer_hash != target.tokenizer_hash:  # not the sizes, which padding changes
        differences.append("another vocabulary")
    require(
        not differences,
        f"The head {head_name} was made for {trained.name}, not for {target.name} ({', '.join(differences)}). "
        "Use that model, or train a head for this one with `python -m trainer fit --target.model`.",
    )


def build_drafter(configs: DecodingConfig | Sequence[DecodingConfig] | None, target: TargetSpec) -> Drafter:
    if not isinstance(configs, Sequence):
        return configs.build(target) if configs else Drafter()
    drafters = [config.build(target) for config in configs] or [Drafter()]
    return drafters[0] if len(drafters) == 1 else MergedDrafter(drafters)


def parse_drafter(name: str, depth: int | None, top_k: int | None, tokens: int | None) -> list[DecodingConfig]:
    """From the command line's `D` or `D+D2`, and its flags for the tree."""
    parts = [name] if Path(name).exists() else name.split("+")
    require(all(parts), f"--drafter {name!r} has an empty name. Write a head's folder, ngram, or HEAD+ngram.")
    require(top_k is None or set(parts) != {"ngram"}, "--draft-top-k shapes a head's tree. Drop it, or add a head.")
    ngram_depth = NGramDecodingConfig.max_draft_len if depth is None else depth
    shape: dict[str, Any] = {"max_draft_len": depth, "dynamic_tree_max_topK": top_k, "max_total_draft_tokens": tokens}

    def config(part: str) -> DecodingConfig:
        if part == "ngram":
            length = ngram_depth if tokens is None else min(ngram_depth, tokens)
            return NGramDecodingConfig(max_draft_len=length, is_use_oldest=False, is_public_pool=False)
        if part == "mtp" and not any(Path(part).glob("**/config.json")):
            return MTPDecodingConfig(**shape)
        return HeadDecodingConfig(speculative_model=part, **shape)

    return list(map(config, parts))
