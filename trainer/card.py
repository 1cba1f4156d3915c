"""The README that travels with a head."""

import shlex
from dataclasses import asdict
from pathlib import Path
from textwrap import indent

import yaml

from decode.request import Acceptance
from trainer.recipe import Recipe


def generate_command(recipe: Recipe, head: str | Path) -> str:
    target = recipe.target
    flags = ["--model", target.model, "--drafter", str(head)]
    flags += ["--adapter", target.adapter] if target.adapter else []
    flags += ["--gpus", str(target.gpus)] if target.gpus > 1 else []
    return f'python -m decode generate {shlex.join(flags)} "What is a comet?"'


def model_card(recipe: Recipe, acceptance: Acceptance, step: int) -> str:
    metadata: dict[str, object] = {"library_name": "headstart", "tags": ["speculative-decoding", recipe.head.kind]}
    if not Path(recipe.target.model).exists():  # the Hub refuses a base model that is not its own
        metadata["base_model"] = recipe.target.model
    tree, validation = recipe.tree, recipe.validation
    growth = "static" if tree.static else "dynamic"
    by_depth = ", ".join(f"{share:.0%}" for share in acceptance.by_depth(tree.depth))
    # Users' names and paths stand only in indented blocks, where Markdown reads nothing into them.
    return f"""---
{yaml.safe_dump(metadata)}---

# Draft head ({recipe.head.kind})

This head guesses its target's next tokens, so that the target writes the same text in fewer steps.
It is no language model by itself. With Headstart installed, from this folder:

{indent(generate_command(recipe, "."), "    ")}

## Acceptance

Acceptance length is **{acceptance.length:.3f}** tokens a step, the bonus token included, after {step} \
training steps. Depth by depth, drafts were accepted in {by_depth} of the steps that got that far.

It was measured on the replies to {validation.prompts} held-out prompts, of up to {validation.max_tokens} tokens at \
temperature {validation.temperature:g}, with a {growth} tree of {tree.tokens} draft tokens, depth \
{tree.depth} and top-k {tree.top_k}. Prompts unlike the training data will accept less.

## Recipe

{indent(yaml.safe_dump(asdict(recipe), sort_keys=False), "    ")}"""
