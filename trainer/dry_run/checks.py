"""Refuses what `fit` would refuse before it loads the target, without writing anything or using the network."""

import math
import os
from collections import Counter
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn

from decode.model.checkpoint import ModelCheckpoint
from decode.model.quantization.placeholders import Weight
from decode.model.sharding.plan import ShardPlan
from heads.quantization.tensors import StoredMatrix
from spec_common.console import out
from spec_common.data.row_formats import Chat
from spec_common.errors import require, require_package
from trainer.checkpoint_file import newest_checkpoint
from trainer.config.first_rows import check_first_rows, is_hub_name
from trainer.config.multi_head import MultiHeadConfig, about_head
from trainer.config.schema import Recipe
from trainer.data import chat_samples
from trainer.data.history import without_given_replies
from trainer.data.sources import UserData
from trainer.data.split import hold_out
from trainer.data.tokenize import tokenize_row
from trainer.distributed.launch import Cluster
from trainer.dry_run.known_targets import CONFIGS
from trainer.run_dir import RunDir
from trainer.training.forecast import Workload
from trainer.training.head_init import first_head
from trainer.training.rounds import can_extend

MEASURED_ROWS = 256


class DataSummary(NamedTuple):
    rows: int | None  # how many the run would draw, if that is known
    workload: Workload | None = None  # their lengths, if those were measured
    has_chats: bool = True


def nearest_existing(path: Path) -> Path:
    """Returns the path if it exists, and otherwise the folder in which it would be made."""
    path = path.resolve()
    return next(place for place in (path, *path.parents) if place.exists())


def check_output(multi_head: MultiHeadConfig, output: Path, resume: bool) -> None:
    """Checks that the run could start or resume in `output`. Damaged files are left for `fit` to repair."""
    place = nearest_existing(output)
    require(place.is_dir(), f"Cannot write in {output}: {place} is a file. Choose another --output.")
    require(os.access(place, os.W_OK | os.X_OK), f"Cannot write in {place}. Choose another --output.")
    run = RunDir(output)
    checkpoint = newest_checkpoint(run) if resume else None
    run.check(multi_head, resume, can_extend(multi_head.shared, checkpoint))


def check_machine(recipe: Recipe) -> None:
    """Checks this machine's GPUs and packages, which a plan for another machine does not depend on."""
    Cluster(recipe)
    if recipe.wandb.log_head:
        require_package("wandb", "wandb.log_head")
    if recipe.data.server:
        require_package("httpx", "data.server")
    if any(is_hub_name(source.path) for source in recipe.data.sources):
        require_package("datasets", "A Hub data set")


def checked_shard_plan(source: ModelCheckpoint, group_size: int) -> ShardPlan:
    """Plans the target's shards, and refuses one that would cut a block of quantisation scales.

    Loading learns from the stored tensors which matrices are quantised. This has to go by the config.
    """
    plan = source.plan_shards(group_size)
    schemes = source.schemes
    if not schemes or source.adapter:  # An adapter is merged into expanded weights, before they are cut.
        return plan
    with torch.device("meta"):
        modules = dict(source.build_model().named_modules())
    for path, cut in plan.cuts.items():
        module = modules.get(path)
        scheme = schemes.scheme_of(path)
        if type(module) is not nn.Linear or scheme is None or schemes.ignores(path):
            continue
        shape = (module.out_features, module.in_features)
        if shape[cut.dim] < (scheme.block[cut.dim] or 1):  # Checkpoints leave so narrow a matrix unquantised.
            continue
        weight = Weight([[StoredMatrix(f"{path}.weight", scheme, {}, shape)]])
        for index in range(cut.parts):
            weight.part(cut, index)
    return plan


def check_warm_starts(multi_head: MultiHeadConfig, source: ModelCheckpoint) -> None:
    """Checks that each local warm-start head loads and matches its recipe."""
    for name, recipe in multi_head.recipes.items():
        warm_start = recipe.train.warm_start
        if warm_start and is_hub_name(warm_start):
            out.print(f"Not checked: {warm_start}, which is not a local folder and is assumed to be a head on the Hub.")
        elif warm_start:
            with about_head(name):
                first_head(recipe, source.spec)


def check_data(recipe: Recipe, source: ModelCheckpoint) -> DataSummary:
    """Checks every local row."""
    data = recipe.data
    model = recipe.target.model
    has_tokenizer = model not in CONFIGS or Path(model).exists()  # otherwise `source` has only the published shapes
    on_the_hub = [entry.path for entry in data.sources if is_hub_name(entry.path)]
    for name in on_the_hub:
        out.print(f"Not checked: {name}, which is not a local path and is assumed to be a data set on the Hub.")
    if data.server:
        out.print("Not checked: data.server.")
    if has_tokenizer:
        source.chat = source.chat.with_template_kwargs(data.chat_template_kwargs)
    if not data.sources:
        if has_tokenizer:
            chat_samples.user_turn_start(source)
        return DataSummary(data.chats)
    if on_the_hub or not has_tokenizer:
        if len(on_the_hub) < len(data.sources):
            out.print("Not checked: whether the local rows suit the target's tokenizer and chat template.")
        rows = check_first_rows(data, limit=None)
        if on_the_hub:
            return DataSummary(data.chats)
        require(
            rows > recipe.validation.prompts,
            f"Holding out validation.prompts {recipe.validation.prompts} of the data's {rows} rows leaves nothing "
            "to train on. Lower it, or add data.",
        )
        return DataSummary(min(rows, data.chats or rows))
    user_data = UserData(recipe, source)
    hold_out(user_data.questions, source, recipe)
    return DataSummary(len(user_data), _measure_workload(user_data, recipe, source), user_data.has_chats)


def _measure_workload(user_data: UserData, recipe: Recipe, source: ModelCheckpoint) -> Workload | None:
    """Tokenizes rows from all over the data. A reply that the target has yet to write is taken to be typical."""
    data = recipe.data
    rows = list(islice(user_data, 0, None, math.ceil(len(user_data) / MEASURED_ROWS)))
    typical_reply = Workload.assumed(recipe, 0).reply_tokens
    lengths = []  # of each sample's prompt and reply
    for row in rows:
        if isinstance(row, Chat) and data.replies == "target":
            lengths += _generated_lengths(row, recipe, source, typical_reply)
        else:
            for sample in tokenize_row(source, source.eos_ids, data.max_length, Counter(), row):
                lengths.append((int((~sample.supervised).sum()), int(sample.supervised.sum())))
    if not lengths:
        return None
    prompt_tokens, reply_tokens = (round(fmean(column)) for column in zip(*lengths, strict=True))
    return Workload(round(len(user_data) * len(lengths) / len(rows)), prompt_tokens, reply_tokens)


def _generated_lengths(chat: Chat, recipe: Recipe, source: ModelCheckpoint, reply: int) -> list[tuple[int, int]]:
    """Returns the prompt and reply tokens of each of a chat's samples. Turns that may share one are taken to do so."""
    max_length = recipe.data.max_length
    shares_sample = recipe.data.history == "target"
    if shares_sample:
        chat = without_given_replies(chat)
    prompts = [len(prompt) for prompt in chat_samples.prompts(source, chat) if len(prompt) < max_length]
    lengths = [(prompt, min(reply, max_length - prompt)) for prompt in prompts]
    while shares_sample and lengths and chat.follow_ups:
        chat = chat_samples.followed_up(chat, "")
        prompt = len(chat_samples.next_prompt(source, chat))
        _, replies = lengths[-1]
        if prompt + replies >= max_length:
            break
        lengths[-1] = (prompt, min(replies + reply, max_length - prompt))
    return lengths
