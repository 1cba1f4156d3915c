"""`python -m decode generate`: streams one reply."""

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

GREEN, PLAIN = "\x1b[32m", "\x1b[0m"


def stream(
    target: Target,
    drafter: Drafter | None,
    verifier: Verifier | None,
    prompt: list[int],
    params: SamplingParams,
    fixed_draft: bool,
    color: bool,
) -> None:
    room = len(prompt) + len(target.prompt_suffix) + params.max_tokens
    config = EngineConfig(
        max_batch_size=1, max_seq_len=room, verifier=verifier, adaptive_draft=False if fixed_draft else None
    )
    engine = Engine(target, drafter, config)
    request, start = engine.request(prompt, params), time.perf_counter()
    for text, drafted in drafted_pieces(engine, request):
        text = printable(text) if color or sys.stdout.isatty() else text  # a pipe gets the very text
        print(f"{GREEN}{text}{PLAIN}" if color and drafted else text, end="", flush=True)
    speed = len(request.reply) / (time.perf_counter() - start)
    print(flush=True)
    log.print(f"{len(request.reply)} tokens, {speed:.1f} a second, acceptance length {request.acceptance.length:.2f}")
