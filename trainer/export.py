"""Runs `headstart export`, and writes the exports that a recipe asks for."""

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
from heads.formats.convert import keeping_embeddings
from heads.formats.engines import GGUF, OURS, serving_command, support_for
from heads.formats.export import write_head
from heads.formats.load import SIDECAR, load_head, named_target
from heads.formats.native import CARD, SavedHead, locate, read_config
from heads.weights import dtype_name, find_file
from spec_common.atomic_io import atomic_dir, write_json, write_text
from spec_common.console import log, out
from spec_common.data.template_kwargs import trained_with
from spec_common.errors import InputError, first_line, require, require_package
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.reporting.model_card import TARGET_GGUF_HINT, caveats, generate_command, model_card, target_section

if TYPE_CHECKING:
    from trainer.run_dir import RunDir

MANIFEST = ".exported"  # lists the files that an export wrote; a later export may replace only those


def run(args: Namespace) -> None:
    """Runs the `export` subcommand."""
    location = locate(args.head)
    config = read_config(location)
    is_ours = "format_version" in config or find_file(location, SIDECAR)
    model = args.model
    require(model or args.revision is None, "--revision is that of --model. Give both, or neither.")
    if not model and not is_ours:
        model = named_target(config)
    if model:
        checkpoint = ModelCheckpoint(model, revision=args.revision)
        saved = load_head(location, checkpoint.spec)
        require(not checkpoint.adapter, f"{model} is an adapter. Merge it into its base, and give that in --model.")
        _retarget(saved, checkpoint, model)
    else:
        saved = load_head(location)
    require(args.to.resolve() != Path(location).resolve(), f"--to is the head's own folder, {location}. Use a new one.")
    export(saved, args.format, args.to, args.push)


def export(saved: SavedHead, format_name: str, folder: Path, repository: str | None = None) -> None:
    """Writes the head and its model card to `folder`, uploads that if asked to, and prints the serving command."""
    head = saved.head
    if format_name != OURS:
        _check_exportable(head, format_name)
    _check_replaceable(folder)

    @cache
    def load_target() -> Any:
        dtype = dtype_name(next(head.parameters()).dtype)
        cpu = torch.device("cpu")
        return ModelCheckpoint(head.target.name, dtype, devices=[cpu], revision=head.target.pinned_commit).load_model()

    if head.own_embeddings is not None and saved.has_other_embeddings(load_target().get_input_embeddings()):
        require(
            "keep_embeddings" in vars(head.config),
            f"The head came with other embeddings than those of {head.target.name}, and an export would lose them. "
            "Give the model that it was made for in --model, or adapt it with `fit --train.warm_start`.",
        )
        log.print(f"The head came with other embeddings than those of {head.target.name}, so the export has them too.")
        saved = replace(saved, head=keeping_embeddings(head))
    with atomic_dir(folder) as pending:
        write_head(saved, format_name, pending, load_target)
        write_text(pending / CARD, model_card(saved, format_name, repository or "."))
        write_json(pending / MANIFEST, sorted(path.name for path in pending.iterdir()))
    log.print(f"Exported the head to {folder} in the {format_name} format, and checked it by reading it back.")

    target = target_section(saved)
    for caveat in caveats(head, format_name, target.get("adapter")):
        log.print(caveat)
    if repository:
        _push(folder, repository)
    location = repository or str(folder.resolve())
    if format_name == OURS:
        out.print(generate_command(target, location, trained_with(saved.training)))
    else:
        if format_name == GGUF:
            log.print(TARGET_GGUF_HINT)
        out.print(serving_command(head, format_name, location))


def check_asked(multi_head: MultiHeadConfig, heads: Mapping[str, Head]) -> None:
    """Refuses, before training, any export that the recipe asks for and that could not be written."""
    for name, recipe in multi_head.recipes.items():
        with about_head(name):
            for format_name in recipe.exports:
                _check_exportable(heads[name], format_name)
                for caveat in caveats(heads[name], format_name, recipe.target.adapter):
                    log.print(f"Export to {format_name}: {caveat}")


def export_asked(multi_head: MultiHeadConfig, run: "RunDir") -> None:
    """Writes the exports that the recipe asks for into the run's folder."""
    for name, recipe in multi_head.recipes.items():
        with about_head(name):
            for format_name in recipe.exports:
                export(SavedHead.load(run.head(name)), format_name, run.export(name, format_name))


def _check_exportable(head: Head, format_name: str) -> None:
    support_for(head, format_name)
    if format_name == GGUF:
        require_package("gguf", "The gguf export")


def _retarget(saved: SavedHead, checkpoint: ModelCheckpoint, model: str) -> None:
    """Makes this checkpoint the head's target, and warns if the head was trained on other weights."""
    if saved.target_weights_hash not in (None, checkpoint.weights_hash):
        log.print(f"The head was trained on other weights than those of {model}, so fewer drafts may be accepted.")
        saved.head.own_embeddings = None  # in a head of ours, they are only a copy of its earlier target's
    # The first release stored a LongRoPE target's short context, and SGLang refuses a head with less than its target.
    max_positions = max(saved.head.target.max_positions, checkpoint.spec.max_positions)
    saved.head.target = replace(saved.head.target.located_at(checkpoint.spec), max_positions=max_positions)


def _check_replaceable(folder: Path) -> None:
    """Refuses a folder that holds anything but an earlier export."""
    if not folder.exists():
        return
    require(folder.is_dir(), f"{folder} is a file. Give --to a folder.")
    require(not folder.samefile("."), "--to is the working folder. Give a folder inside it.")
    other_files = {path.name for path in folder.glob("*")}
    with suppress(OSError, ValueError, TypeError):
        other_files -= {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())}
    require(
        not other_files,
        f"{folder} holds files that an export must not replace. Give --to a new folder, or empty this one.",
    )


def _push(folder: Path, repository: str) -> None:
    try:
        hub = HfApi()
        url = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(
            repo_id=url.repo_id, folder_path=folder, ignore_patterns=[MANIFEST], commit_message="Upload a draft head"
        )
    except Exception as error:  # the Hub client passes on the errors of its HTTP library
        raise InputError(
            f"The export is saved in {folder}, but was not uploaded to {repository}: {first_line(error).rstrip('.')}. "
            "Check the name and the network, run `hf auth login` with a token that has write access, and try again."
        ) from error
    log.print(f"Uploaded to {url}")
