"""Every contender answers a batch of prompts before any goes on to the next, so a noisy machine slows them alike."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch

from decode.core.sampling_params import SamplingParams
from decode.drafters.base import Drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.eval.bench.backend import Backend
from decode.eval.bench.differences import difference
from decode.eval.bench.headstart_backend import HeadstartBackend
from decode.eval.bench.metrics import Record
from decode.eval.prompts import Question
from decode.kv_cache.cache import KvCacheConfig
from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from heads.weights import dtype_name
from spec_common.console import progress

CPU_WARM_UP_TOKENS = 8


def bench(
    target: Target,
    drafters: dict[str, Drafter],
    questions: Sequence[Question],
    params: SamplingParams,
    room: int,  # the most tokens in a chat
    peers: Sequence[Backend] = (),
    batch_size: int = 1,
    before_plain: Callable[[], object] = lambda: None,  # is called just before each turn of plain decoding
    adaptive: bool = False,  # whether drafts shrink as in serving; if not, they are drafted in full, as in validation
) -> dict[str, Any]:
    source, on_cpu = target.source, _steps_in_line(target)

    def entrant(name: str, drafter: Drafter, by_stage: bool) -> HeadstartBackend:
        cache = KvCacheConfig(enable_block_reuse=False)  # A peer prefills every prompt in full too.
        config = EngineConfig(kv_cache=cache, max_batch_size=batch_size, max_seq_len=room, adaptive_draft=adaptive)
        if by_stage:  # Stages cannot be told apart inside a graph, or while two steps overlap.
            config = replace(config, overlap=False, cuda_graphs=None)
        engine = Engine(target, drafter, config)
        return HeadstartBackend(name, engine, by_stage)

    ours = [entrant(name, drafter, by_stage=on_cpu) for name, drafter in [("plain", Drafter()), *drafters.items()]]
    openings = [question.prompt(source) for question in questions]
    _warm_up([*ours, *peers], openings, params, batch_size, on_cpu)
    # A peer samples with other noise, so only its greedy text is compared.
    records = [
        Record(one, isinstance(one, HeadstartBackend) or not params.effective_temperature) for one in [*ours, *peers]
    ]
    _race(target, records, questions, params, batch_size, before_plain)

    rows = [record.summary(records[0], questions, batch_size) for record in records]
    for row, contender in zip(rows, ours, strict=False):
        step, plain_step = contender.step_seconds, ours[0].step_seconds
        if not on_cpu:  # waiting for the device after each stage would have slowed the race
            drafter = contender.engine.drafter
            del contender.engine
            contender = entrant(contender.name, drafter, by_stage=True)
            _warm_up([contender], openings[:1], params, batch_size, on_cpu)
            contender.generate(openings[:batch_size], params)
        cost = step / plain_step if step and plain_step else None
        row.update(step_seconds=step, step_cost=cost, stage_seconds=contender.stage_seconds)
    return {
        "model": source.name,
        "adapter": source.adapter,
        "device": ", ".join(map(str, dict.fromkeys([target.device, *target.kv_devices]))),
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(target.dtype),
        "weights": source.weights,
        "questions": len(questions),
        "max_tokens": params.max_tokens,
        "temperature": params.effective_temperature,
        "batch_size": batch_size,
        "adaptive_draft": adaptive,
        "plain": rows[0],
        "drafters": rows[1 : len(ours)],
        "peers": rows[len(ours) :],
    }


def context_needed(source: ModelCheckpoint, questions: Sequence[Question], params: SamplingParams) -> int:
    """Enough context for every chat. One that cannot fit is refused now, not minutes into the run."""
    room = 0
    for question in questions:
        prompt = question.prompt(source, [""] * (len(question.turns) - 1))
        replies = [0] * (len(question.turns) - 1) * params.max_tokens
        source.check_prompt(prompt + replies)
        # A reply may take more tokens when it is encoded again as history.
        room = max(room, len(prompt) + 4 * len(question.turns) * params.max_tokens)
    return room


def _steps_in_line(target: Target) -> bool:
    """Whether the host's clock tells when a stage has ended."""
    return target.device.type == "cpu"


def _warm_up(
    contenders: Sequence[Backend], openings: list[list[int]], params: SamplingParams, batch_size: int, on_cpu: bool
) -> None:
    # Backwards, so that no cache of prompts and no drafter that learns meets a question before it is timed.
    prompts, params = sorted((prompt[::-1] for prompt in openings), key=len), replace(params, ignore_eos=True)
    if on_cpu:
        batches = [prompts[:batch_size], prompts[-1:]]
        params = replace(params, max_tokens=min(params.max_tokens, CPU_WARM_UP_TOKENS))
    else:  # kernels are built, and graphs captured, for each size that a batch and its contexts come to have
        sizes = {min(2**power, batch_size) for power in range(batch_size.bit_length() + 1)}
        by_length = {len(prompt).bit_length(): prompt for prompt in prompts}
        batches = [[prompt] * size for prompt in by_length.values() for size in sizes]
    for contender in contenders:
        for batch in batches:
            contender.generate(batch, params)
        if isinstance(contender, HeadstartBackend):
            contender.forget_steps()


def _race(
    target: Target,
    records: list[Record],
    questions: Sequence[Question],
    params: SamplingParams,
    batch_size: int,
    before_plain: Callable[[], object],
) -> None:
    """The first record is plain decoding's, whose replies all later turns follow."""
    plain, order = records[0], Random(0)
    with progress("Benchmarking", sum(len(question.turns) for question in questions)) as advance:
        for turn, numbers in _batches(questions, batch_size):
            prompts = [questions[n].prompt(target.source, [reply.text for reply in plain.replies[n]]) for n in numbers]
            for record in order.sample(records, len(records)):  # so that none always runs in the same one's wake
                if record is plain:
                    before_plain()
                record.add(numbers, record.contender.generate(prompts, params))
            for record in (record for record in records if record.compared):
                for number, prompt in zip(numbers, prompts, strict=True):
                    expected, found = plain.replies[number][turn], record.replies[number][turn]
                    if where := difference(target, prompt, expected, found):
                        record.differences.setdefault(number, {"turn": turn + 1, **where})
            advance(len(numbers))


def _batches(questions: Sequence[Question], size: int) -> Iterator[tuple[int, list[int]]]:
    """A turn, and the questions that take it together. All first turns come first, which keeps batches full."""
    for turn in range(max(len(question.turns) for question in questions)):
        numbers = [number for number, question in enumerate(questions) if turn < len(question.turns)]
        for start in range(0, len(numbers), size):
            yield turn, numbers[start : start + size]
