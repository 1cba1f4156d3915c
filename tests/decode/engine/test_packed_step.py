"""Prompts and drafts share one pass, under one token budget, and a step that runs out of memory is split."""

import pickle
from dataclasses import replace

import pytest
import torch

from decode import KvCacheConfig, SamplingParams
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine, RequestOutOfMemory
from decode.engine.token_budget import NO_LIMIT, STEPS_TO_DOUBLE_LIMIT, TokenBudget
from tests.support import drafting, tiny
from tests.support.engines import ErraticBudget, assert_no_page_leaks
from tests.support.sampling_options import PARAMS

TEXT = list(range(10, 110))
LONG = SamplingParams(20, ignore_eos=True)


@pytest.fixture
def passes(llama, monkeypatch):
    """Lists the rows of each of the target's passes."""
    rows, score = [], llama.score
    monkeypatch.setattr(
        llama, "score", lambda batch, tokens, *rest: rows.append(tokens.numel()) or score(batch, tokens, *rest)
    )
    return rows


def test_a_prompt_and_a_draft_take_one_pass_without_padding(llama, passes):
    engine = Engine(llama, tiny.drafter("head", llama))
    for prompt in (TEXT[:3], TEXT[20:31]):
        engine.submit(engine.request(prompt, LONG))
        engine.step()
    assert passes == [3, 11 + engine.drafter.size]


def test_a_burst_of_prompts_takes_the_fewest_passes_that_the_budget_allows(llama, passes):
    prompts = [[n, *TEXT[: n * 7 % 40]] for n in range(64)]
    tiny.decode(llama, None, prompts, SamplingParams(1), max_batch_size=64, max_num_tokens=200, overlap=True)
    num_full, rest = divmod(sum(map(len, prompts)), 200)
    assert passes == [200] * num_full + [rest]


def test_a_short_prompt_does_not_wait_for_a_long_one(llama):
    engine = Engine(llama, config=EngineConfig(max_num_tokens=16))
    long, short = engine.request(TEXT, LONG), engine.request([5, 9, 7], LONG)
    engine.submit(long)
    engine.step()
    engine.submit(short)
    assert engine.step() == [short] and long.num_computed_tokens == 16 + 13


def test_the_oldest_prompt_advances_among_shorter_ones():
    long, *short = (drafting.request([1] * length) for length in (100, 8, 8, 8))
    step = TokenBudget(16, may_cut_drafts=False).schedule([long, *short], [], 1)
    assert step.chunks == {long: 4, short[0]: 8, short[1]: 4}


@pytest.mark.parametrize(("may_cut_drafts", "chunk", "num_draft_tokens"), [(True, 20, 8), (False, 8, 28)])
def test_an_adaptive_draft_gives_way_to_prompts_and_a_fixed_one_does_not(may_cut_drafts, chunk, num_draft_tokens):
    prompt, decoding = drafting.request([1] * 20), [drafting.request([1]) for _ in range(4)]
    step = TokenBudget(32, may_cut_drafts).schedule([prompt], decoding, draft_size=8)
    assert (step.chunks, step.num_draft_tokens) == ({prompt: chunk}, num_draft_tokens)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", [None, "head"])
def test_replies_to_one_new_prompt_prefill_it_once(name, overlap, llama, passes):
    params = [SamplingParams(1, temperature=1, seed=seed) for seed in range(16)]
    found = tiny.decode(llama, name and tiny.drafter(name, llama), [TEXT[:45]] * 16, params, overlap=overlap)
    assert passes == [45, 15]
    unshared = tiny.decode(llama, None, [TEXT[:45]] * 16, params, kv_cache=KvCacheConfig(enable_block_reuse=False))
    assert [request.reply for request in found] == [request.reply for request in unshared]


def test_a_plan_can_be_sent_to_another_process(llama, monkeypatch):
    drafter = tiny.drafter("head+ngram", llama)
    engine = Engine(
        llama,
        drafter,
        EngineConfig(adaptive_draft=True, max_num_tokens=32),
        draft_size_policy=ErraticBudget(drafter.size, 0),
    )
    step = engine.runner.step

    def from_bytes(plan, guide):
        sent = pickle.dumps(plan)
        assert b"decode.core.request" not in sent
        return step(pickle.loads(sent), guide)

    monkeypatch.setattr(engine.runner, "step", from_bytes)
    prompts = [TEXT[: 3 + 2 * index] for index in range(len(PARAMS))]
    requests = list(map(engine.request, prompts, PARAMS))
    list(engine.run(requests))
    assert [r.tokens for r in requests] == [r.tokens for r in tiny.decode(llama, None, prompts, PARAMS)]


def out_of_memory_if(monkeypatch, engine, is_too_much):
    """Fails the verifier, by when the target has written to the KV cache."""
    accept = engine.runner.verifier.accept

    def failing(batch, nodes, logits):
        if is_too_much(batch, logits):
            raise torch.OutOfMemoryError
        return accept(batch, nodes, logits)

    monkeypatch.setattr(engine.runner.verifier, "accept", failing)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_that_runs_out_of_memory_is_split_and_fails_nobody(overlap, llama, monkeypatch, caplog):
    prompts = [TEXT[:9]] * 3 + [TEXT[n : 2 * n] for n in range(1, 6)]
    engine = Engine(llama, tiny.drafter("head", llama), EngineConfig(overlap=overlap))
    out_of_memory_if(monkeypatch, engine, lambda batch, logits: len(logits) > 6)
    requests = [engine.request(prompt, LONG) for prompt in prompts]
    list(engine.run(requests))
    assert [r.tokens for r in requests] == [r.tokens for r in tiny.decode(llama, None, prompts, LONG)]
    assert 0 < engine.num_steps_out_of_memory == caplog.text.count("ran out of memory") < 8
    assert_no_page_leaks(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_only_a_request_that_runs_out_of_memory_alone_is_failed(overlap, llama, monkeypatch):
    engine = Engine(llama, config=EngineConfig(overlap=overlap))
    before, greedy, after = (engine.request([n], LONG) for n in (5, 6, 7))
    greedy.max_length = 15
    out_of_memory_if(monkeypatch, engine, lambda batch, logits: 15 in batch.max_lengths)
    for request in (before, greedy, after):
        engine.submit(request)
    while engine.busy:
        engine.step()
    assert isinstance(greedy.error, RequestOutOfMemory)
    assert [before.tokens, after.tokens] == [r.tokens for r in tiny.decode(llama, None, [[5], [7]], LONG)]
    assert_no_page_leaks(engine)


def test_the_rows_of_a_prediction_count_when_a_step_is_split(llama, monkeypatch):
    (plain,) = tiny.decode(llama, None, [[5]], LONG)
    engine = Engine(llama)
    out_of_memory_if(monkeypatch, engine, lambda batch, logits: len(logits) > 2)
    (request,) = engine.complete([engine.request([5], replace(LONG, prediction=plain.reply))])
    assert request.tokens == plain.tokens and engine.num_steps_out_of_memory


def test_the_limit_after_running_out_of_memory_is_lifted_by_degrees():
    budget, decoding = TokenBudget(64, may_cut_drafts=False), [drafting.request([1]) for _ in range(8)]
    budget.record_out_of_memory(num_rows=32)
    rows = []
    for _ in range(2 * STEPS_TO_DOUBLE_LIMIT):
        rows.append(budget.schedule([], decoding, draft_size=4).num_rows)
        budget.record_success()
    assert rows == [16] * STEPS_TO_DOUBLE_LIMIT + [32] * STEPS_TO_DOUBLE_LIMIT and budget.row_limit < NO_LIMIT
