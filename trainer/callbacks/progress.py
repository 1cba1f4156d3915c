"""Shows and logs how training goes."""

import resource
import sys
import time
from collections import Counter
from contextlib import ExitStack
from typing import Any

import lightning as L
import torch

from spec_common.console import progress
from trainer.config.multi_head import chart
from trainer.data.collate import TrainBatch
from trainer.reporting.logger import MetricsLogger
from trainer.training.flops import Flops, peak_flops
from trainer.training.module import EveryStep, HeadModule
from trainer.training.timers import BATCHES, CACHE, TARGET


def peak_memory(device: torch.device) -> int:
    """In bytes: of tensors on a GPU, since training began; on a CPU, of the whole process since it began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class ProgressCallback(EveryStep):
    """List it before the callbacks that take time, such as validation, so that their time is not counted."""

    def __init__(self, module: HeadModule, charts: MetricsLogger) -> None:
        self.charts, self.bar = charts, ExitStack()
        self.flops = Flops(module.target, module.hidden_states.taps, module.heads, module.recipes)
        self.devices = module.target.source.devices
        self.peak = peak_flops(self.devices[0], module.fast_dtype) * len(self.devices)
        self.log_every = max(1, min(10, module.steps // 20))
        self.sums: Counter[str] = Counter()  # since the last point on the charts

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        self.advance = self.bar.enter_context(progress("Training", module.steps - module.step))
        self.seconds_before = dict(module.stopwatch.seconds)
        for device in self.devices:
            if device.type == "cuda":  # the cache for writing replies took all that was free
                torch.cuda.reset_peak_memory_stats(device)

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: TrainBatch, *_: Any) -> None:
        losses = outputs["by_head"].tolist()  # which also waits for the device
        self.sums.update({f"loss {name}": loss for name, loss in zip(module.heads, losses, strict=True)})
        flops = self.flops.of_target(module.hidden_states.computed)
        flops += self.flops.of_heads(batch.texts.rows, len(batch.label_rows))
        tokens = len(batch.tokens) + len(batch.keys)  # the last of a sample has no row
        self.sums.update({"tokens": tokens, "flops": flops, "seconds": time.perf_counter() - self.start})
        super().on_train_batch_end(trainer, module)

    def after_step(self, module: HeadModule) -> None:
        self.sums["steps"] += 1
        if module.step % self.log_every and module.step < module.steps:
            return
        seconds = module.stopwatch.seconds
        spent = {part: seconds[part] - self.seconds_before.get(part, 0) for part in (BATCHES, CACHE, TARGET)}
        # Batches are made between the hooks that time the rest.
        self.sums.update({"seconds": spent[BATCHES], "data": spent[BATCHES] + spent[CACHE], "target": spent[TARGET]})
        own = torch.tensor([*self.sums.values(), max(map(peak_memory, self.devices))], dtype=torch.float64)
        of_ranks = module.ranks.stack(own)
        total = dict(zip(self.sums, of_ranks[:, :-1].sum(dim=0).tolist(), strict=True))
        steps, speed = int(self.sums["steps"]), total["tokens"] * module.ranks.count / total["seconds"]
        losses = {name: total[f"loss {name}"] / steps for name in module.heads}
        values = {
            **{chart(name, "train/loss"): loss for name, loss in losses.items()},
            **{chart(name, "train/skipped_steps"): module.skipped_steps[name] for name in module.heads},
            "train/share_of_peak_lr": module.optimizer.share_of_peak,
            "train/tokens_per_second": speed,
            "train/model_flop_use": total["flops"] / total["seconds"] / self.peak,
            "train/peak_memory_gib": of_ranks[:, -1].max().item() / 2**30,
            "train/time_in_data": total["data"] / total["seconds"],
            "train/time_in_target": total["target"] / total["seconds"],
            "train/time_in_heads": 1 - (total["data"] + total["target"]) / total["seconds"],
        }
        self.charts.log(values, module.step)
        self.advance(steps, f"loss {sum(losses.values()):.3f}, {speed:,.0f} tokens/s")
        self.sums, self.seconds_before = Counter(), dict(seconds)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.bar.close()
