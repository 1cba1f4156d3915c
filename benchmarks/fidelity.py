"""Measures how far rounded weights move a model's predictions from those of float32.

python -m benchmarks.fidelity --model HuggingFaceTB/SmolLM2-1.7B-Instruct --text text.txt

As llama.cpp's `llama-perplexity --kl-divergence` does, it cuts the text into chunks and scores each one's second half.
"""

from argparse import ArgumentParser
from pathlib import Path

import torch
from torch import Tensor

from decode.constants import WEIGHTS
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loader import load_target
from decode.model.single_sequence import SingleSequenceRunner
from spec_common.console import out, run_command
from spec_common.errors import require

CHUNK_TOKENS = 512


def main(argv: list[str]) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=4)
    args = parser.parse_args(argv)

    tokens = ModelCheckpoint(args.model).tokenizer.encode(args.text.read_text(encoding="utf-8"), verbose=False)
    needed = args.chunks * CHUNK_TOKENS
    require(len(tokens) >= needed, f"{args.text} has {len(tokens)} tokens, and {needed} are needed. Lower --chunks.")
    chunks = torch.tensor(tokens[:needed]).view(args.chunks, CHUNK_TOKENS)
    exact = _logprobs(ModelCheckpoint(args.model), chunks)
    for weights in WEIGHTS:
        rounded = _logprobs(ModelCheckpoint(args.model, weights=weights), chunks)
        divergence = (exact.exp() * (exact - rounded)).sum(dim=1).mean()
        agreement = (exact.argmax(dim=1) == rounded.argmax(dim=1)).float().mean()
        out.print(f"{weights}: mean KL {divergence:.6f}, and the same top token at {agreement:.1%} of positions")


@torch.inference_mode()
def _logprobs(source: ModelCheckpoint, chunks: Tensor) -> Tensor:
    target = load_target(source)
    half = CHUNK_TOKENS // 2
    logits = []
    for chunk in chunks:
        runner = SingleSequenceRunner(target, chunk[:half].tolist(), room=half)
        logits.append(target.logits(runner.extend(chunk[None, half:-1]))[0])
    return torch.cat(logits).log_softmax(dim=1)


if __name__ == "__main__":
    run_command(main)
