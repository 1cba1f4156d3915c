"""Measures the time and peak memory of preparing different numbers of chats, each in its own process.

python -m benchmarks.prepare_data --chats 100000 1000000
"""

import json
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from spec_common.console import out
from trainer.callbacks.progress import peak_memory
from trainer.config.loader import load_multi_head_config
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.prepare import Preparation
from trainer.data.sources import UserData
from trainer.data.split import hold_out
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir


def measure(chats: int) -> tuple[float, float, float]:
    """Returns the CPU seconds from the file to the shards, and the peak GiB before and after."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        with path.open("w") as file:
            for number in range(chats):
                texts = {
                    "user": f"What comes after {number}?",
                    "assistant": f"The number after {number} is {number + 1}.",
                }
                messages = [{"role": role, "content": text} for role, text in texts.items()]
                print(json.dumps({"messages": messages}), file=file)
        overrides = {"data.path": path, "data.replies": "data", "train.feature_cache_gib": 0}
        recipe = load_multi_head_config("eagle3_smollm135m", overrides).shared
        source = ModelCheckpoint(recipe.target.model)
        preparation = Preparation(recipe, HiddenStateSource(load_target(source), []), RunDir(Path(folder)), Ranks())
        before = peak_memory(source.device)
        start = time.process_time()
        data = UserData(recipe, source)
        samples = preparation.samples(data, hold_out(data.questions, source, recipe))
        assert len(samples) == chats - recipe.validation.prompts
        return time.process_time() - start, before / 2**30, peak_memory(source.device) / 2**30


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, nargs="+", default=[100_000, 1_000_000])
    for chats in parser.parse_args().chats:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            seconds, before, after = process.submit(measure, chats).result()
        out.print(f"{chats:>10,} chats: {seconds:.0f} s of CPU, peak {after:.3f} GiB ({before:.3f} for the target)")


if __name__ == "__main__":
    main()
