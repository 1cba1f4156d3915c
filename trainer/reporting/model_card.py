"""Builds the model card, which is the README.md that is saved with a head and with each export."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from decode.core.stats import SpecDecodeStats
from heads import Head
from heads.formats.commands import TARGET_GGUF, as_argument
from heads.formats.engines import FORMATS, GGUF, OURS, chain_length, serving_command
from heads.formats.export import drafts_more_tokens
from heads.formats.native import SavedHead, report_malformed
from heads.spec import TargetSpec
from spec_common.console import printable
from spec_common.data.readers import suffix
from spec_common.data.template_kwargs import TemplateKwargs, trained_with
from spec_common.typed_config import flatten, nested, typed
from trainer.config.learn_loader import is_fit_only
from trainer.config.multi_head import without_server
from trainer.config.schema import Recipe

MEDUSA_DEPTH = 5  # the Medusa authors' loader builds this many heads, whatever the config says
TARGET_GGUF_HINT = f"Replace {TARGET_GGUF} with the path of a GGUF of the target, which may be quantised."
NAME_A_REVISION = ("vllm", "sglang", "trtllm")  # the formats whose commands do
PRIVACY_WARNING = "**Its weights may reveal the text of that server's users.**"
LIBRARY_NAMES = {"speculators": "speculators", GGUF: "gguf"}  # as the Hub knows them; other formats are "headstart"


@dataclass(frozen=True)
class Chain:
    """Holds the size of the chain that an export's command serves, and its acceptance length on held-out prompts."""

    tokens: int
    acceptance_length: float


@dataclass(frozen=True)
class Parent:
    """Identifies the head that a run started from, with its acceptance length on that run's held-out prompts."""

    name: str
    sha256: str
    acceptance_length: float
    saw_traffic: bool = False  # whether it, or a head before it, learnt from a server's recording


@dataclass(frozen=True)
class Served:
    """Describes the traffic that a head has learnt from, and what the head before it achieved on its newest part."""

    requests: int
    held_out: int
    replaced_acceptance_length: float


def record(recipe: Recipe, acceptance: SpecDecodeStats, step: int, chain: Chain | None = None) -> dict[str, Any]:
    """Returns the record of its training that is saved with a head."""
    return {
        "recipe": without_server(asdict(recipe)),
        "step": step,
        "acceptance_length": acceptance.length,
        "acceptance_by_depth": acceptance.by_depth(recipe.tree.depth),
        "chain": asdict(chain) if chain else None,
    }


def generate_command(
    target: Mapping[str, Any], head: str | Path, template_kwargs: Sequence[TemplateKwargs], fixed_draft: bool = False
) -> str:
    """Returns the command that generates with the head in Headstart, with the first of `template_kwargs`.

    `target` is that section of a recipe.
    """
    flags = ["--model", as_argument(target["model"]), "--drafter", as_argument(str(head))]
    if target.get("revision"):
        flags += ["--revision", target["revision"]]
    if target.get("adapter"):
        flags += ["--adapter", as_argument(target["adapter"])]
    if target.get("gpus", 1) > 1:
        flags += ["--gpus", str(target["gpus"])]
    if target.get("tensor_parallel", 1) > 1:
        flags += ["--tensor-parallel-size", str(target["tensor_parallel"])]
    if template_kwargs and template_kwargs[0]:
        flags += ["--chat-template-kwargs", json.dumps(template_kwargs[0])]
    if fixed_draft:
        flags.append("--fixed-draft")
    return f'python -m decode generate {shlex.join(flags)} "What is a comet?"'


def caveats(head: Head, format_name: str, adapter: str | None) -> list[str]:
    """Returns the reasons why the head may behave differently in this engine than in Headstart."""
    messages = []
    if drafts_more_tokens(head, format_name):
        messages.append(
            f"The head was trained on {len(head.d2t):,} tokens, and in this format it drafts from the whole "
            "vocabulary, so its acceptance will differ from ours. To avoid that, train with head.draft_vocab_size null."
        )
    if adapter and format_name != OURS:
        messages.append("The head was trained with a LoRA adapter. Merge it into the target, and give that in --model.")
    if head.target.revision and format_name not in (OURS, *NAME_A_REVISION):
        messages.append(
            "The head was made for a chosen revision of its target, and this format's command cannot name one. "
            "Download that revision, and serve it as the target."
        )
    if format_name == "vllm" and head.config.kind == "medusa":
        messages.append("vLLM 0.35 and later have no Medusa, and reject this command. Serve the head with vLLM 0.32.")
    if format_name == "medusa" and head.config.max_depth != MEDUSA_DEPTH:
        messages.append(
            f"The Medusa authors' loader always builds {MEDUSA_DEPTH} heads, and leaves any that are missing random. "
            f"Use a tree of depth {head.config.max_depth} at most."
        )
    return messages


def target_section(saved: SavedHead) -> dict[str, Any]:
    """Returns the `target` section of the head's recipe, or only the model if an export has named another.

    Its revision is the commit, since a branch may have moved.
    """
    name = saved.head.target.name
    trained_on = saved.training["recipe"]["target"] if saved.training else {}
    section = trained_on if trained_on.get("model") == name else {"model": name}
    return section | {"revision": saved.head.target.pinned_commit}


@report_malformed("The saved head")
def model_card(saved: SavedHead, format_name: str = OURS, location: str = ".") -> str:
    """Returns the card's Markdown. `location` is the head's name on the Hub, or its folder relative to the card."""
    head = saved.head
    training = saved.training
    target = target_section(saved)
    parts = [
        f"---\n{yaml.safe_dump(_front_matter(saved, format_name))}---",
        f"# Draft head ({head.config.kind})",
        "This is a draft head for speculative decoding. It drafts its target's next tokens, so that the target "
        "generates the same text in fewer steps, except where rounding flips a near-tie, as it can in half precision. "
        "It is not meant to generate by itself. Its target is:",
        _code_block(_target_lines(head.target)),
    ]
    if format_name != OURS:
        engine = FORMATS[format_name]
        parts.append(f"## In {engine.title.replace('The ', 'the ')}")
        parts.append(_code_block(serving_command(head, format_name, location)))
        if format_name == GGUF:
            parts.append(TARGET_GGUF_HINT)
        if training:
            parts.append(_engine_acceptance(head, training, engine.drafts_chain))
    parts += caveats(head, format_name, target.get("adapter"))
    is_language_model = head.config.kind == "draft_model" and format_name != OURS
    if format_name != GGUF and not is_language_model:  # Headstart loads every other export as the head that it was.
        command = generate_command(target, location, trained_with(training), fixed_draft=bool(training))
        parts += ["## In Headstart", _code_block(command)]
        if training:
            parts.append(_tree_acceptance(saved, training))
    if training and "served" in training:
        parts += _served_sections(training)
    elif training:
        parts += _training_sections(training)
    else:
        parts.append("It was converted from another format, and not measured.")
    return "\n\n".join(parts) + "\n"


def _target_lines(target: TargetSpec) -> str:
    lines = [target.name]
    if target.revision not in (None, target.commit):
        lines.append(f"revision {target.revision}")
    if target.commit:
        lines.append(f"commit {target.commit}")
    return "\n".join(lines)


def _front_matter(saved: SavedHead, format_name: str) -> dict[str, object]:
    metadata: dict[str, object] = {
        "library_name": LIBRARY_NAMES.get(format_name, "headstart"),
        "pipeline_tag": "text-generation",
        "tags": list(dict.fromkeys(["speculative-decoding", "draft-model", saved.head.config.kind, format_name])),
    }
    if _is_hub_name(saved.head.target.name):  # the Hub refuses a card that names any other base model
        metadata["base_model"] = saved.head.target.name
    if saved.training:
        sources = _sources(saved.training["recipe"]["data"])
        datasets = [name for name in sources if _is_hub_dataset(name) and name not in _recordings(saved.training)]
        if datasets:
            metadata["datasets"] = datasets
    return metadata


def _sources(data: dict[str, Any]) -> list[str]:
    return [data["path"]] if data["path"] else [source["path"] for source in data.get("mix") or ()]


def _recordings(training: dict[str, Any]) -> list[str]:
    """Returns those of the data's sources that were a server's recordings."""
    return typed(training.get("recordings", []), list[str], "The head's recordings")


def _is_hub_name(name: Any) -> bool:
    looks_like_hub_name = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    return bool(looks_like_hub_name) and not Path(name).exists()


def _is_hub_dataset(name: Any) -> bool:
    return _is_hub_name(name) and "/" in name and not suffix(Path(name))


def _engine_acceptance(head: Head, training: dict[str, Any], drafts_chain: bool) -> str:
    if not drafts_chain:
        return "That code chooses its own drafts, whose acceptance length was not measured."
    tokens = chain_length(head.config)
    served = f"That command drafts a chain of {tokens} tokens"
    chain = typed(training.get("chain"), Chain | None, "the chain of the head's training")
    if chain is None or chain.tokens != tokens:
        return (
            f"{served}, whose acceptance length was not measured. "
            f"To measure it, give `headstart bench` the flags `--draft-depth {tokens} --fixed-draft`."
        )
    return f"{served}, with an acceptance length of **{chain.acceptance_length:.3f}** as Headstart measured it."


def _tree_acceptance(saved: SavedHead, training: dict[str, Any]) -> str:
    rates = typed(training["acceptance_by_depth"], list[float], "The head's acceptance_by_depth")
    by_depth = ", ".join(f"{rate:.0%}" for rate in rates)
    if saved.static_paths:
        tree = f"a static tree of {len(saved.static_paths)} tokens"
    else:
        tree = "a dynamic tree of {tokens:d} tokens, depth {depth:d} and top-k {top_k:d}".format(**saved.tree)
    return (
        f"That command drafts {tree}, with an acceptance length of **{training['acceptance_length']:.3f}**. "
        f"The acceptance rate at each depth, among the steps that reached it, was {by_depth}. "
        "Without `--fixed-draft`, Headstart uses the draft size that is fastest on your machine, so the acceptance "
        "length can be lower."
    )


def _training_sections(training: dict[str, Any]) -> list[str]:
    """Describes the run. A value from the head's config enters a sentence only as a number, and so never as markup."""
    recipe = training["recipe"]
    validation = recipe["validation"]
    step = typed(training["step"], int, "The head's training step")
    num_prompts = typed(validation["prompts"], int, "The head's validation.prompts")
    max_tokens = typed(validation["max_tokens"], int, "The head's validation.max_tokens")
    temperature = typed(validation["temperature"], float, "The head's validation.temperature")
    coverage = typed(training.get("vocabulary_coverage"), float | None, "The head's vocabulary_coverage")
    covered = "" if coverage is None else f"Its draft vocabulary covers {coverage:.1%} of those replies' tokens. "
    parent = typed(training.get("parent"), Parent | None, "the parent of the head's training")
    saw_traffic = _recordings(training) or (parent and parent.saw_traffic)
    return [
        "## How it was measured",
        "Acceptance length is the mean number of tokens per decode step, including the bonus token. "
        f"It was measured after {step} training steps, on the replies to {num_prompts} held-out prompts, "
        f"of up to {max_tokens} tokens at temperature {temperature:g}. {covered}"
        "The acceptance length will be lower on prompts that are unlike the training data.",
        *_parent_paragraphs(parent, step),
        "## Data",
        *_data_paragraphs(recipe["data"]),
        *([f"It learnt from the recorded traffic of a server. {PRIVACY_WARNING}"] if saw_traffic else []),
        *_template_paragraphs(trained_with(training)),
        "## Recipe",
        _code_block(yaml.safe_dump(recipe, sort_keys=False)),
    ]


def _served_sections(training: dict[str, Any]) -> list[str]:
    """Describes a head that `learn` has published."""
    served = typed(training["served"], Served, "the served requests of the head's training")
    step = typed(training["step"], int, "The head's training step")
    parent = typed(training["recipe"]["train"]["warm_start"], str | None, "The head's train.warm_start")
    recipe = nested({key: value for key, value in flatten(training["recipe"]) if not is_fit_only(key)})
    return [
        "## How it was measured",
        "Acceptance length is the mean number of tokens per decode step, including the bonus token. "
        f"It was measured after {step} training steps, on the {served.held_out} newest requests, which the head had "
        f"not been trained on. The head that it replaced had {served.replaced_acceptance_length:.3f} on them.",
        *(["## Parent", "Learning began from this head:", _code_block(parent)] if parent else []),
        "## Data",
        f"It learnt from the traffic of a server, which had recorded {served.requests:,} requests by then. "
        f"{PRIVACY_WARNING}",
        "## Recipe",
        _code_block(yaml.safe_dump(recipe, sort_keys=False)),
    ]


def _parent_paragraphs(parent: Parent | None, step: int) -> list[str]:
    if parent is None:
        return []
    if step:
        relation = (
            f"It was fine-tuned from the head below, whose acceptance length on the same prompts and with the same "
            f"tree was {parent.acceptance_length:.3f}."
        )
    else:
        relation = "It has the weights of the head below. Fine-tuning with this data and recipe did not improve them."
    return ["## Parent", relation, _code_block(f"{parent.name}\nSHA-256 of its weights: {parent.sha256}")]


def _data_paragraphs(data: dict[str, Any]) -> list[str]:
    replies = "The target generated the replies" if data["replies"] == "target" else "The replies came with the data"
    sources = "\n".join(_sources(data))
    if not sources:
        return [f"{replies}, and the prompts too."]
    return [f"{replies}. The prompts are from:", _code_block(sources)]


def _template_paragraphs(template_kwargs: Sequence[TemplateKwargs]) -> list[str]:
    if not any(template_kwargs):
        return []
    return [
        "The chats were rendered with these `chat_template_kwargs`, the most common first. Serve the target with the "
        "same, since other ones change its replies, and the head then drafts less well:",
        _code_block("\n".join(map(json.dumps, template_kwargs))),
    ]


def _code_block(text: str) -> str:
    """Returns an indented code block. Names and paths from users go only in these, where Markdown is not parsed."""
    return indent(printable(text.rstrip("\n")), "    ")
