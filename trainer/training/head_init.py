"""Builds a run's heads, new or from an earlier head."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from heads import HEADS, Head, HeadConfig, TargetSpec, build_head
from heads.formats.convert import convert_head, keeping_embeddings
from heads.formats.load import load_head, weights_sha256
from heads.formats.mtp_checkpoint import load_released
from heads.formats.native import SavedHead, locate, read_config, report_malformed
from heads.models.draft_model import DraftModel
from heads.vocabulary import extend_vocabulary
from spec_common.console import log
from spec_common.errors import require
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.config.schema import Recipe
from trainer.run_dir import RunDir


class StartingHead(NamedTuple):
    """Holds a head that is trained already, as it is before the run changes its vocabulary or its weights."""

    head: Head
    parent: dict[str, Any] | None  # what the model card says of the run's warm start
    is_saved: bool  # whether it is the run's own best head


def first_heads(multi_head: MultiHeadConfig, target: TargetSpec) -> dict[str, Head]:
    """Returns the initial head of each recipe, by name."""
    heads = {}
    for name, recipe in multi_head.recipes.items():
        with about_head(name):
            heads[name] = first_head(recipe, target)
    return heads


def first_head(recipe: Recipe, target: TargetSpec) -> Head:
    """Returns the head that training starts from. Its draft vocabulary is not yet chosen or extended."""
    torch.manual_seed(recipe.seed)
    warm_start = recipe.train.warm_start
    if warm_start:
        return continued_head(load_head(warm_start, target).head, warm_start, recipe, target)
    require(
        not _keeps_embeddings(recipe), "head.keep_embeddings needs a head that has some. Name it in train.warm_start."
    )
    head = build_head(recipe.head, target)
    load_released(head)
    if isinstance(head, DraftModel):
        _load_pretrained(head)
    return head


def continued_head(earlier: Head, warm_start: str, recipe: Recipe, target: TargetSpec) -> Head:
    """Returns a trainable copy of the head that was loaded from `warm_start`, with the parts that the recipe adds."""
    earlier = _choose_embeddings(earlier, _keeps_embeddings(recipe), warm_start)
    added = recipe.head.added_to(earlier.config) if recipe.head.kind == earlier.config.kind else {}
    config = replace(earlier.config, **added)
    wanted = asdict(recipe.head)
    found = asdict(config)
    if (_vocabulary_size(recipe.head, earlier) or 0) >= len(earlier.d2t):  # It is extended once the data is there.
        found["draft_vocab_size"] = wanted["draft_vocab_size"]
    _check_settings(wanted, found, warm_start)
    head = build_head(config, earlier.target.located_at(target))
    head.load_state_dict(earlier.state_dict(), strict=not added)
    return head


def best_heads(multi_head: MultiHeadConfig, run: RunDir, target: TargetSpec) -> dict[str, Head]:
    """Returns the heads that a finished run has saved, ready to be trained further."""
    heads = {}
    for name in multi_head.recipes:
        saved = SavedHead.load(run.head(name)).head
        heads[name] = build_head(saved.config, saved.target.located_at(target))
        heads[name].load_state_dict(saved.state_dict())
    return heads


def starting_heads(
    heads: Mapping[str, Head], recipes: Mapping[str, Recipe], extended_run: RunDir | None
) -> dict[str, StartingHead]:
    """Returns those of the heads that can draft before the run's first step, and that training could make worse."""
    starts = {}
    for name, head in heads.items():
        warm_start = recipes[name].train.warm_start
        if extended_run:
            training = read_config(str(extended_run.head(name))).get("training") or {}
            starts[name] = StartingHead(head, training.get("parent"), is_saved=True)
        elif warm_start:
            starts[name] = StartingHead(head, _describe_parent(warm_start), is_saved=False)
        elif isinstance(head, DraftModel) or vars(head.config).get("native"):
            starts[name] = StartingHead(head, None, is_saved=False)
    return starts


def _describe_parent(name: str) -> dict[str, Any]:
    location = locate(name)
    with report_malformed(location):
        training = read_config(location).get("training") or {}
        grandparent = training.get("parent") or {}
        saw_traffic = bool(training.get("recordings") or grandparent.get("saw_traffic"))
    return {"name": name, "sha256": weights_sha256(name), "saw_traffic": saw_traffic}


def with_wanted_vocabulary(head: Head, config: HeadConfig, token_counts: Tensor, target: Target) -> Head:
    """Returns the head, or a copy with as many draft tokens as `config` asks for, if that is more.

    It adds the tokens that a new head would choose: the most frequent in `token_counts` [V], and then the lowest ids.
    """
    num_added = (_vocabulary_size(config, head) or 0) - len(head.d2t)
    if num_added <= 0:
        return head
    counts = F.pad(token_counts, (0, head.target.vocab_size - len(token_counts)))  # The target may pad otherwise.
    by_count = counts.argsort(descending=True, stable=True)
    added = by_count[~torch.isin(by_count, head.token_ids)][:num_added]
    log.print(
        f"Extending the draft vocabulary from {len(head.d2t):,} to {len(head.d2t) + num_added:,} tokens. "
        f"{int(counts[added].count_nonzero()):,} of the new ones occur in the replies."
    )
    return extend_vocabulary(head, added, target.output_matrix)


def _vocabulary_size(config: HeadConfig, head: Head) -> int | None:
    """Returns the number of draft tokens that `config` asks for, or None if it leaves that key at its default."""
    if config.draft_vocab_size == type(config).draft_vocab_size:
        return None
    return min(config.draft_vocab_size or head.target.vocab_size, head.target.vocab_size)


def _keeps_embeddings(recipe: Recipe) -> bool:
    return bool(vars(recipe.head).get("keep_embeddings"))


def _choose_embeddings(earlier: Head, keeps_embeddings: bool, warm_start: str) -> Head:
    """Returns the warm start with its own embeddings if the recipe keeps them, and otherwise without."""
    options = vars(earlier.config)
    has_embeddings = earlier.own_embeddings is not None or options.get("keep_embeddings")
    if keeps_embeddings:
        require(has_embeddings, f"{warm_start} has no embeddings of its own. Set head.keep_embeddings to false.")
        return keeping_embeddings(earlier) if "keep_embeddings" in options else earlier
    if has_embeddings:
        unless = ", unless you set head.keep_embeddings" if "keep_embeddings" in options else ""
        log.print(f"{warm_start} came with its own embeddings. Training uses the target's instead{unless}.")
    if options.get("keep_embeddings"):
        return convert_head(earlier, {"keep_embeddings": False}, earlier.token_ids, scale=1)
    return earlier


def _load_pretrained(head: DraftModel) -> None:
    pretrained = ModelCheckpoint(vars(head.config)["model"], "float32", devices=[torch.device("cpu")])
    require(
        pretrained.spec.tokenizer_hash == head.target.tokenizer_hash,
        f"head.model is {pretrained.name}, which has another vocabulary than {head.target.name}. "
        "Choose a smaller model with the same tokenizer.",
    )
    head.load_pretrained(pretrained.load_model())


def _check_settings(wanted: dict[str, Any], found: dict[str, Any], warm_start: str) -> None:
    """Refuses recipe keys that contradict the warm start. A key left at its default takes the warm start's value."""
    kind = wanted["kind"]
    if kind == found["kind"]:
        config_class, _ = HEADS[kind]
        defaults = {field.name: field.default for field in fields(config_class)}
        conflicts = [key for key in wanted if wanted[key] not in (defaults[key], found[key])]
    else:
        conflicts = ["kind"]
    changes = [f"head.{key} to {json.dumps(found[key])}" for key in conflicts]
    require(
        not changes,
        f"The head in {warm_start} does not match the recipe. To start from it, set {' and '.join(changes)}.",
    )
    inherited = [
        f"head.{key} = {json.dumps(found[key])}"
        for key in wanted
        if wanted[key] != found[key] and key != "architecture"
    ]
    if inherited:
        log.print(f"Using these settings from the warm-start head {warm_start}: {', '.join(inherited)}.")
