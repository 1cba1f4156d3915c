"""`fit --dry-run`: what a run would need, and what to change if that is too much."""

import shutil
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import psutil
import torch

from decode.core import hardware
from decode.model.checkpoint import check_takes_heads
from spec_common.console import out
from spec_common.errors import is_installed, require
from trainer import export
from trainer.config.multi_head import MultiHeadConfig
from trainer.config.schema import Recipe
from trainer.dry_run import checks, memory
from trainer.dry_run.fake_step import MemoryEstimate, estimate_memory, size_of
from trainer.dry_run.known_targets import shapes_of
from trainer.dry_run.memory import GIB, Memory

USUAL_GPU_GIB = 80
USABLE = 0.9  # the rest goes to CUDA itself, and to gaps between tensors
USUAL_CHATS = 100_000
MIN_BATCH_TOKENS = 256
Changes = dict[str, object]


class Planner:
    def __init__(self, multi_head: MultiHeadConfig, gpu_gib: float | None) -> None:
        self.multi_head, target = multi_head, multi_head.shared.target
        gpus = torch.cuda.device_count() if hardware.default_device().type == "cuda" else 0
        plans_for_other_gpus = gpu_gib is not None
        if gpus and not gpu_gib:
            gpu_gib = torch.cuda.get_device_properties(0).total_memory / GIB
        elif not gpu_gib and (target.dtype in ("bfloat16", "float16") or target.gpus > 1):  # a recipe for GPUs
            gpu_gib = USUAL_GPU_GIB
            plans_for_other_gpus = True
        self.for_this_machine = not plans_for_other_gpus
        self.on_gpu, self.gpus = gpu_gib is not None, gpus
        self.room = gpu_gib * GIB if gpu_gib else psutil.virtual_memory().total / self.ranks(multi_head.shared)
        self.for_all: Changes = {"target.dtype": "bfloat16"} if self.on_gpu and target.dtype == "auto" else {}
        self.source = shapes_of(target.model, self.changed({}).shared.target.dtype, target.adapter)
        check_takes_heads(self.source.spec)
        self.rehearsals: dict[tuple, MemoryEstimate] = {}

    def ranks(self, recipe: Recipe) -> int:
        return recipe.parallel.ranks or max(1, self.gpus // recipe.target.gpus)

    def changed(self, changes: Changes) -> MultiHeadConfig:
        multi_head = deepcopy(self.multi_head)
        for recipe in multi_head.recipes.values():
            for key, value in (self.for_all | changes).items():
                section, name = key.split(".")
                setattr(getattr(recipe, section), name, value)
        return multi_head

    def rehearsal(self, changes: Changes) -> MemoryEstimate:
        multi_head = self.changed(changes)
        shape = (multi_head.shared.train.batch_tokens, multi_head.shared.train.checkpoint_activations)
        if shape not in self.rehearsals:
            self.rehearsals[shape] = estimate_memory(multi_head, self.source, self.on_gpu)
        return self.rehearsals[shape]

    def memory(self, changes: Changes) -> Memory:
        recipe = self.changed(changes).shared
        return (memory.on_gpu if self.on_gpu else memory.on_cpu)(recipe, self.rehearsal(changes), self.ranks(recipe))

    def fits(self, changes: Changes) -> bool:
        return self.memory(changes).peak <= USABLE * self.room

    def remedies(self) -> Iterator[Changes]:
        """Ever more changes, those that cost least first."""
        changes: Changes = {}
        recipe = self.multi_head.shared
        train, data, gpus = recipe.train, recipe.data, recipe.target.gpus
        while self.on_gpu and 2 * gpus <= self.source.spec.num_layers:
            needs = self.memory(changes)
            if needs.parts["target"] < 0.7 * self.room and needs.further_gpu < 0.8 * self.room:
                break
            yield (changes := changes | {"target.gpus": (gpus := 2 * gpus)})
        texts = data.batch_size
        while texts > 1 and "heads" not in self.memory(changes).parts:  # the peak comes while writing
            yield (changes := changes | {"data.batch_size": (texts := texts // 2)})
        if not train.checkpoint_activations:
            yield (changes := changes | {"train.checkpoint_activations": True})
        if self.on_gpu and not recipe.parallel.offload_optimizer:
            yield (changes := changes | {"parallel.offload_optimizer": True})
        for times in (2, 4, 16):
            if (tokens := train.batch_tokens // times) >= MIN_BATCH_TOKENS:
                cut = {"data.max_length": tokens} if tokens < data.max_length else {}
                yield changes | {"train.batch_tokens": tokens, "train.accumulate": train.accumulate * times} | cut


def dry_run(multi_head: MultiHeadConfig, output: Path, gpu_gib: float | None, resume: bool = False) -> None:
    """Prints the plan. It raises an `InputError` if `fit` would refuse the run, or if the run will not fit."""
    checks.check_output(multi_head, output, resume)
    planner, recipe = Planner(multi_head, gpu_gib), multi_head.shared
    if planner.for_this_machine:
        checks.check_machine(recipe)
    checks.check_warm_starts(multi_head, planner.source)
    chats = checks.check_data(recipe, planner.source)

    rehearsal, needs, ranks = planner.rehearsal({}), planner.memory({}), planner.ranks(recipe)
    export.check_asked(multi_head, rehearsal.module.heads)
    module, place = rehearsal.module, "GPU" if planner.on_gpu else "process"

    if any(own.train.warm_start for own in multi_head.recipes.values()):
        out.print("The plan is for the recipe's keys under head, and not for those that train.warm_start may bring.")
    if planner.on_gpu and not is_installed("triton"):
        out.print("Triton is not installed, so the plan is for plain torch, which takes other memory than our kernels.")
    counts = {"the target": module.target.model} | {name or "the head": head for name, head in module.heads.items()}
    counted = (f"{sum(weight.numel() for weight in x.parameters()) / 1e6:,.1f} M in {n}" for n, x in counts.items())
    out.print(f"Parameters: {', '.join(counted)}")
    out.print(
        f"Peak memory per {place}: {needs.peak / GIB:.1f} GiB of {planner.room / GIB:.0f}, "
        f"with {ranks} rank{'s' * (ranks > 1)} and batches of {recipe.train.batch_tokens:,} tokens"
    )
    further = {"each further GPU of the target": needs.further_gpu} if needs.further_gpu else {}
    for part, size in (needs.parts | further).items():
        out.print(f"  {size / GIB:6.1f}  {part}")
    disk_advice = _print_work(recipe, rehearsal, output, chats or USUAL_CHATS)

    if not planner.fits({}):
        remedy = next(filter(planner.fits, planner.remedies()), None)
        if remedy is None:
            out.print("It will not fit, even with small batches. Choose a smaller head or target, or more memory.")
        else:
            flags = " ".join(f"--{key} {str(value).lower()}" for key, value in remedy.items())
            out.print(f"It will not fit. With these it needs {planner.memory(remedy).peak / GIB:.1f} GiB:\n  {flags}")
            if "data.max_length" in remedy:
                out.print("With another data.max_length, replies that a run has written are written again.")
    out.print(disk_advice or ("It fits." if planner.fits({}) else "The disk has room."))
    require(planner.fits({}), "The run will not fit in memory. The plan above says what to change.")
    require(not disk_advice, "The run may not fit on disk. The plan above says what to change.")


def _print_work(recipe: Recipe, rehearsal: MemoryEstimate, output: Path, chats: int) -> str | None:
    """Prints disk and FLOPs, and gives advice if the disk is too small."""
    data, train, flops = recipe.data, recipe.train, rehearsal.flops
    length = memory.sample_tokens(recipe)
    labels = min(length, data.max_reply_tokens) if data.replies == "target" else length
    weights = size_of(rehearsal.module)
    hidden_states = chats * length * rehearsal.module.hidden_states.token_bytes * bool(train.feature_cache_gib)
    # Two checkpoints are kept while a third is written. A token is stored as an int32 and a flag.
    disk = {"checkpoints": 3 * (weights + rehearsal.moments), "heads": weights / 2, "data": 5 * chats * length}
    disk["features"] = hidden_states
    free = shutil.disk_usage(checks.nearest_existing(output)).free
    parts = ", ".join(f"{part} {size / GIB:.1f}" for part, size in disk.items() if size)
    out.print(f"If each of {chats:,} chats gives one sample of {length:,} tokens, {labels:,} of them a reply:")
    out.print(f"Disk: {sum(disk.values()) / GIB:.1f} GiB of {free / GIB:.0f} free ({parts})")

    of_target, of_heads = flops.of_target([length]), flops.of_heads([length], labels)
    passes = 1 if train.feature_cache_gib else train.epochs + (data.replies == "target" and not data.server)
    out.print(
        f"FLOPs: {chats * (passes * of_target + train.epochs * of_heads):.2e} in all; "
        f"for a token, {of_target / length:.2e} in the target and {of_heads / length:.2e} in training"
    )
    if hidden_states > train.feature_cache_gib * GIB:
        return f"The features may pass train.feature_cache_gib. Set it to {hidden_states // GIB + 1}, or to 0."
    if sum(disk.values()) > free:
        return f"The disk is too small. Choose another --output{', or cache no hidden_states' * bool(hidden_states)}."
    return None
