"""Lists which engine runs which head and in which format, and refuses a head that an engine cannot run."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from heads.base import Head, HeadConfig
from heads.formats import commands, language_model, llama_cpp, mappings, sglang_taps
from heads.formats.commands import Launch, as_argument
from heads.formats.llama_config import write_layer_keys
from heads.formats.mappings import DEFAULT_CHAIN_LENGTH, FormatMapping, default_eagle3_taps
from spec_common.errors import InputError, require

OURS = "headstart"  # the name of our own format
GGUF = "gguf"  # the name of llama.cpp's


@dataclass(frozen=True)
class HeadSupport:
    """Describes how one engine stores and runs one variant of head."""

    mapping: FormatMapping | None  # None puts a native MTP module back into its target's checkpoint
    method: str  # the engine's name for the drafting method
    has_draft_vocab: bool = False  # if false, the engine drafts from the whole vocabulary
    unsupported_options: Sequence[str] = ()  # our boolean options that the engine would ignore or refuse
    max_blocks: int | None = None
    num_taps: int | None = None  # if the engine takes exactly this many
    config_overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    """Describes one value of `--format`."""

    title: str
    command: Callable[[Launch], str]
    variants: Mapping[str, HeadSupport]  # by the name that `variant` returns
    families: Sequence[str] | None = None  # the target families that it supports, if there are only a few
    drafts_chain: bool = True  # our commands draft a chain, but the authors' programs draft trees of their own
    has_windows: bool = False  # whether we can give the engine a head's sliding window
    reads_embeddings: bool = False  # whether the engine uses a head's own embeddings in place of the target's
    extra_checks: Callable[[Head], list[str]] = lambda head: []  # returns further reasons to refuse a head


def variant(config: HeadConfig) -> str:
    """Returns the head's kind, or another name if its options make it a method that is stored differently."""
    options = vars(config)
    if options.get("conv_kernel_size") or options.get("selector_rank"):
        return "dflash2"
    if options.get("markov_rank") or options.get("confidence"):
        return "dspark"
    if options.get("prefix_attention"):
        return "hydra++"
    if options.get("native"):
        return "native mtp"
    return config.kind


def support_for(head: Head, format_name: str) -> HeadSupport:
    """Returns how the engine runs this head. Refuses a head that it would not load, or would run incorrectly."""
    engine = FORMATS[format_name]
    method = variant(head.config)
    if method not in engine.variants:
        others = [name for name, other in FORMATS.items() if method in other.variants]
        advice = f"Choose {' or '.join(others)}" if others else "Serve it with `headstart serve`"
        subject = "an MTP head that did not come with its target" if method == "mtp" else f"{method} heads"
        raise InputError(f"There is no {format_name} export for {subject}. {advice}.")
    support = engine.variants[method]
    problems = _option_problems(head, support) + _config_problems(head, support) + engine.extra_checks(head)
    problems += _window_problems(head, engine, support)
    if vars(head.config).get("keep_embeddings") and not engine.reads_embeddings:
        problems.append(
            "It would use the target's embeddings in place of the head's own: choose vllm or speculators, "
            "or adapt the head with `fit --train.warm_start` and head.keep_embeddings false."
        )
    if engine.families and head.target.family not in (None, *engine.families):
        problems.append(_family_problem(head, engine.families))
    require(not problems, f"{engine.title} cannot run this head. {' '.join(problems)}")
    return support


def chain_length(config: HeadConfig) -> int:
    """Returns the number of draft tokens in the chain that our commands have an engine serve."""
    max_depth = config.max_depth or DEFAULT_CHAIN_LENGTH
    if config.kind == "dflash":  # a block is always drafted whole
        return max_depth
    return min(max_depth, DEFAULT_CHAIN_LENGTH)


def serving_command(head: Head, format_name: str, folder: str) -> str:
    """Returns the command that serves the export in `folder`, which may also be a name on the Hub."""
    support = support_for(head, format_name)
    launch = Launch(
        head, support.method, as_argument(folder), chain_length(head.config), includes_target=support.mapping is None
    )
    return FORMATS[format_name].command(launch)


def _option_problems(head: Head, support: HeadSupport) -> list[str]:
    options = vars(head.config)
    num_layers = head.target.num_layers
    problems = [
        f"It does not support {name}: train with head.{name} false."
        for name in support.unsupported_options
        if options[name]
    ]
    if support.max_blocks and options["blocks"] > support.max_blocks:
        problems.append(f"It would share weights between blocks: train with head.blocks {support.max_blocks}.")
    if "taps" in options and not 0 < head.taps[0] <= head.taps[-1] < num_layers:
        problems.append(
            f"The head's taps are {list(head.taps)}, but other engines provide neither the embeddings (tap 0) nor the "
            f"final normalised hidden state (tap {num_layers}): train with head.taps from 1 to {num_layers - 1}."
        )
    has_full_vocab = len(head.d2t) == head.target.vocab_size
    if options.get("own_lm_head") and support.method in ("dflash", "dspark") and has_full_vocab:
        problems.append(
            "With the whole vocabulary, it may use the target's output matrix in place of the head's: "
            "train with head.own_lm_head false."
        )
    if head.config.kind in ("eagle", "dflash") and str(head.target.family).startswith("gemma"):
        problems.append("It would give the head Gemma's embeddings without their scale. Train an eagle3 head.")
    if variant(head.config) == "dspark" and not options["markov_rank"]:
        problems.append("It needs a Markov table beside the confidence head: train with head.markov_rank above 0.")
    if variant(head.config) == "dflash2" and not (options["conv_kernel_size"] and options["selector_rank"]):
        problems.append("It needs both parts of DFlash 2: train with head.conv_kernel_size and head.selector_rank.")
    if support.num_taps and len(head.taps) != support.num_taps:
        problems.append(
            f"It takes exactly {support.num_taps} taps, and the head has {list(head.taps)}: "
            f"train with {support.num_taps} head.taps."
        )
    elif head.config.kind == "eagle3" and len(head.taps) == 1:
        problems.append("Other engines skip the fc layer when there is one tap: train with two or more head.taps.")
    return problems


def _window_problems(head: Head, engine: Format, support: HeadSupport) -> list[str]:
    options = vars(head.config)
    if options.get("sliding_window") and not engine.has_windows:
        return ["We cannot give it a head's sliding window: train with head.sliding_window null."]
    is_partly_causal = options.get("full_attention_layers") and not options["sliding_window_non_causal"]
    if is_partly_causal and support.mapping and support.mapping.layer_prefix == mappings.LAYER:
        return [
            "In the speculators format, vLLM would make the layers with full attention causal too: "
            "train with head.sliding_window_non_causal true, or with head.full_attention_layers null."
        ]
    return []


def _config_problems(head: Head, support: HeadSupport) -> list[str]:
    """Checks that transformers accepts the config that we would write, since the engines read it that way."""
    mapping = support.mapping
    if mapping is None or mapping.layer_prefix is None:
        return []
    family = mapping.base_config(head)[f"{mapping.layer_prefix}model_type"]
    try:
        AutoConfig.for_model(family, **deepcopy(write_layer_keys(head)))
    except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
        cause = str(error.__cause__ or error).strip().rstrip(".")
        advice = "Serve it with `headstart serve`"
        if head.config.kind != "dflash":
            advice += ", or train with head.kind dflash"
        return [f"transformers refuses a {family} config with the sizes of this target: {cause}. {advice}."]
    return []


def _sglang_problems(head: Head) -> list[str]:
    if head.config.kind != "eagle3" or sglang_taps.can_express(head.taps, head.target):
        return []
    suggested_taps = sorted({2, *head.taps[1:]})
    if len(suggested_taps) == 1:
        suggested_taps.append(3)
    return [
        f"For a {head.target.family} target it cannot be told to read tap 1, and would read other layers than "
        f"{list(head.taps)}: train with head.taps {suggested_taps}."
    ]


def _llama_cpp_problems(head: Head) -> list[str]:
    if head.config.kind == "draft_model":
        return language_model.gguf_problems(head)
    problems = []
    if head.target.family not in (None, *llama_cpp.TARGET_FAMILIES):
        problems.append(_family_problem(head, llama_cpp.TARGET_FAMILIES))
    top_k = vars(head.config).get("selector_top_k", 0)
    if variant(head.config) == "dflash2" and top_k * (top_k + 1) > head.target.hidden_size:
        problems.append("It keeps a slot's pair scores in one hidden state: train with a lower head.selector_top_k.")
    return problems


def _family_problem(head: Head, families: Sequence[str]) -> str:
    return (
        f"It supports only targets of the families {', '.join(families)}, "
        f"and this one is {head.target.family}. Choose another format."
    )


def _eagle_problems(head: Head) -> list[str]:
    target = head.target
    fixed_taps = default_eagle3_taps(target.num_layers)
    problems = []
    if head.config.kind == "eagle3" and list(head.taps) != fixed_taps:
        problems.append(f"Its taps are fixed: train with head.taps {fixed_taps}.")
    if target.rope["rope_type"] != "default":
        problems.append(f"It has no {target.rope['rope_type']} rope, which the head has from its target. Choose vllm.")
    if target.head_dim * target.num_heads != target.hidden_size:
        problems.append("It needs num_heads * head_dim to equal hidden_size, and the head's does not. Choose vllm.")
    return problems


_EAGLE3 = HeadSupport(mappings.EAGLE3, "eagle3", has_draft_vocab=True, unsupported_options=["qk_norm"])
_PLAIN_EAGLE3 = replace(_EAGLE3, unsupported_options=["qk_norm", "norm_before_residual"])
_ORIGINAL_EAGLE3 = replace(
    _EAGLE3, unsupported_options=[*_PLAIN_EAGLE3.unsupported_options, "fc_norm", "norm_output", "norm_before_fc"]
)
_DFLASH = HeadSupport(mappings.DFLASH, "dflash", has_draft_vocab=True, unsupported_options=["anchor_predicts"])
_PLAIN_DFLASH = HeadSupport(mappings.DFLASH, "DFLASH", unsupported_options=["anchor_predicts", "own_lm_head"])
_DSPARK = HeadSupport(mappings.SPECULATORS_DSPARK, "dspark", has_draft_vocab=True)
_DFLASH2 = HeadSupport(mappings.DFLASH2, "dflash", unsupported_options=["anchor_predicts", "own_lm_head", "confidence"])
FORMATS = {
    "vllm": Format(
        "vLLM",
        commands.vllm,
        {
            "eagle3": _EAGLE3,
            "eagle": HeadSupport(mappings.EAGLE, "eagle", unsupported_options=["bias"]),
            "medusa": HeadSupport(mappings.VLLM_MEDUSA, "medusa"),
            "dflash": _DFLASH,
            "dspark": _DSPARK,
            "dflash2": _DFLASH2,
            "draft_model": HeadSupport(language_model.TRANSFORMERS, "draft_model"),
            "native mtp": HeadSupport(None, "mtp"),
        },
        has_windows=True,
        reads_embeddings=True,
    ),
    "sglang": Format(
        "SGLang",
        commands.sglang,
        {
            "eagle3": replace(_PLAIN_EAGLE3, method="EAGLE3"),
            "eagle": HeadSupport(
                mappings.EAGLE,
                "EAGLE",
                unsupported_options=["qkv_bias"],
                config_overrides={"architectures": ["LlamaForCausalLMEagle"]},
            ),
            "dflash": _PLAIN_DFLASH,
            "dflash2": replace(_DFLASH2, method="DFLASH"),
            "draft_model": HeadSupport(language_model.TRANSFORMERS, "STANDALONE"),
            "native mtp": HeadSupport(None, "NEXTN"),
        },
        has_windows=True,
        extra_checks=_sglang_problems,
    ),
    "trtllm": Format(
        "TensorRT-LLM",
        commands.trtllm,
        {
            "eagle3": replace(_PLAIN_EAGLE3, method="Eagle3"),
            "dflash": replace(_PLAIN_DFLASH, method="DFlash"),
            "draft_model": HeadSupport(language_model.TRANSFORMERS, "DraftTarget"),
            "native mtp": HeadSupport(None, "MTP"),
        },
    ),
    "speculators": Format(
        "speculators",
        commands.speculators,
        {
            "eagle3": HeadSupport(mappings.SPECULATORS_EAGLE3, "eagle3", has_draft_vocab=True),
            "dflash": replace(_DFLASH, mapping=mappings.SPECULATORS_DFLASH),
            "dspark": _DSPARK,
        },
        has_windows=True,
        reads_embeddings=True,
    ),
    GGUF: Format(
        "llama.cpp",
        commands.llama_server,
        {
            "eagle3": HeadSupport(
                llama_cpp.EAGLE3,
                "draft-eagle3",
                has_draft_vocab=True,
                unsupported_options=["fc_norm", "norm_output", "qk_norm"],
                num_taps=3,
            ),
            "dflash": replace(_DFLASH, mapping=llama_cpp.DFLASH, method="draft-dflash"),
            "dspark": replace(_DSPARK, mapping=llama_cpp.DFLASH, method="draft-dspark"),
            "dflash2": replace(_DFLASH2, mapping=llama_cpp.DFLASH2, method="draft-dflash2"),
            "draft_model": HeadSupport(language_model.GGUF, "draft-simple"),
        },
        extra_checks=_llama_cpp_problems,
    ),
    "transformers": Format(
        "transformers",
        commands.assisted_generation,
        {"draft_model": HeadSupport(language_model.TRANSFORMERS, "assistant_model")},
        drafts_chain=False,
    ),
    "eagle": Format(
        "The EAGLE authors' code",
        commands.eagle,
        {"eagle3": _ORIGINAL_EAGLE3, "eagle": HeadSupport(mappings.EAGLE, "eagle", config_overrides={"bias": True})},
        families=["llama", "qwen2", "qwen3", "mixtral"],
        drafts_chain=False,
        extra_checks=_eagle_problems,
    ),
    # The next two reuse one module for all blocks of the same shape, so each block would overwrite the one before.
    "medusa": Format(
        "The Medusa authors' code",
        commands.from_pretrained,
        {"medusa": HeadSupport(mappings.MEDUSA, "MedusaModel", max_blocks=1)},
        families=["llama", "mistral"],
        drafts_chain=False,
    ),
    "hydra": Format(
        "The Hydra authors' code",
        commands.from_pretrained,
        {
            "hydra": HeadSupport(mappings.HYDRA, "HydraModel", max_blocks=2),
            "hydra++": HeadSupport(mappings.HYDRA_PREFIX, "HydraModel", max_blocks=2),
        },
        families=["llama"],
        drafts_chain=False,
    ),
}
