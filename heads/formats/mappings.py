"""What each layout calls a head's tensors and settings. Export reads a table from left to right, and import back."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from heads.base import Head
from heads.formats import sglang_taps
from heads.models.dflash import spread_taps
from heads.spec import TargetSpec
from spec_common.errors import require

Settings = dict[str, Any]  # a config.json, with dots in the keys where it nests
Tensors = dict[str, Tensor]
Renames = Sequence[tuple[str, Any]]  # arguments of `re.sub`


@dataclass(frozen=True)
class Key:
    """A field of ours may have several. All are written, and the first that a config has is read."""

    ours: str
    theirs: str
    shift: int = 0  # for taps: -1 where a layer is named by its output

    def written(self, value: Any, target: TargetSpec) -> Any:
        """Gives our value as the layout states it."""
        return [tap + self.shift for tap in value] if self.ours == "taps" else value

    def read(self, value: Any, target: TargetSpec) -> Any:
        """Gives the layout's value as we state it."""
        return [number - self.shift for number in value] if self.ours == "taps" else value


class SGLangTaps(Key):
    """SGLang numbers an EAGLE-3 head's taps in a way that depends on the target's family."""

    def written(self, value: Any, target: TargetSpec) -> Any:
        return sglang_taps.to_layer_ids(value, target)

    def read(self, value: Any, target: TargetSpec) -> Any:
        return sglang_taps.from_layer_ids(value, target)


@dataclass(frozen=True)
class FormatMapping:
    kind: str
    keys: Sequence[Key] = ()
    names: Renames = ()
    layer_keys: str | None = ""  # the prefix of Llama's sizes and rope, if the layout states them
    weights: str = "model.safetensors"
    # For export.
    forced: Mapping[str, Any] = field(default_factory=dict)  # our fields, where the layout leaves no choice
    stated: Callable[[Head], Settings] = lambda head: {}
    carries_embeddings: bool = False  # a copy of the target's
    # For import.
    aliases: Renames = ()
    only: Mapping[str, Any] = field(default_factory=dict)  # with any other value, it is a method that we lack
    also_known: Sequence[str] = ()  # keys that `implied` reads, that the tensors' shapes repeat, or that only train
    # Our fields where no key gives them. It may mend the tensors.
    implied: Callable[[Settings, Tensors, TargetSpec], dict[str, Any]] = lambda settings, tensors, target: {}

    def their_name(self, name: str) -> str:
        return renamed(name, self.names)


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def papers_taps(layers: int) -> list[int]:
    """What every engine gives an EAGLE-3 head that names none."""
    return [2, layers // 2, layers - 3]


def _same(*names: str) -> list[Key]:
    return [Key(name, name) for name in names]


def _has(tensors: Tensors, part: str) -> bool:
    return any(part in name for name in tensors)


# EAGLE-1


def _eagle_implied(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    """The key `bias` proves nothing, since engines also take it for the attention's."""
    if "fc.bias" in tensors and not tensors["fc.bias"].any():
        del tensors["fc.bias"]
        return {"bias": False}
    return {"bias": "fc.bias" in tensors or bool(settings.get("bias"))}


EAGLE = FormatMapping(
    "eagle",
    keys=_same("qkv_bias"),
    names=[(r"^layer\.", "layers.0.")],
    forced={"bias": True},  # SGLang has one, and would leave it random
    stated=lambda head: {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "bias": False},
    only={"num_hidden_layers": 1},
    also_known=["bias"],
    implied=_eagle_implied,
)

# EAGLE-3


def _eagle3_implied(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    return {"taps": papers_taps(target.num_layers), "fc_norm": False, "qk_norm": _has(tensors, ".q_norm.")}


EAGLE3_SWITCHES = _same("draft_vocab_size", "fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")
EAGLE3 = FormatMapping(
    "eagle3",
    keys=[
        Key("taps", "eagle_aux_hidden_state_layer_ids"),  # vLLM's
        SGLangTaps("taps", "eagle_config.eagle_aux_hidden_state_layer_ids"),
        Key("norm_before_fc", "eagle_config.norm_before_fc"),
        *EAGLE3_SWITCHES,
    ],
    stated=lambda head: {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "draft_vocab_size": len(head.d2t),  # by which TensorRT-LLM knows the method
        "eagle_config.use_aux_hidden_state": True,
    },
    aliases=[(r"^layers\.0\.", "midlayer.")],
    only={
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
    # Both describe layers beyond the one that `only` allows.
    also_known=["eagle_config.next_layer_regular", "eagle_config.parallel_draft_heads_num_layers"],
    implied=_eagle3_implied,
)

# DFlash


def _has_own_output(tensors: Tensors) -> bool:
    """One with a vocabulary of its own must."""
    return "lm_head.weight" in tensors or "d2t" in tensors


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
    stated=lambda head: {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_target_layers": head.target.num_layers,
        "layer_types": ["full_attention"] * head.kv_shape.layers,
    },
    only={
        **dict.fromkeys(("is_causal", "dflash_config.causal"), False),
        **dict.fromkeys(("sample_from_anchor", "dflash_config.sample_from_anchor"), False),
        "dflash_config.output_multiplier": 1,
        "dflash_config.attention_mode": "gqa",
    },
    implied=lambda settings, tensors, target: {
        "own_lm_head": _has_own_output(tensors),
        "taps": spread_taps(settings["num_hidden_layers"], target.num_layers),
    },
)


# The speculators package

LAYER = "transformer_layer_config."


def _speculators(method: str, family: str, head: Head) -> Settings:
    proposal = {"proposal_type": "greedy", "speculative_tokens": head.config.max_depth or 3}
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
    keys=[Key("taps", "eagle_aux_hidden_state_layer_ids"), *EAGLE3_SWITCHES],
    names=[(r"^midlayer\.", "layers.0.")],
    layer_keys=LAYER,
    stated=lambda head: (
        _speculators("Eagle3", "qwen3" if vars(head.config)["qk_norm"] else "llama", head)
        | {f"{LAYER}num_aux_hidden_states": len(head.taps)}  # or vLLM would expect three
    ),
    carries_embeddings=True,  # or the package may leave them as whatever its memory held
    only={f"{LAYER}num_hidden_layers": 1, "embed_requires_grad": False},
    also_known=[f"{LAYER}num_aux_hidden_states"],
    # The package always writes the key. Where it is missing, vLLM turns it on.
    implied=lambda *found: _eagle3_implied(*found) | {"norm_before_residual": True},
)


def _speculators_dflash_implied(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    """Gives the package's defaults, which are not ours."""
    require(settings.get("aux_hidden_state_layer_ids"), "it names no aux_hidden_state_layer_ids")
    return {"own_lm_head": _has_own_output(tensors), "block_size": 8}


def _speculators_dspark_implied(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    defaults = {"anchor_predicts": True, "markov_rank": 256, "confidence": True}
    return _speculators_dflash_implied(settings, tensors, target) | defaults


SPECULATORS_DFLASH = FormatMapping(
    "dflash",
    keys=[
        Key("taps", "aux_hidden_state_layer_ids"),
        Key("layers", f"{LAYER}num_hidden_layers"),
        Key("anchor_predicts", "sample_from_anchor"),
        *_same("draft_vocab_size", "block_size", "mask_token_id"),
    ],
    layer_keys=LAYER,
    stated=lambda head: _speculators("DFlash", "qwen3", head),
    also_known=["sliding_window_non_causal", "max_anchors"],  # the first acts only on a window, which is refused
    implied=_speculators_dflash_implied,
)
SPECULATORS_DSPARK = replace(
    SPECULATORS_DFLASH,
    keys=[*SPECULATORS_DFLASH.keys, Key("markov_rank", "markov_rank"), Key("confidence", "enable_confidence_head")],
    names=[
        (r"^markov\.table\.", "markov_head.markov_w1."),
        (r"^markov\.output\.", "markov_head.markov_w2."),
        (r"^confidence\.", "confidence_head.proj."),
    ],
    stated=lambda head: (
        _speculators("DSpark", "qwen3", head) | {"confidence_head_with_markov": vars(head.config)["markov_rank"] > 0}
    ),
    only={"markov_head_type": "vanilla"},
    also_known=[*SPECULATORS_DFLASH.also_known, "confidence_head_with_markov"],
    implied=_speculators_dspark_implied,
)

# Medusa


def _vllm_medusa_implied(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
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
    names=[(r"^blocks\.(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.")],
    layer_keys=None,  # vLLM takes any key with `num` and `heads` in it for num_heads
    forced={"own_lm_head": True},
    stated=lambda head: {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": head.target.hidden_size,
        "vocab_size": head.target.vocab_size,
        "medusa_fc_bias": True,
        "original_lm_head": False,
    },
    also_known=["medusa_fc_bias", "original_lm_head", "truncated_vocab_size", "max_paths", "topk", "max_seq_len"],
    implied=_vllm_medusa_implied,
)


def _medusa_implied(settings: Settings, tensors: Tensors, target: TargetSpec) -> dict[str, Any]:
    for name in list(tensors):  # the output matrix is numbered as one more block
        tensors[re.sub(r"^(\d+)\.\d+\.weight$", r"\1.1.weight", name)] = tensors.pop(name)
    # The published configs say 2 heads, and their files hold 5.
    return {"own_lm_head": True, "depth": len({name.partition(".")[0] for name in tensors if name[0].isdigit()})}


MEDUSA = FormatMapping(
    "medusa",
    keys=[Key("blocks", "medusa_num_layers")],
    names=[(r"^blocks\.", ""), (r"^lm_heads\.(\d+)\.", r"\1.1.")],  # export allows one block
    layer_keys=None,
    weights="medusa_lm_head.pt",
    forced={"own_lm_head": True},
    stated=lambda head: {"medusa_num_heads": head.config.max_depth, "base_model_name_or_path": head.target.name},
    also_known=["medusa_num_heads", "version"],
    implied=_medusa_implied,
)

# Hydra


def _hydra(architecture: str, names: Renames) -> FormatMapping:
    only = {"hydra_head_arch": architecture, "grounded_heads": True, "hidden_state_offset": 0}
    return FormatMapping(
        "hydra",
        keys=[Key("depth", "hydra_num_heads"), Key("blocks", "hydra_num_layers")],
        names=names,
        layer_keys=None,
        weights="hydra_lm_head.pt",
        forced={"bias": True},
        stated=lambda head: {**only, "base_model_name_or_path": head.target.name},
        only=only,
        also_known=["dropout_rate"],
        implied=lambda *_: {"bias": True, "prefix_attention": architecture != "mlp"},
    )


HYDRA = _hydra("mlp", [(r"^blocks\.", "hydra_mlp."), (r"^lm_heads\.", "hydra_lm_head.")])
HYDRA_PREFIX = _hydra(
    "prefix-mlp",
    [
        # A dropout layer stands before each block and each output matrix.
        (r"^blocks\.(\d+)\.(\d+)\.", lambda found: f"hydra_mlp.{found[1]}.{2 * int(found[2]) + 1}."),
        (r"^lm_heads\.(\d+)\.", r"hydra_lm_head.\1.1."),
        (r"^prefix\.", "prefix_embeding_layer.layers.0."),
        (r"^prefix_norm\.", "prefix_embeding_layer.norm."),
    ],
)
