"""Loads a model on one CPU rank and then on several, and compares each process's memory and the greedy texts.

python -m benchmarks.shard_memory HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import json
import resource
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from torch.distributed.device_mesh import DeviceMesh

from benchmarks.ranks import run_on_ranks
from decode.constants import WEIGHTS
from decode.core.host_memory import release_freed_memory
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.single_sequence import SingleSequenceRunner

MIB = 2**20
QUESTION = "Explain in a paragraph why the sky is blue."
NEW_TOKENS = 48


@torch.no_grad()
def measure(mesh: DeviceMesh, model: str, weights: str | None, folder: Path) -> None:
    source = ModelCheckpoint(model, devices=[torch.device("cpu")], weights=weights, tensor_parallel=mesh)
    before = psutil.Process().memory_info().rss
    target = load_target(source)
    release_freed_memory()
    figures = {
        "added by loading": psutil.Process().memory_info().rss - before,
        "resident": psutil.Process().memory_info().rss,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    rank = mesh.get_local_rank()
    described = ", ".join(f"{name} {size / MIB:,.0f} MiB" for name, size in figures.items())
    print(f"Rank {rank} of {mesh.size()}: {described}", flush=True)

    messages = [{"role": "user", "content": QUESTION}]
    prompt = source.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    runner = SingleSequenceRunner(target, prompt, room=NEW_TOKENS)
    state = runner.last_state
    reply = []
    for _ in range(NEW_TOKENS):
        reply.append(int(target.logits(state).argmax()))
        state = runner.extend(torch.tensor([reply[-1:]]))[0, -1]
    (folder / f"{mesh.size()}-{rank}.json").write_text(json.dumps(source.tokenizer.decode(reply)))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--weights", choices=WEIGHTS)
    args = parser.parse_args()
    with TemporaryDirectory() as results:
        for size in (1, args.ranks):
            run_on_ranks(size, measure, args.model, args.weights, Path(results))
        texts = {path.read_text() for path in Path(results).iterdir()}
    print("All ranks wrote the same text:" if len(texts) == 1 else "The texts differ:", *texts, sep="\n")
