"""A step that is replayed over the same buffers, with none of its Python, gives the tokens of an eager step."""

import logging
from functools import cache

import pytest

from decode import CudaGraphConfig, InputError, KvCacheConfig, RejectionSampling, RelaxedAcceptance, SamplingParams
from decode.drafters.lm.base import ChainDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from tests.support import tiny, tiny_t5
from tests.support.engines import Erratic, ErraticBudget, assert_no_page_leaks

ALL_SIZES = CudaGraphConfig()
LENGTHS = [21, 5, 14, 9, 17]  # so that the batch shrinks and fills again


pytestmark = pytest.mark.usefixtures("graph_device")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Loads each model once, from inside a test, where `graph_device` has chosen the device."""

    @cache
    def load(family, dtype):
        return tiny.load(tiny.save_model(tmp_path_factory.mktemp(family), family, num_hidden_layers=2), dtype)

    return load


@pytest.fixture
def target(load, graph_device):
    target = load("llama", "float64")
    assert target.device.type == graph_device.type
    return target


def run(target, name, graphs, sampling=None, draft_size_policy=None, cache_dtype="auto", **options):
    drafter = name and tiny.drafter(name, target)
    cache_config = KvCacheConfig(max_tokens=400, tokens_per_block=4, dtype=cache_dtype)
    config = EngineConfig(
        kv_cache=cache_config,
        max_batch_size=4,
        max_seq_len=64,
        max_num_tokens=24,
        cuda_graphs=graphs,
        adaptive_draft=bool(draft_size_policy),
        **options,
    )
    engine = Engine(target, drafter, config, draft_size_policy=draft_size_policy and draft_size_policy(drafter.size, 0))
    params = [SamplingParams(length, ignore_eos=True, seed=length, **sampling or {}) for length in LENGTHS]
    requests = list(map(engine.request, tiny.PROMPTS, params))
    list(engine.run(requests))
    assert_no_page_leaks(engine)
    return engine, requests


def assert_replays_equal_live_steps(target, name, graphs=ALL_SIZES, **options):
    (engine, replayed), (_, live) = run(target, name, graphs, **options), run(target, name, None, **options)
    assert [request.tokens for request in replayed] == [request.tokens for request in live]
    assert [r.acceptance for r in replayed] == [r.acceptance for r in live]
    assert engine.graphs.replays > 3
    return replayed, live


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", [None, "head", "ngram", "head+suffix", "recycle"])
def test_every_kind_of_drafter(name, overlap, target):
    assert_replays_equal_live_steps(target, name, CudaGraphConfig([2, 4]), overlap=overlap)


@pytest.mark.parametrize(
    ("family", "name", "overlap"), [("llama", None, True), ("llama", "head", ALL_SIZES), ("qwen3", "head+ngram", False)]
)
def test_the_fused_layers(family, name, overlap, load, graph_device):
    """A GPU runs these for Llama and Qwen. In float64, as in the other tests, the model's own code runs."""
    target = load(family, "float32")
    assert target.device.type == graph_device.type
    with tiny.fused_passes() as passes:
        assert_replays_equal_live_steps(target, name, CudaGraphConfig([2, 4]), overlap=overlap)
    assert passes == ({"target", "head"} if name else {"target"})


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("policy", [Erratic, ErraticBudget])
def test_a_head_whose_speculation_pauses_and_resumes(policy, overlap, target):
    assert_replays_equal_live_steps(target, "head", CudaGraphConfig([4]), draft_size_policy=policy, overlap=overlap)


def test_an_fp8_kv_cache(target):
    assert_replays_equal_live_steps(target, "head", CudaGraphConfig([4]), cache_dtype="fp8")


def test_a_chain_of_the_target_itself(target, monkeypatch):
    as_on_a_gpu = property(lambda _: False, lambda *_: None)
    monkeypatch.setattr(ChainDrafter, "stops_early", as_on_a_gpu, raising=False)
    assert_replays_equal_live_steps(target, "self", CudaGraphConfig([4]))


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "logprobs": 2},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 3.0}, "min_tokens": 3},
    ],
)
def test_sampling_options(sampling, target):
    replayed, live = assert_replays_equal_live_steps(target, "head", sampling=sampling, overlap=True)
    assert [list(map(list, r.logprobs)) for r in replayed] == [list(map(list, r.logprobs)) for r in live]


@pytest.mark.parametrize(
    "verifier", [RejectionSampling(), RelaxedAcceptance(40, 0.5, 9, 2)], ids=["rejection", "relaxed"]
)
def test_other_verifiers(verifier, target):
    assert_replays_equal_live_steps(target, "head", sampling={"temperature": 0.7}, verifier=verifier)


def test_an_encoder_decoder(tmp_path):
    assert_replays_equal_live_steps(tiny.load(tiny_t5.save_model(tmp_path)), "ngram", CudaGraphConfig([4]))


def test_a_stage_that_cannot_be_captured_runs_live_and_the_other_keeps_its_graphs(target, monkeypatch, caplog):
    _, live = run(target, "head", None)
    score = target.score
    monkeypatch.setattr(target, "score", lambda batch, *rest: score(batch, *rest) if batch.rows.sum() >= 0 else None)
    with caplog.at_level(logging.WARNING):
        engine, found = run(target, "head", ALL_SIZES)
    assert [request.tokens for request in found] == [request.tokens for request in live]
    assert engine.graphs.target.replays == 0 < engine.graphs.drafter.replays
    assert caplog.text.count("cannot be captured") == 1


def test_the_largest_graph_is_captured_first(target):
    engine, _ = run(target, "head", ALL_SIZES)
    for stage in (engine.graphs.target, engine.graphs.drafter):
        sizes = [sum(tensor.numel() for tensor in graph.inputs) for graph in stage.captured.values()]
        assert sizes == sorted(sizes, reverse=True) and len(sizes) == len(stage.sizes)


def test_the_sizes_that_get_graphs():
    assert CudaGraphConfig().sizes(20) == [1, 2, 3, 4, 6, 8, 12, 16, 20]
    assert CudaGraphConfig(max_batch_size=3, enable_padding=False).sizes(20) == [1, 2, 3]
    assert CudaGraphConfig([2, 64]).sizes(20) == [2, 20]
    with pytest.raises(InputError, match="whole numbers above 0"):
        CudaGraphConfig([0])
