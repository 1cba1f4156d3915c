"""Shows and logs how training goes."""

import time
from contextlib import ExitStack
from typing import Any

import lightning as L

from decode.console import progress
from trainer.data.batches import TrainBatch


class Meter(L.Callback):
    """List it before the callbacks that take time, such as validation, so that their time is not counted."""

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.bar, self.step = ExitStack(), trainer.global_step
        self.advance = self.bar.enter_context(progress("Training", trainer.max_steps - self.step))
        self.tokens, self.seconds = 0, 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(
        self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, batch: TrainBatch, *_: Any
    ) -> None:
        loss = outputs["loss"].item() * trainer.accumulate_grad_batches  # which also waits for the device
        self.tokens += sum(batch.lengths)
        self.seconds += time.perf_counter() - self.start
        if trainer.global_step > self.step:
            speed = self.tokens / self.seconds
            module.log("train/tokens_per_second", speed, batch_size=1)
            self.advance(note=f"loss {loss:.3f}, {speed:,.0f} tokens/s")
            self.step, self.tokens, self.seconds = trainer.global_step, 0, 0.0

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.close()
