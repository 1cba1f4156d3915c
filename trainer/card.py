"""The README that travels with a head."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from decode.acceptance import Acceptance
from decode.console import printable
from decode.data.files import suffix
from heads import Head
from heads.formats.engines import FORMATS, OURS, serving_command
from heads.formats.write import drafts_more_tokens
from heads.saved import SavedHead, explained
from trainer.lineup import without_server
from trainer.recipe import Recipe

MEDUSA_DEPTH = 5  # its authors' loader builds that many, whatever the config says


def record(recipe: Recipe, acceptance: Acceptance, step: int) -> dict[str, Any]:
    """What a saved head keeps of its training."""
    keys, by_depth = without_server(asdict(recipe)), acceptance.by_depth(recipe.tree.depth)
    return {"recipe": keys, "step": step, "acceptance_length": acceptance.length, "acceptance_by_depth": by_depth}


def generate_command(target: Mapping[str, Any], head: str | Path) -> str:
    """`target` is that section of a recipe."""
    flags = ["--model", target["model"], "--drafter", str(head)]
    flags += ["--adapter", target["adapter"]] if target.get("adapter") else []
    flags += ["--gpus", str(target["gpus"])] if target.get("gpus", 1) > 1 else []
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
        "With Headstart:",
        _literal(generate_command(target, place)),
    ]
    if format_name != OURS:
        parts += [f"{FORMATS[format_name].title} runs it with:", _literal(serving_command(head, format_name, place))]
    parts += caveats(head, format_name, target.get("adapter"))
    parts += _training(training) if training else ["It was converted from another format, and not measured."]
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


def _training(training: dict[str, Any]) -> list[str]:
    recipe = training["recipe"]
    tree, validation, data = recipe["tree"], recipe["validation"], recipe["data"]
    by_depth = ", ".join(f"{share:.0%}" for share in training["acceptance_by_depth"])
    replies = "The target wrote the replies" if data["replies"] == "target" else "The replies are the data's own"
    prompts, sources = [f"{replies}, and the prompts too."], "\n".join(_sources(data))
    return [
        "## Acceptance",
        f"Acceptance length is **{training['acceptance_length']:.3f}** tokens a step, the bonus token included, after "
        f"{training['step']} training steps. Depth by depth, drafts were accepted in {by_depth} of the steps that "
        "got that far.",
        f"Headstart measured it on the replies to {validation['prompts']} held-out prompts, of up to "
        f"{validation['max_tokens']} tokens at temperature {validation['temperature']:g}, with a "
        f"{'static' if tree['static'] else 'dynamic'} tree of {tree['tokens']} draft tokens, depth {tree['depth']} "
        f"and top-k {tree['top_k']}. A chain will accept less than a tree, as will prompts unlike the training data.",
        "## Data",
        *([f"{replies}. The prompts are from:", _literal(sources)] if sources else prompts),
        "## Recipe",
        _literal(yaml.safe_dump(recipe, sort_keys=False)),
    ]


def _literal(text: str) -> str:
    """Users' names and paths stand only in indented blocks, where Markdown reads nothing into them."""
    return indent(printable(text.rstrip("\n")), "    ")
