"""The README that travels with a head."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from decode.core.stats import SpecDecodeStats
from heads import Head
from heads.formats.engines import FORMATS, OURS, as_argument, chain_length, serving_command
from heads.formats.export import drafts_more_tokens
from heads.formats.native import SavedHead, explained
from spec_common.console import printable
from spec_common.data.readers import suffix
from spec_common.typed_config import typed
from trainer.config.multi_head import without_server
from trainer.config.schema import Recipe

MEDUSA_DEPTH = 5  # its authors' loader builds that many, whatever the config says


@dataclass(frozen=True)
class Chain:
    """The chain that an export's command serves, and its acceptance length on the held-out prompts."""

    tokens: int
    acceptance_length: float


def record(recipe: Recipe, acceptance: SpecDecodeStats, step: int, chain: Chain | None = None) -> dict[str, Any]:
    """Gives what a saved head keeps of its training."""
    return {
        "recipe": without_server(asdict(recipe)),
        "step": step,
        "acceptance_length": acceptance.length,
        "acceptance_by_depth": acceptance.by_depth(recipe.tree.depth),
        "chain": asdict(chain) if chain else None,
    }


def generate_command(target: Mapping[str, Any], head: str | Path, fixed_draft: bool = False) -> str:
    """`target` is that section of a recipe."""
    flags = ["--model", as_argument(target["model"]), "--drafter", as_argument(str(head))]
    flags += ["--adapter", as_argument(target["adapter"])] if target.get("adapter") else []
    flags += ["--gpus", str(target["gpus"])] if target.get("gpus", 1) > 1 else []
    flags += ["--fixed-draft"] if fixed_draft else []
    return f'python -m decode generate {shlex.join(flags)} "What is a comet?"'


def caveats(head: Head, format_name: str, adapter: str | None) -> list[str]:
    """Why an engine that loads the head may still accept other drafts than we do."""
    found = []
    if drafts_more_tokens(head, format_name):
        found.append(
            f"The head was trained on {len(head.d2t):,} tokens, and in this format it drafts from the whole "
            "vocabulary, so its acceptance will differ from ours. For the same, train with head.draft_vocab_size null."
        )
    if adapter and format_name != OURS:
        found.append("It was trained on the target with a LoRA adapter. Merge that, and name the result in --model.")
    if format_name == "vllm" and head.config.kind == "medusa":
        found.append("vLLM 0.35 and later have no Medusa, and reject this command. Serve the head with vLLM 0.32.")
    if format_name == "medusa" and head.config.max_depth != MEDUSA_DEPTH:
        found.append(f"That loader builds {MEDUSA_DEPTH} heads, and leaves missing ones random: use no deeper a tree.")
    return found


def target_of(saved: SavedHead) -> dict[str, Any]:
    """As a recipe names it. An export may have put another model in the place of the recipe's."""
    trained_on, name = saved.training["recipe"]["target"] if saved.training else {}, saved.head.target.name
    return trained_on if trained_on.get("model") == name else {"model": name}


@explained("What was saved")
def model_card(saved: SavedHead, format_name: str = OURS, place: str = ".") -> str:
    """`place` is the head's name on the Hub, or its folder as seen from the card."""
    head, training = saved.head, saved.training
    target = target_of(saved)
    parts = [
        f"---\n{yaml.safe_dump(_metadata(saved, format_name))}---",
        f"# Draft head ({head.config.kind})",
        "This head guesses its target's next tokens, so that the target writes the same text in fewer steps. "
        "It is no language model by itself. Its target is:",
        _literal(head.target.name),
    ]
    if format_name != OURS:
        engine = FORMATS[format_name]
        parts += [f"## In {engine.title.replace('The ', 'the ')}", _literal(serving_command(head, format_name, place))]
        if training:
            parts.append(_engine_acceptance(head, training, engine.drafts_chain))
    parts += caveats(head, format_name, target.get("adapter"))
    parts += ["## In Headstart", _literal(generate_command(target, place, fixed_draft=bool(training)))]
    if training:
        parts += [_tree_acceptance(saved, training), *_training(training)]
    else:
        parts.append("It was converted from another format, and not measured.")
    return "\n\n".join(parts) + "\n"


def _metadata(saved: SavedHead, format_name: str) -> dict[str, object]:
    metadata: dict[str, object] = {
        "library_name": "speculators" if format_name == "speculators" else "headstart",
        "pipeline_tag": "text-generation",
        "tags": list(dict.fromkeys(["speculative-decoding", "draft-model", saved.head.config.kind, format_name])),
    }
    if _is_on_the_hub(saved.head.target.name):  # which refuses a card that names anything else
        metadata["base_model"] = saved.head.target.name
    if saved.training and (names := list(filter(_is_a_hub_data_set, _sources(saved.training["recipe"]["data"])))):
        metadata["datasets"] = names
    return metadata


def _sources(data: dict[str, Any]) -> list[str]:
    return [data["path"]] if data["path"] else [source["path"] for source in data.get("mix") or ()]


def _is_on_the_hub(name: Any) -> bool:
    looks_so = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    return bool(looks_so) and not Path(name).exists()


def _is_a_hub_data_set(name: Any) -> bool:
    return _is_on_the_hub(name) and "/" in name and not suffix(Path(name))


def _engine_acceptance(head: Head, training: dict[str, Any], drafts_chain: bool) -> str:
    if not drafts_chain:
        return "That code drafts a tree of its own, whose acceptance length was not measured."
    tokens = chain_length(head.config)
    served = f"That command drafts a chain of {tokens} tokens"
    chain = typed(training.get("chain"), Chain | None, "the chain of the head's training")
    if chain is None or chain.tokens != tokens:
        return (
            f"{served}, whose acceptance length was not measured. "
            f"To measure it, give `python -m decode bench` the flags `--draft-depth {tokens} --fixed-draft`."
        )
    return f"{served}, with an acceptance length of **{chain.acceptance_length:.3f}** as Headstart measured it."


def _tree_acceptance(saved: SavedHead, training: dict[str, Any]) -> str:
    shares = typed(training["acceptance_by_depth"], list[float], "The head's acceptance_by_depth")
    by_depth = ", ".join(f"{share:.0%}" for share in shares)
    if saved.static_paths:
        tree = f"a static tree of {len(saved.static_paths)} tokens"
    else:
        tree = "a dynamic tree of {tokens:d} tokens, depth {depth:d} and top-k {top_k:d}".format(**saved.tree)
    return (
        f"That command drafts {tree}, with an acceptance length of **{training['acceptance_length']:.3f}**. "
        f"Depth by depth, drafts were accepted in {by_depth} of the steps that got that far. "
        "Without `--fixed-draft`, Headstart drafts only as much as pays on your machine, and accepts less."
    )


def _training(training: dict[str, Any]) -> list[str]:
    """Describes the run. Whatever a sentence takes from the head's config is first made a number."""
    recipe = training["recipe"]
    validation, data = recipe["validation"], recipe["data"]
    step = typed(training["step"], int, "The head's training step")
    count = typed(validation["prompts"], int, "The head's validation.prompts")
    max_tokens = typed(validation["max_tokens"], int, "The head's validation.max_tokens")
    temperature = typed(validation["temperature"], float, "The head's validation.temperature")
    replies = "The target wrote the replies" if data["replies"] == "target" else "The replies are the data's own"
    prompts, sources = [f"{replies}, and the prompts too."], "\n".join(_sources(data))
    return [
        "## How it was measured",
        f"Acceptance length is tokens a step, the bonus token included. It was measured after {step} training steps, "
        f"on the replies to {count} held-out prompts, of up to {max_tokens} tokens at temperature {temperature:g}. "
        "Prompts unlike the training data will accept less.",
        "## Data",
        *([f"{replies}. The prompts are from:", _literal(sources)] if sources else prompts),
        "## Recipe",
        _literal(yaml.safe_dump(recipe, sort_keys=False)),
    ]


def _literal(text: str) -> str:
    """Users' names and paths stand only in indented blocks, where Markdown reads nothing into them."""
    return indent(printable(text.rstrip("\n")), "    ")
