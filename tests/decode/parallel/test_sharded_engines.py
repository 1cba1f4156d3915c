"""Engines on two real ranks write one rank's text. All the tests share one second process, which the last one ends."""

import gc
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

from decode import GuidedDecodingParams, InputError, KvCacheConfig, SamplingParams
from decode.drafters.merged import MergedDrafter
from decode.engine.config import EngineConfig
from decode.engine.cuda_graphs import CudaGraphConfig
from decode.engine.draft_size.cost_model import PassCost
from decode.engine.drafter_update import update_drafter
from decode.engine.engine import Engine
from decode.eval.bench import first_difference
from decode.eval.replay import Replay
from decode.model.checkpoint import ModelCheckpoint
from decode.parallel.leader import leader_of
from decode.parallel.lifeline import RankFailure
from decode.parallel.ranks import local_ranks
from spec_kernels.inference.attention.cache_dtype import FP8
from tests.support import families, hybrids, tiny
from tests.support import ranks as on_ranks
from tests.support.engines import ErraticBudget, assert_no_page_leaks

pytestmark = pytest.mark.slow

LAYERS = {"num_hidden_layers": 3}
MODELS = {
    "dense": partial(tiny.save_model, **LAYERS),
    "sliding windows": partial(tiny.save_model, family="qwen3", **families.SUPPORTED["qwen3"], **LAYERS),
    "experts": partial(tiny.save_model, family="qwen3_moe", **families.SUPPORTED["qwen3_moe"], **LAYERS),
    "latent attention": partial(tiny.save_model, family="deepseek_v3", **tiny.DEEPSEEK, **LAYERS),
    "hybrid": partial(hybrids.save, family="qwen3_5_text"),
}
FREE = SamplingParams(20, temperature=0.8, seed=3, ignore_eos=True)
GUIDED = SamplingParams(20, temperature=0.8, seed=4, guided_decoding=GuidedDecodingParams(regex="(ab|c)[0-9]{3}x{30}"))
# The last prompt goes on from the first one's cached prefix.
PROMPTS = [list(range(10, 31)), [5, 9, 77], [8, 3] * 6, [200], [*range(10, 31), 7, 7]]
PARAMS = [FREE, GUIDED, replace(FREE, temperature=0, repetition_penalty=1.2), FREE, FREE]
FEW_PAGES = KvCacheConfig(max_tokens=84, tokens_per_block=4)
CANCELLED = 3


@pytest.fixture(scope="module")
def ranks():
    with local_ranks(2) as started:
        yield started


@contextmanager
def both_ways(ranks, folder, dtype="float32"):
    """Yields a model as a whole, and sharded."""
    with ranks.leading(partial(ModelCheckpoint, folder, dtype)) as sharded:
        yield tiny.load(folder, dtype), sharded


@contextmanager
def imitating_gpus(ranks, folder):
    def run_on_all(function):
        with ranks.leading(partial(ModelCheckpoint, folder)) as target:
            leader_of(target).run_on_all(function)

    run_on_all(on_ranks.imitate_a_gpu)
    try:
        yield
    finally:
        run_on_all(on_ranks.be_a_cpu)


def good_drafter(target, expected):
    """Merges a head's tree with one whose right nodes are not its first, so that accepted paths have to move."""
    return MergedDrafter([tiny.drafter("head", target), tiny.Oracle(expected, depth=3, decoys=True)])


def check_text(engine, expected):
    """Runs all the prompts, and cancels one of them after its first tokens."""
    requests = list(map(engine.request, PROMPTS, PARAMS))
    for request in engine.run(requests):
        if request is requests[CANCELLED] and len(request.reply) > 2:
            engine.cancel(request)
    cancelled = requests.pop(CANCELLED)
    assert cancelled.finish_reason == "cancelled"
    assert cancelled.reply == expected[CANCELLED].reply[: len(cancelled.reply)]
    others = [request for index, request in enumerate(expected) if index != CANCELLED]
    assert [request.reply for request in requests] == [request.reply for request in others]
    assert_no_page_leaks(engine)
    return requests


def ask_follower(engine, question=on_ranks.describe):
    (answer,) = leader_of(engine.target).ask(engine.runner._key, question)
    return answer


@pytest.mark.parametrize("model", MODELS)
def test_the_text_is_one_ranks_with_a_head_a_tree_a_grammar_preemption_and_a_cancellation(model, ranks, tmp_path):
    with both_ways(ranks, MODELS[model](tmp_path)) as (whole, sharded):
        expected = tiny.decode(whole, None, PROMPTS, PARAMS)
        config = EngineConfig(kv_cache=FEW_PAGES, max_batch_size=3, max_num_tokens=32)
        engine = Engine(sharded, good_drafter(sharded, expected), config)
        requests = check_text(engine, expected)
        assert engine.scheduler.preemptions and tiny.acceptance(requests).length > 2

        # With room to spare, a prompt finds its prefix, whose last page and recurrent state are copied.
        engine = Engine(sharded, None, replace(config, kv_cache=KvCacheConfig(tokens_per_block=4), overlap=True))
        check_text(engine, expected)
        again = engine.request(PROMPTS[0], PARAMS[0])
        list(engine.run([again]))
        assert again.reply == expected[0].reply and again.num_cached_tokens

        assert max(leader_of(sharded).run_on_all(on_ranks.weight_bytes)) < 0.75 * whole.weight_bytes


def test_a_hybrid_with_an_fp8_cache_writes_one_ranks_text(ranks, tmp_path):
    with both_ways(ranks, MODELS["hybrid"](tmp_path), "float64") as (whole, sharded):
        kv_cache = replace(FEW_PAGES, dtype="fp8")
        expected = tiny.decode(whole, None, PROMPTS, PARAMS, kv_cache=kv_cache)
        engine = Engine(sharded, good_drafter(sharded, expected), EngineConfig(kv_cache=kv_cache, max_batch_size=3))
        assert tiny.acceptance(check_text(engine, expected)).length > 2
        assert ask_follower(engine, on_ranks.cache_dtype) == FP8


def test_the_fused_layers_with_a_timed_draft_size_and_drafters_on_the_host(ranks, llama_folder):
    with both_ways(ranks, llama_folder) as (whole, sharded):
        assert sharded.fused
        expected = tiny.decode(whole, None, PROMPTS, PARAMS)
        config = EngineConfig(max_batch_size=3, adaptive_draft=True)
        check_text(Engine(sharded, tiny.drafter("head+ngram+lookahead+recycle", sharded), config), expected)
        assert len(PassCost.of(sharded).rows) > 1

        predicted = replace(FREE, prediction=expected[0].reply)
        (request,) = tiny.decode(sharded, None, PROMPTS[:1], predicted)
        assert request.reply == expected[0].reply and request.acceptance.length > 2

        with pytest.raises(InputError, match="self-speculation does, is not supported with tensor parallelism"):
            Engine(sharded, tiny.drafter("self", sharded))


def test_graphs_and_overlap_stay_on_also_after_the_drafter_has_changed(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr("decode.engine.warm_up._WarmUpSteps.of_each_prefill", lambda steps: [])
    folder = tiny.save_model(tmp_path, **LAYERS)
    with imitating_gpus(ranks, folder), both_ways(ranks, folder) as (whole, sharded):
        expected = tiny.decode(whole, None, PROMPTS, PARAMS, cuda_graphs=None)
        graphs = CudaGraphConfig(batch_sizes=[2])
        config = EngineConfig(max_batch_size=2, max_num_tokens=16, max_seq_len=64, overlap=True, cuda_graphs=graphs)
        engine = Engine(sharded, tiny.drafter("head", sharded), config)
        update_drafter(engine, lambda: None)
        replays = engine.graphs.target.replays
        check_text(engine, expected)
        assert engine.overlap and engine.graphs.drafter.replays
        assert ask_follower(engine)[1] == engine.graphs.target.replays > replays


def test_engines_come_and_go_and_the_fullest_rank_sizes_their_cache(ranks, llama_folder):
    with both_ways(ranks, llama_folder, "float64") as (whole, sharded):
        leader = leader_of(sharded)
        roomy = Engine(sharded)
        leader.run_on_all(on_ranks.leave_room_for_a_few_pages)
        tight = Engine(sharded)
        assert ask_follower(tight)[0] == tight.cache.pool.capacity < roomy.cache.pool.capacity / 10
        ask_follower(tight, on_ranks.note_pages_at_release)
        tight.free_memory()  # Unless a follower's GPU gets the old cache back too, a successor has no room.
        assert ask_follower(tight, on_ranks.note_pages_at_release) == [0]
        del tight
        gc.collect()
        assert leader.run_on_all(on_ranks.count_runners) == [0, 1]

        gaps = [first_difference(target, [5, 9], [7, 20], [7, 30])["logit_gap"] for target in (whole, sharded)]
        assert gaps[1] == pytest.approx(gaps[0])

        replays = [Replay.generate(target, PROMPTS[:2], FREE, tiny.TAPS) for target in (whole, sharded)]
        torch.testing.assert_close(*(list(replay.hidden_states.values()) for replay in replays))
    assert replays[1].steps(tiny.drafter("ngram", sharded)) == replays[0].steps(tiny.drafter("ngram", whole))
    with pytest.raises(RankFailure, match="no longer follow"):
        list(roomy.run([roomy.request([5], FREE)]))


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_the_first_rank_recovers_from_running_out_of_memory_outside_the_pass(model, ranks, tmp_path, monkeypatch):
    with both_ways(ranks, MODELS[model](tmp_path)) as (whole, sharded):
        expected = tiny.decode(whole, None, PROMPTS, PARAMS)
        drafter = good_drafter(sharded, expected)
        config = EngineConfig(max_batch_size=3, adaptive_draft=True)
        engine = Engine(sharded, drafter, config, draft_size_policy=ErraticBudget(drafter.size, seed=0))

        def failing_once(function, calls):
            def run(*arguments):
                if next(calls, None) == 0:
                    raise torch.OutOfMemoryError
                return function(*arguments)

            return run

        for owner, name, countdown in ((drafter, "propose", 1), (sharded, "logits", 4), (drafter, "extend", 6)):
            monkeypatch.setattr(owner, name, failing_once(getattr(owner, name), iter(range(countdown, -1, -1))))
        check_text(engine, expected)
        assert engine.num_steps_out_of_memory == 3


def test_an_error_in_another_ranks_pass_ends_all_with_its_reason(ranks, llama_folder):
    with ranks.leading(partial(ModelCheckpoint, llama_folder)) as sharded:
        with pytest.raises(InputError, match="with --tensor-parallel-size"), sharded.source.explaining_out_of_memory():
            raise torch.OutOfMemoryError  # This is the advice while the weights load.
        engine = Engine(sharded)
        leader_of(sharded).run_on_all(on_ranks.run_out_of_memory_in_the_next_pass)
        for _ in range(2):
            with pytest.raises(RankFailure, match=r"Rank 1 ran out of memory.*Lower free_gpu_memory_fraction"):
                list(engine.run([engine.request([5], FREE)]))
