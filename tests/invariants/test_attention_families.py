"""Families with sinks, windows, unequal or shared KV, or towers give transformers' own text in every kind of step."""

import random

import pytest
import torch

from decode import CudaGraphConfig, KvCacheConfig, SamplingParams
from decode.drafters.lm.draft_model import DraftTargetDecodingConfig
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from tests.support import tiny
from tests.support.engines import assert_no_page_leaks, without_room_for_added_drafts
from tests.support.families import SUPPORTED
from tests.support.guards import NoCopies, NoValueDependence
from tests.support.reference import hf_generate

SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
CHANGES = {
    "gpt_oss": {"num_hidden_layers": 2},
    "gemma3": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma4": {"num_hidden_layers": 4, **SHARED_KV},
    "mistral3": {"num_hidden_layers": 2, "sliding_window": 8},
    "qwen3_vl": {"num_hidden_layers": 2},
}
PROMPTS = tiny.PROMPTS[:4]
PARAMS = SamplingParams(20, ignore_eos=True)


class RandomTreeOracle(tiny.Oracle):
    """Scatters wrong nodes among the right ones, each under a random parent."""

    def __init__(self, finished, depth):
        super().__init__(finished, depth)
        self.size = self.num_lookahead_slots = 1 + 2 * depth
        self.random = random.Random(0)

    def _nodes(self, request):
        root, *chain = super()._nodes(request)
        nodes = [root]
        last_right = 0
        for right in self.random.sample([True, False], self.size - 1, counts=[self.depth] * 2):
            if right:
                token, _, depth = chain.pop(0)
                nodes.append((token, last_right, depth))
                last_right = len(nodes) - 1
            else:
                parent = self.random.choice([index for index, node in enumerate(nodes) if node[2] < self.depth])
                nodes.append((self.random.randrange(tiny.VOCAB_SIZE), parent, nodes[parent][2] + 1))
        return nodes


@pytest.fixture(scope="module", params=CHANGES)
def target(request, tmp_path_factory):
    family = request.param
    folder = tiny.save_model(tmp_path_factory.mktemp(family), family, **SUPPORTED[family] | CHANGES[family])
    return tiny.load(folder, "float32")


@pytest.fixture(scope="module")
def expected(target):
    return hf_generate(target, PROMPTS, PARAMS.max_tokens)


@pytest.mark.parametrize("drafter_class", [tiny.Oracle, RandomTreeOracle])
def test_a_batch_with_preemption_and_prefix_hits_gives_transformers_text(target, expected, drafter_class):
    plain = tiny.decode(target, None, PROMPTS, PARAMS)
    assert [request.tokens for request in plain] == expected
    drafter = drafter_class(plain, depth=4)
    kv_cache = KvCacheConfig(max_tokens=96, tokens_per_block=4)
    engine = Engine(target, drafter, EngineConfig(kv_cache=kv_cache, max_num_tokens=24, adaptive_draft=False))
    requests = [engine.request(prompt, PARAMS) for prompt in [*PROMPTS, PROMPTS[3]]]
    list(engine.run(requests))
    assert [request.tokens for request in requests] == [*expected, expected[3]]
    assert engine.scheduler.preemptions and requests[-1].num_cached_tokens and tiny.acceptance(requests).length > 2
    assert_no_page_leaks(engine)


@pytest.mark.parametrize("fused", [False, True])
def test_a_packed_training_batch_equals_each_sample_alone(target, expected, fused):
    texts = list(map(torch.tensor, expected))
    taps = range(target.num_layers + 1)
    packed = target.read(torch.cat(texts), list(map(len, texts)), taps, fused)
    stock = target.source.load_model(attn_implementation="eager")
    alone = [stock(text[None], output_hidden_states=True).hidden_states for text in texts]
    torch.testing.assert_close(
        packed, {tap: torch.cat([states[tap][0] for states in alone]) for tap in taps}, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("target", ["gemma4"], indirect=True)
def test_shared_layers_have_no_pages_and_others_their_own_shape(target, expected):
    drafter = DraftTargetDecodingConfig(speculative_model=target.source.name).build(target.source.spec)
    engine = Engine(target, drafter)
    for store in (engine.runner.store, drafter.store):
        assert [(len(keys), *keys.shape[3:]) for keys, _ in store.runs] == [(1, 2, 16), (1, 1, 32)]
    (request,) = engine.complete([engine.request(PROMPTS[2], PARAMS)])
    assert request.tokens == expected[2] and request.acceptance.length > 1


def windowed_engine(family, folder, **options):
    """Loads the model inside the test, whose fixtures choose the device and the kernels."""
    target = tiny.load(tiny.save_model(folder, family, **SUPPORTED[family] | CHANGES[family]), "float32")
    sizes = {"max_batch_size": 2, "max_num_tokens": 16, "max_seq_len": 96}
    config = EngineConfig(kv_cache=KvCacheConfig(tokens_per_block=4), adaptive_draft=False, **sizes | options)
    with without_room_for_added_drafts():
        engine = Engine(target, tiny.drafter("head", target), config)
    assert engine.cache.window_size
    return engine


def assert_gives_transformers_text(engine, num_tokens):
    requests = [engine.request(prompt, SamplingParams(num_tokens, ignore_eos=True)) for prompt in PROMPTS[2:]]
    list(engine.run(requests))
    assert [request.tokens for request in requests] == hf_generate(engine.target, PROMPTS[2:], num_tokens)


def test_sinks_and_window_pages_on_the_triton_kernels(kernel_device, tmp_path):
    assert_gives_transformers_text(windowed_engine("gpt_oss", tmp_path), 3)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])
def test_a_step_replays_as_a_graph(family, graph_device, tmp_path):
    engine = windowed_engine(family, tmp_path, cuda_graphs=CudaGraphConfig([2]), overlap=True)
    assert_gives_transformers_text(engine, 12)
    assert engine.graphs.replays > 3


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])
def test_a_step_has_no_host_sync(family, reference_only, tmp_path):
    engine = windowed_engine(family, tmp_path, overlap=True)
    run = engine.run([engine.request(PROMPTS[3], PARAMS)])
    next(run)
    engine.submit(engine.request(PROMPTS[3], PARAMS))
    engine.scheduler.admit()
    step = engine._schedule()
    engine.scheduler.slide_windows(step.chunks)
    plan = engine.planner.plan(step)
    assert plan.page_updates.window_entries is not None and plan.page_updates.window_copies is not None
    with NoCopies(), NoValueDependence():
        verified = engine.runner.step(plan).verified
    assert verified.lengths.min() >= 1
