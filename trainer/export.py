"""`python -m trainer export`, and the exports that a recipe asks for."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import HfApi

from decode.console import log, out
from decode.source import ModelSource
from heads import Head
from heads.checkpoint import find_file
from heads.errors import InputError, first_line, require
from heads.files import filling, write_text
from heads.formats.engines import CHOICES, OURS, WEIGHT_FILES, route_for, serving_command
from heads.formats.read import NOTES, load_head, named_target
from heads.formats.write import drafts_more_tokens, write_head
from heads.saved import CARD, CONFIG, SavedHead, locate, read_config
from trainer.card import MORE_TOKENS, generate_command, model_card
from trainer.recipe import Lineup, about_head

if TYPE_CHECKING:
    from trainer.run_folder import RunFolder


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("head", metavar="RUN_OR_HEAD", help="a run's folder, or a head in any format: a folder or a Hub name")
    add("--to", type=Path, required=True, metavar="DIR", help="a new folder, or an earlier export to replace")
    add(
        "--format",
        default="vllm",
        choices=CHOICES,
        help=f"an engine, the layout of a method's authors, or {OURS} for our own (default: %(default)s)",
    )
    add("--model", help="the target, for a published head that does not name it, or a target that has moved")
    add("--push", metavar="OWNER/NAME", help="also upload it to this Hub repository, which is made private if new")


def run(args: Namespace) -> None:
    place = locate(args.head)
    config = read_config(place)
    is_ours = "format_version" in config or find_file(place, NOTES)
    model = args.model or (None if is_ours else named_target(config))
    source = ModelSource(model) if model else None
    saved = load_head(place, source.spec if source else None)
    if source:
        saved.head.target = replace(saved.head.target, name=source.name)
    require(args.to.resolve() != Path(place).resolve(), f"--to is the head's own folder, {place}. Name a new one.")
    export(saved, args.format, args.to, args.push)


def export(saved: SavedHead, engine: str, folder: Path, repository: str | None = None) -> None:
    head = saved.head
    if engine != OURS:
        route_for(head, engine)
    _check_replaceable(folder)

    @cache
    def model() -> Any:
        dtype = str(next(head.parameters()).dtype).removeprefix("torch.")
        return ModelSource(head.target.name, dtype, devices=[torch.device("cpu")]).load_model()

    with filling(folder) as draft:
        write_head(saved, engine, draft, model)
        write_text(draft / CARD, model_card(saved, engine, repository or "."))
    log.print(f"Wrote {folder} for {engine}, and loaded it again: it is the same head.")
    if drafts_more_tokens(head, engine):
        log.print(MORE_TOKENS.format(size=len(head.d2t)))
    if repository:
        _push(folder, repository)
    place = repository or str(folder.resolve())
    out.print(
        generate_command({"model": head.target.name}, place) if engine == OURS else serving_command(head, engine, place)
    )


def check_asked(lineup: Lineup, heads: Mapping[str, Head]) -> None:
    for name, recipe in lineup.recipes.items():
        with about_head(name):
            for engine in recipe.exports:
                route_for(heads[name], engine)
                if drafts_more_tokens(heads[name], engine):
                    log.print(f"Export to {engine}: {MORE_TOKENS.format(size=len(heads[name].d2t))}")


def export_asked(lineup: Lineup, run: "RunFolder") -> None:
    for name, recipe in lineup.recipes.items():
        with about_head(name):
            for engine in recipe.exports:
                export(SavedHead.load(run.head(name)), engine, run.export(name, engine))


def _check_replaceable(folder: Path) -> None:
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Give --to a folder.")
    require(not folder.exists() or not folder.samefile("."), "--to is the working folder. Name one inside it.")
    names = {path.name for path in folder.glob("*")}
    require(
        not names or (NOTES in names and names <= {NOTES, CONFIG, CARD, *WEIGHT_FILES}),
        f"{folder} holds files that an export must not replace. Give --to a new folder, or empty this one.",
    )


def _push(folder: Path, repository: str) -> None:
    try:
        hub = HfApi()
        url = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(repo_id=url.repo_id, folder_path=folder, commit_message="Upload a draft head")
    except Exception as error:  # the Hub client passes on the errors of its transport
        raise InputError(
            f"The export is whole in {folder}, but was not uploaded to {repository}: {first_line(error).rstrip('.')}. "
            "Check the name and the network, run `hf auth login` with a token that may write, and try again."
        ) from error
    log.print(f"Uploaded to {url}")
