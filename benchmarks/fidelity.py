"""Measures how far rounded weights, or a rounded KV cache, move a model's predictions from those of float32.

python -m benchmarks.fidelity --model HuggingFaceTB/SmolLM2-1.7B-Instruct --text text.txt

As llama.cpp's `llama-perplexity --kl-divergence` does, it cuts the text into chunks and scores each one's second half.
"""

from argparse import ArgumentParser
from pathlib import Path

import torch
from torch import Tensor

from decode.constants import WEIGHTS
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.target import Target
from spec_common.console import out, run_command
from spec_common.errors import require
from spec_kernels.inference.attention.cache_dtype import FP8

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
    target = load_target(ModelCheckpoint(args.model))
    exact = _logprobs(target, chunks)
    for name, cache_dtype in (("bfloat16", torch.bfloat16), ("fp8", FP8)):
        _report(f"{name} KV cache", exact, _logprobs(target, chunks, cache_dtype))
    del target
    for weights in WEIGHTS:
        _report(
            f"{weights} weights", exact, _logprobs(load_target(ModelCheckpoint(args.model, weights=weights)), chunks)
        )


def _report(name: str, exact: Tensor, rounded: Tensor) -> None:
    divergence = (exact.exp() * (exact - rounded)).sum(dim=1).mean()
    agreement = (exact.argmax(dim=1) == rounded.argmax(dim=1)).float().mean()
    out.print(f"{name}: mean KL {divergence:.6f}, and the same top token at {agreement:.1%} of positions")


@torch.inference_mode()
def _logprobs(target: Target, chunks: Tensor, cache_dtype: torch.dtype | None = None) -> Tensor:
    half = CHUNK_TOKENS // 2
    logits = []
    for chunk in chunks:
        runner = SingleSequenceRunner(target, chunk[:half].tolist(), room=half, cache_dtype=cache_dtype)
        logits.append(target.logits(runner.extend(chunk[None, half:-1]))[0])
    return torch.cat(logits).log_softmax(dim=1)


if __name__ == "__main__":
    run_command(main)
