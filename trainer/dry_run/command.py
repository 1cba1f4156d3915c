"""Runs `fit --dry-run`: it prints what a run would need, and what to change if that is too much."""

import math
import shutil
from pathlib import Path

import torch

from decode.model.checkpoint import ModelCheckpoint
from spec_common.console import out
from spec_common.errors import is_installed, require
from trainer import export
from trainer.config.multi_head import MultiHeadConfig
from trainer.config.schema import Recipe
from trainer.data.generation.invent import follow_up_share
from trainer.distributed.launch import check_groups
from trainer.dry_run import checks, hours, memory
from trainer.dry_run.fake_step import MemoryEstimate, size_of
from trainer.dry_run.memory import GIB, Memory
from trainer.dry_run.planner import Planner
from trainer.training.forecast import Workload

DEFAULT_CHATS = 100_000
CHECKPOINTS_ON_DISK = 3  # two are kept while a third is written
STORED_TOKEN_BYTES = 5  # an int32 and a flag


def dry_run(
    multi_head: MultiHeadConfig, output: Path, gpu_gib: float | None, resume: bool = False, nodes: int | None = None
) -> None:
    """Prints the plan. It raises an `InputError` if `fit` would refuse the run, or if the run will not fit."""
    checks.check_output(multi_head, output, resume)
    planner = Planner(multi_head, gpu_gib, nodes)
    recipe = multi_head.shared
    check_groups(recipe, planner.ranks(recipe))
    if planner.for_this_machine:
        checks.check_machine(recipe)
    checks.check_warm_starts(multi_head, planner.source)
    chats, measured, has_chats = checks.check_data(recipe, planner.source)
    if not has_chats:  # Texts and tokens are learnt as they are, whatever data.replies says.
        planner.base_changes["data.replies"] = "data"
        recipe = planner.changed({}).shared
    estimate = planner.estimate({})
    rates = planner.rates()
    workload = measured or Workload.assumed(recipe, chats or DEFAULT_CHATS)
    if recipe.minutes:
        workload = hours.within_budget(recipe, workload, estimate.flops, rates)
        chats = min(chats or workload.samples, workload.samples)
    needs = planner.memory({})
    export.check_asked(multi_head, estimate.module.heads)

    if any(head_recipe.train.warm_start for head_recipe in multi_head.recipes.values()):
        out.print("The plan uses the recipe's head settings. Those of train.warm_start may differ.")
    if planner.on_gpu and not is_installed("triton"):
        out.print(
            "Triton is not installed, so the plan is for plain torch, whose memory use differs from our kernels'."
        )
    _print_parameters(planner.source, estimate)
    _print_memory(planner, needs)
    disk_advice = _print_work(recipe, estimate, output, chats or DEFAULT_CHATS)
    moved = estimate.sharded.moved if estimate.sharded and planner.on_gpu else 0
    moving = hours.moving_seconds(recipe, workload, moved, planner.ranks(recipe))
    machine = planner.describe_machine()
    hours.print_phases(recipe, workload, measured is not None, estimate.flops, rates, machine, moving)

    require(
        not (planner.on_gpu and planner.for_this_machine) or planner.host_bytes() <= memory.cpu_capacity(1)[0],
        "The heads will not fit in the host's memory. Lower parallel.ranks, or choose a smaller head.",
    )
    fits = planner.fits({})
    if not fits:
        _print_remedy(planner)
    if disk_advice:
        out.print(disk_advice)
    else:
        out.print("It fits." if fits else "The disk has room.")
    require(fits, "The run will not fit in memory. The plan above says what to change.")
    require(not disk_advice, "The run may not fit on disk. The plan above says what to change.")


def _print_parameters(source: ModelCheckpoint, estimate: MemoryEstimate) -> None:
    with torch.device("meta"):  # The estimate may hold only one rank's part of the target.
        models = {"the target": source.build_model()}
    for name, head in estimate.module.heads.items():
        models[name or "the head"] = head
    counts = []
    for name, model in models.items():
        millions = sum(weight.numel() for weight in model.parameters()) / 1e6
        counts.append(f"{millions:,.1f} M in {name}")
    out.print(f"Parameters: {', '.join(counts)}")


def _print_memory(planner: Planner, needs: Memory) -> None:
    recipe = planner.multi_head.shared
    ranks = planner.ranks(recipe)
    place = "GPU" if planner.on_gpu else "process"
    noun = "ranks" if ranks > 1 else "rank"
    if planner.nodes(recipe) > 1:
        noun += f" on {planner.nodes(recipe)} nodes"
    if recipe.target.tensor_parallel > 1:
        noun += f", {recipe.target.tensor_parallel} to a target,"
    if planner.limited_by:
        out.print(f"This process's memory is limited by {planner.limited_by}.")
    out.print(
        f"Peak memory per {place}: {needs.peak / GIB:.1f} GiB of {planner.capacity / GIB:.0f}, "
        f"with {ranks} {noun} and batches of {recipe.train.batch_tokens:,} tokens"
    )
    for part, size in needs.parts.items():
        out.print(f"  {size / GIB:6.1f}  {part}")
    if needs.other_gpu:
        out.print(f"  {needs.other_gpu / GIB:6.1f}  each further GPU of the target")
    if planner.on_gpu:
        out.print(f"Host memory for the heads, on the first node: {planner.host_bytes() / GIB:.1f} GiB")


def _print_remedy(planner: Planner) -> None:
    remedy = next(filter(planner.fits, planner.remedies()), None)
    if remedy is None:
        out.print("It will not fit, even with small batches. Choose a smaller head or target, or more GPUs or memory.")
        return
    flags = " ".join(f"--{key} {str(value).lower()}" for key, value in remedy.items())
    out.print(f"It will not fit. With these flags it needs {planner.memory(remedy).peak / GIB:.1f} GiB:\n  {flags}")
    if "data.max_length" in remedy:
        out.print("If data.max_length changes, replies that a run has already generated are generated again.")


def _print_work(recipe: Recipe, estimate: MemoryEstimate, output: Path, chats: int) -> str | None:
    """Prints the disk space and the FLOPs that the run needs. Returns advice if the disk is too small."""
    length = memory.sample_tokens(recipe)
    labels = min(length, recipe.data.max_reply_tokens) if recipe.data.replies == "target" else length
    out.print(f"If each of {chats:,} chats gives one sample of {length:,} tokens, {labels:,} of them a reply:")
    invents_tasks = recipe.data.invent == "tasks" and not recipe.data.sources
    follow_ups = math.ceil(chats * follow_up_share()) if invents_tasks else 0
    advice = _print_disk(recipe, estimate, output, chats * length + follow_ups * recipe.data.max_length)

    train = recipe.train
    epochs = train.epochs or 1
    target_flops = estimate.flops.of_target([length])
    head_flops = estimate.flops.of_heads([length], labels)
    if train.feature_cache_gib:
        target_passes = 1
    elif memory.generates_replies(recipe):
        target_passes = epochs + 1
    else:
        target_passes = epochs
    out.print(
        f"FLOPs: {chats * (target_passes * target_flops + epochs * head_flops):.2e} in all; "
        f"for a token, {target_flops / length:.2e} in the target and {head_flops / length:.2e} in training"
    )
    return advice


def _print_disk(recipe: Recipe, estimate: MemoryEstimate, output: Path, tokens: int) -> str | None:
    cache_gib = recipe.train.feature_cache_gib
    cache_bytes = tokens * estimate.module.hidden_states.token_bytes if cache_gib else 0
    if recipe.minutes and recipe.data.replies == "target":  # Such a run takes only as many chats as the cache holds.
        cache_bytes = min(cache_bytes, int(cache_gib * GIB))
    weights = size_of(estimate.module)
    disk = {
        "checkpoints": CHECKPOINTS_ON_DISK * (weights + estimate.moments),
        "heads": weights / 2,  # they are saved in bf16
        "data": STORED_TOKEN_BYTES * tokens,
        "hidden states": cache_bytes,
    }
    total = sum(disk.values())
    free = shutil.disk_usage(checks.nearest_existing(output)).free
    parts = ", ".join(f"{part} {size / GIB:.1f}" for part, size in disk.items() if size)
    out.print(f"Disk: {total / GIB:.1f} GiB of {free / GIB:.0f} free ({parts})")
    if cache_bytes > cache_gib * GIB:
        return f"The hidden states may exceed train.feature_cache_gib. Set it to {cache_bytes // GIB + 1}, or to 0."
    if total <= free:
        return None
    if cache_bytes:
        return "The disk is too small. Choose another --output, or set train.feature_cache_gib to 0."
    return "The disk is too small. Choose another --output."
