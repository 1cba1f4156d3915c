"""Streams one reply to the terminal, for the `generate` command."""

import sys
import time

from decode.core.sampling_params import SamplingParams
from decode.drafters.base import Drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.eval.drafted_text import drafted_pieces
from decode.model.target import Target
from decode.verify.base import Verifier
from spec_common.console import log, printable

GREEN = "\x1b[32m"
RESET = "\x1b[0m"


def stream(
    target: Target,
    drafter: Drafter | None,
    verifier: Verifier | None,
    prompt: list[int],
    params: SamplingParams,
    fixed_draft: bool,
    color: bool,
) -> None:
    """Prints the reply as it is generated, and then logs its speed. With `color`, accepted draft tokens are green."""
    config = EngineConfig(
        max_batch_size=1,
        max_seq_len=len(prompt) + len(target.prompt_suffix) + params.max_tokens,
        verifier=verifier,
        adaptive_draft=False if fixed_draft else None,
    )
    engine = Engine(target, drafter, config)
    request = engine.request(prompt, params)
    start = time.perf_counter()
    for text, was_drafted in drafted_pieces(engine, request):
        if color or sys.stdout.isatty():  # A pipe gets the exact text, with any control characters.
            text = printable(text)
        if color and was_drafted:
            text = f"{GREEN}{text}{RESET}"
        print(text, end="", flush=True)
    speed = len(request.reply) / (time.perf_counter() - start)
    print(flush=True)
    log.print(f"{len(request.reply)} tokens, {speed:.1f} tokens/s, acceptance length {request.acceptance.length:.2f}")
