"""Measures tokens per second in a long prefill, in a large batch, and beside a busy process.

python -m benchmarks.rates --model HuggingFaceTB/SmolLM2-135M-Instruct --weights int8 --case prefill --case batch

It uses only the public API, so it can time an earlier release too.
"""

import random
import subprocess
import sys
import time
from argparse import ArgumentParser

from decode import LLM, SamplingParams

PREFILL_TOKENS = 5000
BATCH_SIZE = 64
SHORT_PROMPT_TOKENS = 32
REPLY_TOKENS = 128

_random = random.Random(0)


def prefill(llm: LLM) -> str:
    seconds = _time(llm, 1, PREFILL_TOKENS, 1)
    return f"{PREFILL_TOKENS / seconds:.0f} prompt tokens/s"


def batch(llm: LLM) -> str:
    seconds = _time(llm, BATCH_SIZE, SHORT_PROMPT_TOKENS, REPLY_TOKENS)
    return f"{BATCH_SIZE * REPLY_TOKENS / seconds:.0f} tokens/s"


def neighbour(llm: LLM) -> str:
    alone = _time(llm, 1, SHORT_PROMPT_TOKENS, REPLY_TOKENS)
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        beside = _time(llm, 1, SHORT_PROMPT_TOKENS, REPLY_TOKENS)
    finally:
        busy.kill()
        busy.wait()
    time.sleep(1)  # The engine stays on one thread for a moment, which must not slow the next case.
    return f"{REPLY_TOKENS / alone:.0f} tokens/s alone, and {alone / beside:.2f} of that beside a busy process"


def _time(llm: LLM, requests: int, prompt_tokens: int, reply_tokens: int) -> float:
    """Times new random prompts, so that nothing comes from the prefix cache."""
    prompts = [_random.choices(range(len(llm.tokenizer)), k=prompt_tokens) for _ in range(requests)]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(reply_tokens, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - start


CASES = {"prefill": prefill, "batch": batch, "neighbour": neighbour}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--weights")
    parser.add_argument("--case", action="append", choices=CASES, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with LLM(args.model, weights=args.weights, max_batch_size=BATCH_SIZE, max_seq_len=PREFILL_TOKENS + 1) as llm:
        _time(llm, 1, SHORT_PROMPT_TOKENS, 8)
        for _ in range(args.rounds):
            for case in args.case:
                print(f"{case}: {CASES[case](llm)}", flush=True)


if __name__ == "__main__":
    main()
