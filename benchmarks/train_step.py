"""Compares our training step with a plain one, on the same batches of a finished run.

    python -m benchmarks.train_step runs/quickstart --loss.vocabulary null --train.freeze_output false

Any recipe key can be given as a flag. The two above make both steps compute the same loss and gradients.
Each variant has a process of its own, which gives its peak memory, and they alternate step by step.
The target runs in every step: there is no hidden-state cache here.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch
import transformers
from lightning.fabric.utilities import move_data_to_device
from rich.table import Table

from benchmarks.plain_step import check_same_work, plain_loss
from decode.core.host_memory import release_freed_memory
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from heads import SequentialHead
from spec_common.console import out, print_report, run_command
from spec_common.errors import require
from trainer import host_memory
from trainer.callbacks.progress import peak_memory
from trainer.config.loader import load_multi_head_config
from trainer.config.multi_head import SINGLE_HEAD
from trainer.config.schema import Recipe
from trainer.data.collate import collate
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.sampler import plan_steps
from trainer.data.shards import Sample, Samples
from trainer.distributed.collectives import Ranks
from trainer.training.head_init import first_head
from trainer.training.loss import taps_needed
from trainer.training.module import HeadModule
from trainer.training.optimizer import Muon, parameter_groups
from trainer.training.precision import fast_dtype

# Each variant says whether it uses our step, and how many copies of the data it has.
VARIANTS = {"plain": (False, 1), "ours": (True, 1), "ours, 10 x data": (True, 10)}
WARM_UP_STEPS = 1


def make_step(recipe: Recipe, samples: Samples, source: ModelCheckpoint, ours: bool) -> Callable[[list[Sample]], float]:
    """Returns a function that takes one optimizer step on a batch, and returns its loss."""
    head = first_head(recipe, source.spec)
    device = source.device
    assert isinstance(head, SequentialHead)
    target = load_target(source) if ours else None
    model = target.model if target else source.load_model()

    def read(text: torch.Tensor, tap: int) -> torch.Tensor:
        return model.base_model(text[None], output_hidden_states=True).hidden_states[tap][0]

    embed = model.get_input_embeddings()
    output_matrix = model.get_output_embeddings().weight
    head.start_from(samples.label_counts, embed, output_matrix, target.hidden_states_of_one if target else read)
    head.to(device)
    if target:
        hidden_states = HiddenStateSource(target, taps_needed(head, recipe))
        module = HeadModule({SINGLE_HEAD: head}, {SINGLE_HEAD: recipe}, hidden_states, Ranks(), 1)
    groups = parameter_groups(SINGLE_HEAD, head, recipe.train)
    optimizer = Muon(groups, Ranks(), fast_dtype(recipe.target.dtype, device, torch.float32), lambda _: None)
    optimizer.gradient_scales = {SINGLE_HEAD: 1.0}
    optimizer.share_of_peak = 0.1

    def step(batch: list[Sample]) -> float:
        if target:
            loss = module.losses(move_data_to_device(collate(batch), device)).sum()
        else:
            loss = plain_loss(head, model, batch, recipe)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def run_variant(recipe: Recipe, shards: list[Path], ours: bool, copies: int, pipe: Connection) -> None:
    """Takes a step whenever the pipe sends True, and replies with its figures. At the end it sends the peak memory."""
    host_memory.limit_kernel_caches()
    transformers.utils.logging.disable_progress_bar()
    source = ModelCheckpoint(
        recipe.target.model, recipe.target.dtype, recipe.target.adapter, revision=recipe.target.revision
    )
    samples = Samples(shards * copies, source.spec.vocab_size)
    step = make_step(recipe, samples, source, ours)
    plan = plan_steps(samples.lengths, samples.labels, recipe.train, 0)
    batches: Iterator[list[int]] = cycle(batch for planned in plan for batch in planned)
    release_freed_memory()
    on_gpu = source.device.type == "cuda"
    pipe.send(torch.cuda.memory_allocated() if on_gpu else psutil.Process().memory_info().rss)
    while pipe.recv():
        start = time.perf_counter()
        batch = [samples[index] for index in next(batches)]
        loss = step(batch)
        lengths = [len(sample.tokens) for sample in batch]
        pipe.send((time.perf_counter() - start, sum(lengths), len(lengths) * max(lengths), loss))
    pipe.send(peak_memory(source.device))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the folder of a run of one EAGLE-3 head, for its recipe and data")
    parser.add_argument("--steps", type=int, default=12)
    args, overrides = parser.parse_known_args(argv)
    recipe = load_multi_head_config(str(args.run / "recipe.yaml"), overrides).shared
    shards = sorted(args.run.glob("data/replies-*"))
    require(
        shards and recipe.head.kind == "eagle3",
        f"{args.run} is not an EAGLE-3 run with replies. Give the folder of one.",
    )
    check_same_work(recipe)

    context = multiprocessing.get_context("spawn")
    pipes = {}
    loaded = {}
    for name, options in VARIANTS.items():
        pipes[name], child_end = context.Pipe()
        context.Process(target=run_variant, args=(recipe, shards, *options, child_end), daemon=True).start()
        child_end.close()
        loaded[name] = pipes[name].recv()
    steps: dict[str, list[tuple[float, int, int, float]]] = {name: [] for name in pipes}
    for _ in range(WARM_UP_STEPS + args.steps):
        for name, pipe in pipes.items():
            pipe.send(True)
            steps[name].append(pipe.recv())

    table = Table("Step", "Tokens/s", "Peak, GiB", "Above the loaded models", "Last loss")
    for name, pipe in pipes.items():
        pipe.send(False)
        peak = pipe.recv()
        seconds, tokens, _, losses = zip(*steps[name][WARM_UP_STEPS:], strict=True)
        sizes = (f"{size / 2**30:.2f}" for size in (peak, peak - loaded[name]))
        table.add_row(name, f"{sum(tokens) / sum(seconds):,.0f}", *sizes, f"{losses[-1]:.3f}")
    for process in multiprocessing.active_children():
        process.join()
    print_report(table)
    _, tokens, padded, _ = zip(*steps["plain"][WARM_UP_STEPS:], strict=True)
    out.print(f"{1 - sum(tokens) / sum(padded):.0%} of the plain batches is padding.")


if __name__ == "__main__":
    run_command(main)
