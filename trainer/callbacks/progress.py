"""Shows the progress bar, and logs the loss, the throughput and the memory of training."""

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

# Metrics are logged every 10 steps, or more often where that would give a chart fewer than 20 points.
MAX_LOG_INTERVAL_STEPS = 10
MIN_LOGGED_POINTS = 20


def peak_memory(device: torch.device) -> int:
    """Returns peak bytes: of a GPU's tensors since training began, or on a CPU, of the process since it started."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


class ProgressCallback(EveryStep):
    """Logs training metrics. List it before slow callbacks such as validation, so that their time is not counted."""

    def __init__(self, module: HeadModule, metrics_logger: MetricsLogger) -> None:
        self.metrics_logger = metrics_logger
        self.bar = ExitStack()
        self.flops = Flops(module.target, module.hidden_states.taps, module.heads, module.recipes)
        self.devices = module.target.source.devices
        self.peak_flops = peak_flops(self.devices[0], module.fast_dtype) * len(self.devices)
        round_steps = module.steps - module.first_step
        self.log_every = max(1, min(MAX_LOG_INTERVAL_STEPS, round_steps // MIN_LOGGED_POINTS))
        self.sums: Counter[str] = Counter()  # since metrics were last logged

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        self.advance = self.bar.enter_context(progress("Training", module.steps - module.step))
        self.seconds_before = dict(module.stopwatch.seconds)
        for device in self.devices:
            if device.type == "cuda":  # the KV cache for generating replies took all free memory
                torch.cuda.reset_peak_memory_stats(device)

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: TrainBatch, *_: Any) -> None:
        losses = outputs["by_head"].tolist()  # which also waits for the device
        self.sums.update({f"loss {name}": loss for name, loss in zip(module.heads, losses, strict=True)})
        flops = self.flops.of_target(module.hidden_states.computed)
        flops += self.flops.of_heads(batch.texts.rows, len(batch.label_rows))
        tokens = len(batch.tokens) + len(batch.keys)  # a sample's last token has no row
        self.sums.update({"tokens": tokens, "flops": flops, "seconds": time.perf_counter() - self.start})
        super().on_train_batch_end(trainer, module)

    def after_step(self, module: HeadModule) -> None:
        self.sums["steps"] += 1
        if module.step % self.log_every == 0 or module.step >= module.steps:
            self._log(module)
            self.sums = Counter()
            self.seconds_before = dict(module.stopwatch.seconds)

    def _sum_over_ranks(self, module: HeadModule) -> tuple[dict[str, float], float]:
        """Returns `sums` added up over the ranks, and the highest peak memory of any device, in bytes."""
        local_peak = max(peak_memory(device) for device in self.devices)
        by_rank = module.ranks.stack(torch.tensor([*self.sums.values(), local_peak], dtype=torch.float64))
        total = dict(zip(self.sums, by_rank[:, :-1].sum(dim=0).tolist(), strict=True))
        return total, by_rank[:, -1].max().item()

    def _log(self, module: HeadModule) -> None:
        seconds = module.stopwatch.seconds
        spent = {part: seconds[part] - self.seconds_before.get(part, 0) for part in (BATCHES, CACHE, TARGET)}
        # Batches are collated outside the hooks that time the rest of the step, so their time is added here.
        self.sums.update({"seconds": spent[BATCHES], "data": spent[BATCHES] + spent[CACHE], "target": spent[TARGET]})
        total, peak_bytes = self._sum_over_ranks(module)
        steps = int(self.sums["steps"])
        speed = total["tokens"] * module.ranks.count / total["seconds"]
        losses = {name: total[f"loss {name}"] / steps for name in module.heads}
        values = {
            **{chart(name, "train/loss"): loss for name, loss in losses.items()},
            **{chart(name, "train/skipped_steps"): module.skipped_steps[name] for name in module.heads},
            "train/share_of_peak_lr": module.optimizer.share_of_peak,
            "train/tokens_per_second": speed,
            "train/model_flop_use": total["flops"] / total["seconds"] / self.peak_flops,
            "train/peak_memory_gib": peak_bytes / 2**30,
            "train/time_in_data": total["data"] / total["seconds"],
            "train/time_in_target": total["target"] / total["seconds"],
            "train/time_in_heads": 1 - (total["data"] + total["target"]) / total["seconds"],
        }
        self.metrics_logger.log(values, module.step)
        self.advance(steps, f"loss {sum(losses.values()):.3f}, {speed:,.0f} tokens/s")

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.bar.close()
