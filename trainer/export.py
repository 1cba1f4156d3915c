"""`python -m trainer export`, and the exports that a recipe asks for."""

import json
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import HfApi

from decode.model.checkpoint import ModelCheckpoint
from heads import Head
from heads.formats.engines import OURS, route_for, serving_command
from heads.formats.export import write_head
from heads.formats.load import NOTES, load_head, named_target
from heads.formats.native import CARD, SavedHead, locate, read_config
from heads.weights import dtype_name, find_file
from spec_common.atomic_io import atomic_dir, write_json, write_text
from spec_common.console import log, out
from spec_common.errors import InputError, first_line, require
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.reporting.model_card import caveats, generate_command, model_card, target_of

if TYPE_CHECKING:
    from trainer.run_dir import RunDir

CONTENTS = ".exported"  # lists what an export wrote, which is all that a later one may replace


def run(args: Namespace) -> None:
    place = locate(args.head)
    config = read_config(place)
    is_ours = "format_version" in config or find_file(place, NOTES)
    model = args.model or (None if is_ours else named_target(config))
    source = ModelCheckpoint(model) if model else None
    saved = load_head(place, source.spec if source else None)
    if source:
        require(not source.adapter, f"{model} is an adapter. Merge it into its base, and name the result.")
        if saved.target_weights_hash not in (None, source.weights_hash):
            log.print(f"The head was trained on other weights than those of {model}, and may accept less with them.")
            saved.head.own_embeddings = None  # a head of ours holds only a copy of its earlier target's
        # The first release stored a LongRoPE target's short context, and SGLang refuses a head that states less.
        max_positions = max(saved.head.target.max_positions, source.spec.max_positions)
        saved.head.target = replace(saved.head.target, name=source.name, max_positions=max_positions)
    require(args.to.resolve() != Path(place).resolve(), f"--to is the head's own folder, {place}. Name a new one.")
    export(saved, args.format, args.to, args.push)


def export(saved: SavedHead, format_name: str, folder: Path, repository: str | None = None) -> None:
    head = saved.head
    if format_name != OURS:
        route_for(head, format_name)
    _check_replaceable(folder)

    @cache
    def model() -> Any:
        dtype = dtype_name(next(head.parameters()).dtype)
        return ModelCheckpoint(head.target.name, dtype, devices=[torch.device("cpu")]).load_model()

    if head.own_embeddings is not None:
        require(
            not saved.has_other_embeddings(model().get_input_embeddings()),
            f"The head came with other embeddings than those of {head.target.name}, and an export would lose them. "
            "Name the model that it was made for in --model, or adapt it with `fit --train.warm_start`.",
        )
    with atomic_dir(folder) as pending:
        write_head(saved, format_name, pending, model)
        write_text(pending / CARD, model_card(saved, format_name, repository or "."))
        write_json(pending / CONTENTS, sorted(path.name for path in pending.iterdir()))
    log.print(f"Wrote {folder} for {format_name}, and loaded it again: it is the same head.")
    for caveat in caveats(head, format_name, target_of(saved).get("adapter")):
        log.print(caveat)
    if repository:
        _push(folder, repository)
    place = repository or str(folder.resolve())
    out.print(
        generate_command(target_of(saved), place) if format_name == OURS else serving_command(head, format_name, place)
    )


def check_asked(multi_head: MultiHeadConfig, heads: Mapping[str, Head]) -> None:
    for name, recipe in multi_head.recipes.items():
        with about_head(name):
            for format_name in recipe.exports:
                route_for(heads[name], format_name)
                for caveat in caveats(heads[name], format_name, recipe.target.adapter):
                    log.print(f"Export to {format_name}: {caveat}")


def export_asked(multi_head: MultiHeadConfig, run: "RunDir") -> None:
    for name, recipe in multi_head.recipes.items():
        with about_head(name):
            for format_name in recipe.exports:
                export(SavedHead.load(run.head(name)), format_name, run.export(name, format_name))


def _check_replaceable(folder: Path) -> None:
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Give --to a folder.")
    require(not folder.exists() or not folder.samefile("."), "--to is the working folder. Name one inside it.")
    names = {path.name for path in folder.glob("*")}
    with suppress(OSError, ValueError, TypeError):
        names -= {CONTENTS, *json.loads((folder / CONTENTS).read_bytes())}
    require(
        not names,
        f"{folder} holds files that an export must not replace. Give --to a new folder, or empty this one.",
    )


def _push(folder: Path, repository: str) -> None:
    try:
        hub = HfApi()
        url = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(
            repo_id=url.repo_id, folder_path=folder, ignore_patterns=[CONTENTS], commit_message="Upload a draft head"
        )
    except Exception as error:  # the Hub client passes on the errors of its transport
        raise InputError(
            f"The export is whole in {folder}, but was not uploaded to {repository}: {first_line(error).rstrip('.')}. "
            "Check the name and the network, run `hf auth login` with a token that may write, and try again."
        ) from error
    log.print(f"Uploaded to {url}")
