"""Which engine runs which head, in which layout, and how it is started there."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from heads.base import Head, HeadConfig
from heads.formats import mappings, sglang_taps
from heads.formats.llama_config import write_layer_keys
from heads.formats.mappings import FormatMapping, papers_taps
from spec_common.errors import InputError, require

OURS = "headstart"
CHAIN = 3  # the draft that engines' own guides begin with, where the head leaves the choice


@dataclass(frozen=True)
class Route:
    contract: FormatMapping | None  # None puts a native MTP module back into its target's checkpoint
    method: str  # as the engine calls it
    maps_vocabulary: bool = False  # or else it drafts from the whole one
    lacks: Sequence[str] = ()  # our switches that it would ignore or refuse
    most_blocks: int | None = None
    stated: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    title: str
    command: Callable[[Route, Head, str, int], str]  # from the export's folder and the draft's length
    routes: Mapping[str, Route]  # by `variant`
    families: Sequence[str] | None = None  # of the targets that it can load, where those are few
    drafts_chain: bool = True  # with our command; the authors' programs draft trees of their own


def variant(config: HeadConfig) -> str:
    """The kind, unless switches make it a method that is stored in another way."""
    switches = vars(config)
    if switches.get("markov_rank") or switches.get("confidence"):
        return "dspark"
    return "hydra++" if switches.get("prefix_attention") else "native mtp" if switches.get("native") else config.kind


def as_argument(name: str) -> str:
    """Keeps a model's or folder's name from being taken for a flag."""
    return f"./{name}" if name.startswith("-") else name


def _vllm(route: Route, head: Head, folder: str, length: int) -> str:
    target, draft = (as_argument(head.target.name), {"model": folder}) if route.contract else (folder, {})
    options = {"method": route.method, **draft, "num_speculative_tokens": length}
    return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(options)])


def _sglang(route: Route, head: Head, folder: str, length: int) -> str:
    target = as_argument(head.target.name) if route.contract else folder
    flags = {"model-path": target, "speculative-algorithm": route.method}
    flags |= {"speculative-draft-model-path": folder} if route.contract else {}
    flags |= {} if route.method == "DFLASH" else {"speculative-num-steps": str(length), "speculative-eagle-topk": "1"}
    flags |= {"speculative-num-draft-tokens": str(length + 1)}
    if route.contract:  # or target and head would each run in their own
        flags["dtype"] = "float16" if next(head.parameters()).dtype == torch.float16 else "bfloat16"
    return shlex.join(["python", "-m", "sglang.launch_server", *(x for k, v in flags.items() for x in (f"--{k}", v))])


def _trtllm(route: Route, head: Head, folder: str, length: int) -> str:
    options: dict[str, Any] = {"decoding_type": route.method, "max_draft_len": length}
    options |= {"speculative_model": folder} if route.contract else {}
    if route.method == "Eagle3":  # it reads no taps from the folder
        options["eagle3_layers_to_capture"] = [tap - 1 for tap in head.taps]
    config = json.dumps({"speculative_config": options})
    target = as_argument(head.target.name) if route.contract else folder
    write = "printf %s" if "\\" in config else "echo"  # in some shells, echo obeys backslashes
    return f"{write} {shlex.quote(config)} > draft.yaml && trtllm-serve {shlex.quote(target)} --config draft.yaml"


def _eagle(route: Route, head: Head, folder: str, length: int) -> str:
    paths = f"base_model_path={head.target.name!r}, ea_model_path={folder!r}"
    return f"EaModel.from_pretrained(use_eagle3={route.method == 'eagle3'}, {paths})"


def _from_pretrained(route: Route, head: Head, folder: str, length: int) -> str:
    return f"{route.method}.from_pretrained({folder!r})"


_EAGLE3 = Route(mappings.EAGLE3, "eagle3", maps_vocabulary=True, lacks=["qk_norm"])
_PLAIN_EAGLE3 = replace(_EAGLE3, lacks=["qk_norm", "norm_before_residual"])
_PLAIN_DFLASH = Route(mappings.DFLASH, "DFLASH", lacks=["anchor_predicts", "own_lm_head"])
_DSPARK = Route(mappings.SPECULATORS_DSPARK, "dspark", maps_vocabulary=True)
FORMATS = {
    "vllm": Format(
        "vLLM",
        _vllm,
        {
            "eagle3": _EAGLE3,
            "eagle": Route(mappings.EAGLE, "eagle", lacks=["bias"]),
            "medusa": Route(mappings.VLLM_MEDUSA, "medusa"),
            "dflash": Route(mappings.DFLASH, "dflash", maps_vocabulary=True, lacks=["anchor_predicts"]),
            "dspark": _DSPARK,
            "native mtp": Route(None, "mtp"),
        },
    ),
    "sglang": Format(
        "SGLang",
        _sglang,
        {
            "eagle3": replace(_PLAIN_EAGLE3, method="EAGLE3"),
            "eagle": Route(
                mappings.EAGLE, "EAGLE", lacks=["qkv_bias"], stated={"architectures": ["LlamaForCausalLMEagle"]}
            ),
            "dflash": _PLAIN_DFLASH,
            "native mtp": Route(None, "NEXTN"),
        },
    ),
    "trtllm": Format(
        "TensorRT-LLM",
        _trtllm,
        {
            "eagle3": replace(_PLAIN_EAGLE3, method="Eagle3"),
            "dflash": replace(_PLAIN_DFLASH, method="DFlash"),
            "native mtp": Route(None, "MTP"),
        },
    ),
    "speculators": Format(
        "speculators",
        lambda route, head, folder, length: shlex.join(["vllm", "serve", folder]),
        {
            "eagle3": Route(mappings.SPECULATORS_EAGLE3, "eagle3", maps_vocabulary=True),
            "dflash": Route(mappings.SPECULATORS_DFLASH, "dflash", maps_vocabulary=True, lacks=["anchor_predicts"]),
            "dspark": _DSPARK,
        },
    ),
    "eagle": Format(
        "The EAGLE authors' code",
        _eagle,
        {
            "eagle3": replace(_EAGLE3, lacks=[*_PLAIN_EAGLE3.lacks, "fc_norm", "norm_output", "norm_before_fc"]),
            "eagle": Route(mappings.EAGLE, "eagle", stated={"bias": True}),
        },
        families=["llama", "qwen2", "qwen3", "mixtral"],
        drafts_chain=False,
    ),
    # Both repeat one module for all blocks of the same shape, so that each would load over the one before.
    "medusa": Format(
        "The Medusa authors' code",
        _from_pretrained,
        {"medusa": Route(mappings.MEDUSA, "MedusaModel", most_blocks=1)},
        families=["llama", "mistral"],
        drafts_chain=False,
    ),
    "hydra": Format(
        "The Hydra authors' code",
        _from_pretrained,
        {
            "hydra": Route(mappings.HYDRA, "HydraModel", most_blocks=2),
            "hydra++": Route(mappings.HYDRA_PREFIX, "HydraModel", most_blocks=2),
        },
        families=["llama"],
        drafts_chain=False,
    ),
}


def route_for(head: Head, name: str) -> Route:
    """Refuses a head that the engine would not load, or would run as another head."""
    engine, method = FORMATS[name], variant(head.config)
    if method not in engine.routes:
        others = [other for other in FORMATS if method in FORMATS[other].routes]
        advice = f"Choose {' or '.join(others)}" if others else "Serve it with `python -m decode serve`"
        subject = "an MTP head that did not come with its target" if method == "mtp" else f"{method} heads"
        raise InputError(f"There is no {name} export for {subject}. {advice}.")
    route = engine.routes[method]
    reasons = _obstacles(head, route) + _config_obstacles(head, route)
    if name == "eagle":
        reasons += _eagle_obstacles(head)
    if name == "sglang":
        reasons += _sglang_obstacles(head)
    if engine.families and head.target.family not in (None, *engine.families):
        reasons.append(f"It loads only targets of the families {', '.join(engine.families)}. Choose another format.")
    require(not reasons, f"{engine.title} cannot run this head. {' '.join(reasons)}")
    return route


def chain_length(config: HeadConfig) -> int:
    """Gives the number of draft tokens in the chain that our commands have an engine serve."""
    most = config.max_depth or CHAIN
    return most if config.kind == "dflash" else min(most, CHAIN)  # a block is drafted whole


def serving_command(head: Head, name: str, folder: str) -> str:
    return FORMATS[name].command(route_for(head, name), head, as_argument(folder), chain_length(head.config))


def _obstacles(head: Head, route: Route) -> list[str]:
    options, layers = vars(head.config), head.target.num_layers
    reasons = [f"It has no {switch}: train with head.{switch} false." for switch in route.lacks if options[switch]]
    if route.most_blocks and options["blocks"] > route.most_blocks:
        reasons.append(f"It would share weights between blocks: train with head.blocks {route.most_blocks}.")
    if "taps" in options and not 0 < head.taps[0] <= head.taps[-1] < layers:
        reasons.append(
            f"Engines do not give the embeddings (tap 0) or the final, normed state ({layers}), and it reads "
            f"{list(head.taps)}: train with head.taps from 1 to {layers - 1}."
        )
    if options.get("own_lm_head") and route.method in ("dflash", "dspark") and len(head.d2t) == head.target.vocab_size:
        reasons.append("With the whole vocabulary it may score with the target's matrix: set head.own_lm_head false.")
    if head.config.kind in ("eagle", "dflash") and str(head.target.family).startswith("gemma"):
        reasons.append("It would give the head Gemma's embeddings without their scale. Train an eagle3 head.")
    if route.method == "dspark" and not options["markov_rank"]:
        reasons.append("It has no confidence without a Markov table: train with head.markov_rank above 0.")
    if head.config.kind == "eagle3" and len(head.taps) == 1:
        reasons.append("Engines do not pass a single tap through fc: train with two or more head.taps.")
    return reasons


def _config_obstacles(head: Head, route: Route) -> list[str]:
    """Engines read the head's layer through transformers, so it must accept the config that we would write."""
    contract = route.contract
    if contract is None or contract.layer_keys is None:
        return []
    family = contract.stated(head)[f"{contract.layer_keys}model_type"]
    try:
        AutoConfig.for_model(family, **deepcopy(write_layer_keys(head)))
    except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
        cause = str(error.__cause__ or error).strip().rstrip(".")
        advice = "Serve it with `python -m decode serve`"
        if head.config.kind != "dflash":
            advice += ", or train with head.kind dflash"
        return [f"transformers refuses a {family} config with the sizes of this target: {cause}. {advice}."]
    return []


def _sglang_obstacles(head: Head) -> list[str]:
    if head.config.kind != "eagle3" or sglang_taps.can_state(head.taps, head.target):
        return []
    taps = sorted({2, *head.taps[1:]})
    if len(taps) == 1:
        taps.append(3)
    return [
        f"For a {head.target.family} target it cannot be told to read tap 1, and would read other layers than "
        f"{list(head.taps)}: train with head.taps {taps}."
    ]


def _eagle_obstacles(head: Head) -> list[str]:
    spec, reasons = head.target, []
    if head.config.kind == "eagle3" and list(head.taps) != (taps := papers_taps(spec.num_layers)):
        reasons.append(f"Its taps are fixed: train with head.taps {taps}.")
    if spec.rope["rope_type"] != "default":
        reasons.append(f"It has no {spec.rope['rope_type']} rope, which the head has from its target. Choose vllm.")
    if spec.head_dim * spec.num_heads != spec.hidden_size:
        reasons.append("Its attention must be as wide as the state, and the target's is not. Choose vllm.")
    return reasons
