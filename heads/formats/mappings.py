"""Maps a head's tensor names and options to those of each other format. Export and import share these tables."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from heads.base import Head
from heads.formats import sglang_taps
from heads.models.dflash import spread_taps
from heads.spec import TargetSpec
from spec_common.errors import require

Settings = dict[str, Any]  # a config.json, with dots in the keys where it nests
Tensors = dict[str, Tensor]
Renames = Sequence[tuple[str, Any]]  # arguments of `re.sub`

# The speculators package nests the keys of the head's layer under this prefix.
LAYER = "transformer_layer_config."
DEFAULT_CHAIN_LENGTH = 3  # the draft size that the engines' own guides begin with


@dataclass(frozen=True)
class Key:
    """Pairs one of our options with a key of the format's config.

    An option may have several keys. Export writes them all, and import reads the first that the config has.
    """

    ours: str
    theirs: str
    shift: int = 0  # for taps: -1 if the format numbers a layer by its output

    def to_theirs(self, value: Any, target: TargetSpec) -> Any:
        """Converts our value to the format's."""
        return [tap + self.shift for tap in value] if self.ours == "taps" else value

    def to_ours(self, value: Any, target: TargetSpec) -> Any:
        """Converts the format's value to ours."""
        return [layer_id - self.shift for layer_id in value] if self.ours == "taps" else value


class SGLangTaps(Key):
    """Converts an EAGLE-3 head's taps for SGLang, whose numbering depends on the target's family."""

    def to_theirs(self, value: Any, target: TargetSpec) -> Any:
        return sglang_taps.to_layer_ids(value, target)

    def to_ours(self, value: Any, target: TargetSpec) -> Any:
        return sglang_taps.from_layer_ids(value, target)


@dataclass(frozen=True)
class FormatMapping:
    """Describes how one format stores one kind of head.

    Args:
        kind: Our name for the kind of head.
        keys: The options that the format's config has keys for.
        renames: Turn our tensor names into the format's.
        layer_prefix: The prefix of the keys that give the layer's sizes and rope, or None if the config has none.
        weights_file: The name of the file of weights.
        forced_options: On export, the values of our options for which the format leaves no choice.
        base_config: On export, returns the keys of the config that `keys` and the layer do not cover.
        includes_embeddings: On export, whether to add a copy of the target's embeddings.
        aliases: On import, turn other spellings of the format's tensor names into the usual one.
        required_values: On import, the only value that we support for each of these keys.
        other_known_keys: On import, keys that `infer_options` reads, that repeat a tensor's shape, or that affect
            only training.
        infer_options: On import, returns the values of options that no key gives. It may fix the tensors in place.
    """

    kind: str
    keys: Sequence[Key] = ()
    renames: Renames = ()
    layer_prefix: str | None = ""
    weights_file: str = "model.safetensors"
    forced_options: Mapping[str, Any] = field(default_factory=dict)
    base_config: Callable[[Head], Settings] = lambda head: {}
    includes_embeddings: bool = False
    aliases: Renames = ()
    required_values: Mapping[str, Any] = field(default_factory=dict)
    other_known_keys: Sequence[str] = ()
    infer_options: Callable[[Settings, Tensors, TargetSpec], dict[str, Any]] = lambda settings, tensors, target: {}

    def stored_name(self, name: str) -> str:
        """Returns the format's name for one of our tensors."""
        return apply_renames(name, self.renames)


def apply_renames(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def default_eagle3_taps(num_layers: int) -> list[int]:
    """Returns the paper's taps, which every engine uses for an EAGLE-3 head whose config names none."""
    return [2, num_layers // 2, num_layers - 3]


def _same_name(*names: str) -> list[Key]:
    return [Key(name, name) for name in names]


def _has_own_output(tensors: Tensors) -> bool:
    """Tells whether the head needs its own output matrix, as any with a draft vocabulary does."""
    return "lm_head.weight" in tensors or "d2t" in tensors


# EAGLE-1


def _infer_eagle(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    """Infers the bias from the tensors first, since engines also read the key `bias` as the attention's."""
    if "fc.bias" in tensors and not tensors["fc.bias"].any():
        del tensors["fc.bias"]
        return {"bias": False}
    return {"bias": "fc.bias" in tensors or bool(settings.get("bias"))}


EAGLE = FormatMapping(
    "eagle",
    keys=_same_name("qkv_bias"),
    renames=[(r"^layer\.", "layers.0.")],
    forced_options={"bias": True},  # SGLang always has a bias, and would leave a missing one random
    base_config=lambda head: {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "bias": False},
    required_values={"num_hidden_layers": 1},
    other_known_keys=["bias"],
    infer_options=_infer_eagle,
)

# EAGLE-3


def _infer_eagle3(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    has_qk_norm = any(".q_norm." in name for name in tensors)
    defaults = {"taps": default_eagle3_taps(target.num_layers), "fc_norm": False}
    return defaults | {"qk_norm": has_qk_norm, "own_lm_head": _has_own_output(tensors)}


EAGLE3_OPTIONS = _same_name("draft_vocab_size", "fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")
EAGLE3 = FormatMapping(
    "eagle3",
    keys=[
        Key("taps", "eagle_aux_hidden_state_layer_ids"),  # vLLM's
        SGLangTaps("taps", "eagle_config.eagle_aux_hidden_state_layer_ids"),
        Key("norm_before_fc", "eagle_config.norm_before_fc"),
        *EAGLE3_OPTIONS,
    ],
    forced_options={"own_lm_head": True},  # SGLang would leave a missing matrix random
    base_config=lambda head: {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "draft_vocab_size": len(head.d2t),  # TensorRT-LLM recognises the method by this key
        "eagle_config.use_aux_hidden_state": True,
    },
    aliases=[(r"^layers\.0\.", "midlayer.")],
    required_values={
        "num_hidden_layers": 1,
        "eagle_config.use_aux_hidden_state": True,
        "eagle_config.return_hidden_post_norm": False,
        "eagle_config.use_input_layernorm_in_first_layer": True,
        "eagle_config.use_last_layernorm": True,
        "eagle_config.use_mtp_layernorm": False,
        "eagle_config.parallel_draft_step": 1,
        "bias": False,
        "qkv_bias": False,
    },
    # Both describe layers beyond the one that `required_values` allows.
    other_known_keys=["eagle_config.next_layer_regular", "eagle_config.parallel_draft_heads_num_layers"],
    infer_options=_infer_eagle3,
)

# DFlash


DFLASH = FormatMapping(
    "dflash",
    keys=[
        Key("taps", "dflash_config.target_layer_ids", shift=-1),
        Key("mask_token_id", "dflash_config.mask_token_id"),
        Key("block_size", "block_size"),
        Key("block_size", "dflash_config.block_size"),
        Key("layers", "num_hidden_layers"),
        Key("draft_vocab_size", "draft_vocab_size"),
    ],
    base_config=lambda head: {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_target_layers": head.target.num_layers,
        "layer_types": ["full_attention"] * head.kv_shape.layers,
    },
    required_values={
        **dict.fromkeys(("sample_from_anchor", "dflash_config.sample_from_anchor"), False),
        "dflash_config.output_multiplier": 1,
        "dflash_config.attention_mode": "gqa",
    },
    infer_options=lambda settings, tensors, target: {
        "own_lm_head": _has_own_output(tensors),
        "taps": spread_taps(settings["num_hidden_layers"], target.num_layers),
    },
)
DFLASH2_OPTIONS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
DFLASH2 = replace(
    DFLASH,
    keys=[*DFLASH.keys, *(Key(name, f"dflash_config.{name}") for name in DFLASH2_OPTIONS)],
    renames=[
        (r"^markov\.table\.weight", "candidate_selector.predecessor_codebook"),
        (r"^markov\.output\.weight", "candidate_selector.successor_codebook"),
        (r"^markov\.gate\.", "candidate_selector.hidden_projection."),
    ],
    aliases=[(r"_codebook\.weight$", "_codebook")],
    base_config=lambda head: DFLASH.base_config(head) | {"architectures": ["DFlash2DraftModel"]},
)


# The speculators package


def _speculators_config(method: str, family: str, head: Head) -> Settings:
    proposal = {"proposal_type": "greedy", "speculative_tokens": head.config.max_depth or DEFAULT_CHAIN_LENGTH}
    return {
        "architectures": [f"{method}DraftModel"],
        "speculators_model_type": method.lower(),
        "speculators_config.algorithm": method.lower(),
        "speculators_config.proposal_methods": [proposal],
        "speculators_config.default_proposal_method": "greedy",
        "speculators_config.verifier.name_or_path": head.target.name,
        "speculators_config.verifier.architectures": [],
        "draft_vocab_size": len(head.d2t),
        f"{LAYER}model_type": family,
    }


SPECULATORS_EAGLE3 = FormatMapping(
    "eagle3",
    keys=[Key("taps", "eagle_aux_hidden_state_layer_ids"), *EAGLE3_OPTIONS],
    renames=[(r"^midlayer\.", "layers.0.")],
    layer_prefix=LAYER,
    forced_options=EAGLE3.forced_options,
    base_config=lambda head: (
        _speculators_config("Eagle3", "qwen3" if vars(head.config)["qk_norm"] else "llama", head)
        | {f"{LAYER}num_aux_hidden_states": len(head.taps)}  # otherwise vLLM would expect three
    ),
    includes_embeddings=True,  # otherwise the package may leave them uninitialised
    required_values={f"{LAYER}num_hidden_layers": 1},
    other_known_keys=[f"{LAYER}num_aux_hidden_states", "embed_requires_grad"],
    # The package always writes the key. Where it is missing, vLLM turns it on.
    infer_options=lambda *arguments: _infer_eagle3(*arguments) | {"norm_before_residual": True},
)


def _infer_speculators_dflash(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    """Returns the package's defaults, which are not ours."""
    require(settings.get("aux_hidden_state_layer_ids"), "it has no aux_hidden_state_layer_ids")
    return {"own_lm_head": _has_own_output(tensors), "block_size": 8}


def widen_confidence(tensors: Tensors) -> None:
    """Adds weights of zero to a confidence head that does not read the Markov table, since ours always does."""
    name = "confidence_head.proj.weight"
    table = tensors.get("markov_head.markov_w1.weight")
    if name in tensors and table is not None:
        tensors[name] = F.pad(tensors[name], (0, table.shape[1]))


def _infer_speculators_dspark(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    if settings.get("confidence_head_with_markov") is False:
        widen_confidence(tensors)
    defaults = {"anchor_predicts": True, "markov_rank": 256, "confidence": True}
    return _infer_speculators_dflash(settings, tensors, target) | defaults


SPECULATORS_DFLASH = FormatMapping(
    "dflash",
    keys=[
        Key("taps", "aux_hidden_state_layer_ids"),
        Key("layers", f"{LAYER}num_hidden_layers"),
        Key("anchor_predicts", "sample_from_anchor"),
        *_same_name("draft_vocab_size", "block_size", "mask_token_id"),
    ],
    layer_prefix=LAYER,
    base_config=lambda head: _speculators_config("DFlash", "qwen3", head),
    other_known_keys=["max_anchors"],
    infer_options=_infer_speculators_dflash,
)
SPECULATORS_DSPARK = replace(
    SPECULATORS_DFLASH,
    keys=[*SPECULATORS_DFLASH.keys, Key("markov_rank", "markov_rank"), Key("confidence", "enable_confidence_head")],
    renames=[
        (r"^markov\.table\.", "markov_head.markov_w1."),
        (r"^markov\.output\.", "markov_head.markov_w2."),
        (r"^confidence\.", "confidence_head.proj."),
    ],
    base_config=lambda head: (
        _speculators_config("DSpark", "qwen3", head)
        | {"confidence_head_with_markov": vars(head.config)["markov_rank"] > 0}
    ),
    required_values={"markov_head_type": "vanilla"},
    other_known_keys=[*SPECULATORS_DFLASH.other_known_keys, "confidence_head_with_markov"],
    infer_options=_infer_speculators_dspark,
)

# Medusa


def _infer_vllm_medusa(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    if not settings.get("medusa_fc_bias"):
        biases = [name for name in tensors if name.startswith("blocks.") and name.endswith(".bias")]
        require(
            not any(tensors[name].any() for name in biases),
            "its blocks have biases, and its medusa_fc_bias is not true, so vLLM would drop them",
        )
        blocks = [name for name in tensors if name.startswith("blocks.") and name.endswith(".weight")]
        tensors |= {name.replace("weight", "bias"): torch.zeros_like(tensors[name][0]) for name in blocks}
    if not settings.get("original_lm_head"):
        return {"own_lm_head": True}
    # All depths share one matrix. It is the target's only if the file holds none.
    shared = [tensors.pop(name) for name in ("lm_head.weight", "lm_heads.0.weight") if name in tensors]
    if not shared:
        return {"own_lm_head": False}
    require(torch.equal(shared[0], shared[-1]), "its lm_head.weight and lm_heads.0.weight differ")
    for depth in {name.split(".")[1] for name in tensors if name.startswith("blocks.")}:
        require(f"lm_heads.{depth}.weight" not in tensors, "it sets original_lm_head, and has several lm_heads")
        tensors[f"lm_heads.{depth}.weight"] = shared[0].clone()
    return {"own_lm_head": True}


VLLM_MEDUSA = FormatMapping(
    "medusa",
    keys=[Key("depth", "num_heads"), Key("blocks", "num_hidden_layers")],
    renames=[(r"^blocks\.(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.")],
    layer_prefix=None,  # vLLM takes any key with `num` and `heads` in it for num_heads
    forced_options={"own_lm_head": True},
    base_config=lambda head: {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": head.target.hidden_size,
        "vocab_size": head.target.vocab_size,
        "medusa_fc_bias": True,
        "original_lm_head": False,
    },
    other_known_keys=["medusa_fc_bias", "original_lm_head", "truncated_vocab_size", "max_paths", "topk", "max_seq_len"],
    infer_options=_infer_vllm_medusa,
)


def _infer_medusa(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    for name in list(tensors):  # the format numbers the output matrix as one more block
        tensors[re.sub(r"^(\d+)\.\d+\.weight$", r"\1.1.weight", name)] = tensors.pop(name)
    # The published configs say 2 heads, and their files hold 5.
    head_indices = {name.partition(".")[0] for name in tensors if name[0].isdigit()}
    return {"own_lm_head": True, "depth": len(head_indices)}


MEDUSA = FormatMapping(
    "medusa",
    keys=[Key("blocks", "medusa_num_layers")],
    renames=[(r"^blocks\.", ""), (r"^lm_heads\.(\d+)\.", r"\1.1.")],  # export allows one block
    layer_prefix=None,
    weights_file="medusa_lm_head.pt",
    forced_options={"own_lm_head": True},
    base_config=lambda head: {"medusa_num_heads": head.config.max_depth, "base_model_name_or_path": head.target.name},
    other_known_keys=["medusa_num_heads", "version"],
    infer_options=_infer_medusa,
)

# Hydra


def _hydra(architecture: str, renames: Renames) -> FormatMapping:
    required_values = {"hydra_head_arch": architecture, "grounded_heads": True, "hidden_state_offset": 0}
    return FormatMapping(
        "hydra",
        keys=[Key("depth", "hydra_num_heads"), Key("blocks", "hydra_num_layers")],
        renames=renames,
        layer_prefix=None,
        weights_file="hydra_lm_head.pt",
        forced_options={"bias": True},
        base_config=lambda head: {**required_values, "base_model_name_or_path": head.target.name},
        required_values=required_values,
        other_known_keys=["dropout_rate"],
        infer_options=lambda *_: {"bias": True, "prefix_attention": architecture != "mlp"},
    )


HYDRA = _hydra("mlp", [(r"^blocks\.", "hydra_mlp."), (r"^lm_heads\.", "hydra_lm_head.")])
HYDRA_PREFIX = _hydra(
    "prefix-mlp",
    [
        # A dropout layer stands before each block and each output matrix.
        (r"^blocks\.(\d+)\.(\d+)\.", lambda match: f"hydra_mlp.{match[1]}.{2 * int(match[2]) + 1}."),
        (r"^lm_heads\.(\d+)\.", r"hydra_lm_head.\1.1."),
        (r"^prefix\.", "prefix_embeding_layer.layers.0."),
        (r"^prefix_norm\.", "prefix_embeding_layer.norm."),
    ],
)
