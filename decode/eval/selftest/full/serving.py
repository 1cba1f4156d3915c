"""Builds the engine as `serve` does, and checks it under load: with an untrained head, and then with good drafts."""

import gc
import logging
import random
import time
import traceback
from collections.abc import Callable
from functools import partial

import torch

from decode.drafters.base import DecodingConfig
from decode.drafters.head.configs import HeadDecodingConfig
from decode.drafters.user_drafter import ScheduledRequests
from decode.drafters.user_provided import UserProvidedDecodingConfig
from decode.eval.selftest.decoding import TOLERANCES, max_logit_gap
from decode.eval.selftest.full.job import Check, Job, make_check
from decode.eval.selftest.full.load import CheckFailed, Figures, Load
from decode.eval.selftest.kernels import TOLERANCES as KERNEL_TOLERANCES
from decode.llm import LLM
from decode.model.target import Target
from spec_common.atomic_io import write_json
from spec_common.console import log
from spec_common.errors import first_line

DRAFT_ACCURACY = 0.8  # the chance that a good draft's token is right, which is about that of a strong head


class GoodDrafter:
    """Drafts for replies that repeat their last token. No head can learn a random model well enough to be timed."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.rng = random.Random(0)

    def prepare_draft_tokens(self, scheduled_requests: ScheduledRequests, resource_manager: None) -> None:
        for request in scheduled_requests.generation_requests:
            right = request.get_tokens()[-1]
            are_right = [self.rng.random() < DRAFT_ACCURACY for _ in range(self.depth)]
            request.py_draft_tokens = [right if is_right else right - 1 for is_right in are_right]


class Checks:
    """Saves each result as it comes, since the process may crash or run out of time."""

    def __init__(self, job: Job) -> None:
        self.path = job.results("serving")
        self.done: list[Check] = []

    def run(self, name: str, measure: Callable[[], Figures]) -> None:
        self.begin(name)
        self.finish(name, measure)

    def begin(self, name: str) -> None:
        log.print(f"Checking: {name}")
        write_json(self.path, [*self.done, make_check(name, {}, "it did not finish")])

    def finish(self, name: str, measure: Callable[[], Figures]) -> None:
        try:
            check = make_check(name, measure())
        except Exception as error:  # The engine may fail in any way, and the other checks should still run.
            log.print(traceback.format_exc())
            check = make_check(name, {}, first_line(error))
        self.done.append(check)
        write_json(self.path, self.done)


class Warnings(logging.Handler):
    """Collects the engine's warnings, its only sign of falling back to a slower way, as when a capture fails."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())

    def require_none(self) -> Figures:
        if self.messages:
            raise CheckFailed(self.messages[0])
        return {"warnings": 0}


def check_serving(job: Job) -> None:
    checks = Checks(job)
    warnings = Warnings()
    logger = logging.getLogger("decode")
    logger.addHandler(warnings)
    try:
        _with_an_untrained_head(job, checks)
        gc.collect()  # The next engine needs the memory of this one's model.
        _with_good_drafts(job, checks)
    finally:
        logger.removeHandler(warnings)
    checks.run("warnings", warnings.require_none)


def _with_an_untrained_head(job: Job, checks: Checks) -> None:
    load = _start(job, checks, "start")
    batch_size = load.batch_size
    checks.run("batch 1", partial(load.decode, 1))
    checks.run(f"batch {batch_size}", partial(load.decode, batch_size))
    checks.run(f"batch {batch_size}, top-p", partial(load.decode, batch_size, temperature=0.7, top_p=0.9))
    checks.run(f"a burst of {batch_size} prompts", load.burst)
    checks.run("a long context", load.long_context)
    checks.run("one seed", load.repeatability)
    checks.run("rising load", load.rising_load)
    if load.on_gpu or load.engine.graphs:
        checks.run("graphs", load.graphs)

    # The model's own layers need the KV cache's memory to read the long context.
    llm = load.llm
    target = load.engine.target
    replies = load.greedy_replies
    del load
    llm.shutdown()
    checks.run("greedy replies", partial(_compare_with_own_layers, target, replies))
    checks.run("training's hidden states", partial(_compare_fused_reading, target, job.sizes.prompt_length))


def _with_good_drafts(job: Job, checks: Checks) -> None:
    """The head still drafts, so that a step costs what it would with a trained one."""
    depth = job.sizes.tree.depth
    good_drafts = UserProvidedDecodingConfig(max_draft_len=depth, drafter=GoodDrafter(depth))
    load = _start(job, checks, "good drafts: start", good_drafts)
    checks.run("good drafts: batch 1", partial(load.decode_known_replies, 1))
    checks.run(f"good drafts: batch {load.batch_size}", partial(load.decode_known_replies, load.batch_size))
    checks.run("good drafts: rising load", load.rising_load)
    load.llm.shutdown()


def _start(job: Job, checks: Checks, name: str, *other_drafters: DecodingConfig) -> Load:
    checks.begin(name)
    start = time.perf_counter()
    drafters = [HeadDecodingConfig(speculative_model=job.head), *other_drafters]
    llm = LLM(job.model, speculative_config=drafters, dtype=job.dtype, max_batch_size=job.sizes.batch_size)
    seconds = time.perf_counter() - start
    load = Load(llm, job.sizes)
    checks.finish(name, lambda: {"seconds": seconds, **load.memory()})
    return load


def _compare_with_own_layers(target: Target, replies: list[tuple[list[int], list[int]]]) -> Figures:
    if not replies:
        raise CheckFailed("no greedy reply was generated")
    gap = max(max_logit_gap(target, prompt, reply) for prompt, reply in replies)
    if gap > TOLERANCES[target.dtype]:
        raise CheckFailed(f"a token's logit is {gap:.2g} standard deviations below the model's own best")
    return {"replies": len(replies), "error": gap}


def _compare_fused_reading(target: Target, length: int) -> Figures:
    """Reads two texts through the first layer as training does. Deeper layers would only add up the rounding."""
    lengths = [length, length // 3]
    tokens = torch.randint(target.vocab_size, (sum(lengths),), device=target.device)
    found, expected = (target.read(tokens, lengths, [1], fused)[1].float() for fused in (True, False))
    error = ((found - expected).norm() / expected.norm()).item()
    if not error <= KERNEL_TOLERANCES[target.dtype]:
        raise CheckFailed(f"the fused layers differ from the model's own by {error:.2g} of their norm")
    return {"error": error}
