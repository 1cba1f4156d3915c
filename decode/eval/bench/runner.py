"""Runs the benchmark. All backends finish a batch before any starts the next, so that noise affects them equally."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch

from decode.core.sampling_params import SamplingParams
from decode.drafters.base import Drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.eval.bench.backend import Backend, Reply
from decode.eval.bench.differences import difference
from decode.eval.bench.headstart_backend import HeadstartBackend
from decode.eval.bench.metrics import BackendResults
from decode.eval.prompts import Question, batches_by_turn
from decode.kv_cache.cache import KvCacheConfig
from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from heads.weights import dtype_name
from spec_common.console import progress

CPU_WARM_UP_TOKENS = 8
UNCONSTRAINED = "plain, unconstrained"  # It has no row, since it writes other text. Only its steps are timed.
# A reply may take more tokens when its text is tokenised again as history, so it gets this many times its length.
RETOKENISATION_MARGIN = 4


def bench(
    target: Target,
    drafters: dict[str, Drafter],
    questions: Sequence[Question],
    params: SamplingParams,
    max_seq_len: int,  # from `context_needed`
    peers: Sequence[Backend] = (),
    batch_size: int = 1,
    before_plain: Callable[[], object] = lambda: None,  # It is called just before each batch of plain decoding.
    adaptive: bool = False,  # whether the draft size adapts as in serving; if not, it is fixed as in validation
) -> dict[str, Any]:
    """Times plain decoding, each drafter and each peer on the questions, and returns the report."""
    source = target.source
    on_cpu = _runs_synchronously(target)

    def make_backend(name: str, drafter: Drafter, by_stage: bool) -> HeadstartBackend:
        cache = KvCacheConfig(enable_block_reuse=False)  # A peer prefills every prompt in full too.
        config = EngineConfig(
            kv_cache=cache, max_batch_size=batch_size, max_seq_len=max_seq_len, adaptive_draft=adaptive
        )
        if by_stage:  # Stages cannot be told apart inside a graph, or while two steps overlap.
            config = replace(config, overlap=False, cuda_graphs=None)
        return HeadstartBackend(name, Engine(target, drafter, config), by_stage)

    named_drafters = [("plain", Drafter()), *drafters.items()]
    own_backends = [make_backend(name, drafter, by_stage=on_cpu) for name, drafter in named_drafters]
    first_prompts = [question.prompt(source) for question in questions]
    constraints = [question.guided_decoding for question in questions if question.guided_decoding]
    for constraint in constraints:  # This refuses a bad one before the run, and indexes the vocabulary.
        target.grammars.compile(constraint)
    unconstrained = [make_backend(UNCONSTRAINED, Drafter(), by_stage=on_cpu)] if constraints else []
    _warm_up([*own_backends, *peers, *unconstrained], first_prompts, params, batch_size, on_cpu)

    results = []
    for any_backend in [*own_backends, *peers]:
        # A peer samples with other random numbers, so its output is compared only in greedy decoding.
        should_match_plain = isinstance(any_backend, HeadstartBackend) or not params.effective_temperature
        results.append(BackendResults(any_backend, should_match_plain))
    unconstrained_results = [BackendResults(backend, should_match_plain=False) for backend in unconstrained]
    _run_questions(target, [*results, *unconstrained_results], questions, params, batch_size, before_plain)

    rows = [result.summary(results[0], questions, batch_size) for result in results]
    plain_step_seconds = own_backends[0].step_seconds
    for row, backend in zip(rows, own_backends, strict=False):
        step_seconds = backend.step_seconds
        if not on_cpu:  # Stages are timed in a run of their own, because waiting for the GPU after each one is slow.
            drafter = backend.engine.drafter
            del backend.engine  # This frees its KV cache for the next engine.
            backend = make_backend(backend.name, drafter, by_stage=True)
            _warm_up([backend], first_prompts[:1], params, batch_size, on_cpu)
            backend.generate(first_prompts[:batch_size], params)
        step_cost = step_seconds / plain_step_seconds if step_seconds and plain_step_seconds else None
        row.update(step_seconds=step_seconds, step_cost=step_cost, stage_seconds=backend.stage_seconds)
    return {
        "model": source.name,
        "commit": source.commit,
        "adapter": source.adapter,
        "device": ", ".join(map(str, dict.fromkeys([target.device, *target.kv_devices]))),
        "tensor_parallel_size": source.shard.size if source.shard else 1,
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(target.dtype),
        "weights": source.weights,
        "questions": len(questions),
        "max_tokens": params.max_tokens,
        "temperature": params.effective_temperature,
        "batch_size": batch_size,
        "adaptive_draft": adaptive,
        "unconstrained_step_seconds": unconstrained[0].step_seconds if unconstrained else None,
        "plain": rows[0],
        "drafters": rows[1 : len(own_backends)],
        "peers": rows[len(own_backends) :],
    }


def context_needed(source: ModelCheckpoint, questions: Sequence[Question], params: SamplingParams) -> int:
    """Returns a context length that fits every chat. A chat that cannot fit is refused now, not during the run."""
    max_length = 0
    for question in questions:
        num_earlier_replies = len(question.turns) - 1
        prompt = question.prompt(source, [""] * num_earlier_replies)
        reply_placeholders = [0] * (num_earlier_replies * params.max_tokens)
        source.check_prompt(prompt + reply_placeholders)
        max_length = max(max_length, len(prompt) + RETOKENISATION_MARGIN * len(question.turns) * params.max_tokens)
    return max_length


def _runs_synchronously(target: Target) -> bool:
    """Tells whether a stage's work is done when its call returns, so that the host's clock can time it."""
    return target.device.type == "cpu"


def _warm_up(
    backends: Sequence[Backend], prompts: list[list[int]], params: SamplingParams, batch_size: int, on_cpu: bool
) -> None:
    # The prompts are reversed, so that no prefix cache and no drafter that learns sees a question before it is timed.
    prompts = sorted((prompt[::-1] for prompt in prompts), key=len)
    params = replace(params, ignore_eos=True)
    if on_cpu:
        batches = [prompts[:batch_size], prompts[-1:]]
        params = replace(params, max_tokens=min(params.max_tokens, CPU_WARM_UP_TOKENS))
    else:  # Kernels are compiled and graphs captured for each power of two of the batch size and the context length.
        sizes = {min(2**power, batch_size) for power in range(batch_size.bit_length() + 1)}
        by_length = {len(prompt).bit_length(): prompt for prompt in prompts}
        batches = [[prompt] * size for prompt in by_length.values() for size in sizes]
    for backend in backends:
        for batch in batches:
            backend.generate(batch, params)
        if isinstance(backend, HeadstartBackend):
            backend.reset_step_timings()


def _run_questions(
    target: Target,
    results: list[BackendResults],
    questions: Sequence[Question],
    params: SamplingParams,
    batch_size: int,
    before_plain: Callable[[], object],
) -> None:
    """Fills in `results`. The first is plain decoding's, and its replies are every backend's chat history."""
    plain = results[0]
    rng = Random(0)
    with progress("Benchmarking", sum(len(question.turns) for question in questions)) as advance:
        for turn, indices in batches_by_turn(questions, batch_size):
            prompts = []
            for index in indices:
                history = [reply.text for reply in plain.replies[index]]
                prompts.append(questions[index].prompt(target.source, history))
            # The order is shuffled, so that no backend always runs after the same other one.
            for result in rng.sample(results, len(results)):
                if result is plain:
                    before_plain()
                batch = [questions[index] for index in indices]
                result.add(indices, _generate(result.backend, prompts, batch, params, result is plain))
            for result in results:
                if not result.should_match_plain:
                    continue
                for index, prompt in zip(indices, prompts, strict=True):
                    where = difference(target, prompt, plain.replies[index][turn], result.replies[index][turn])
                    if where:
                        result.differences.setdefault(index, {"turn": turn + 1, **where})
            advance(len(indices))


def _generate(
    backend: Backend, prompts: list[list[int]], questions: list[Question], params: SamplingParams, is_plain: bool
) -> list[Reply]:
    """Applies the questions' constraints and predictions. A prediction is a draft, so plain decoding gets none."""
    if not isinstance(backend, HeadstartBackend) or backend.name == UNCONSTRAINED:
        return backend.generate(prompts, params)
    each_params = [
        replace(params, guided_decoding=question.guided_decoding, prediction=None if is_plain else question.prediction)
        for question in questions
    ]
    return backend.generate_each(prompts, each_params)
