"""The C kernel that runs a whole draft gives the trees of the drafter's own Python."""

import pytest
import torch

from decode import DraftTargetDecodingConfig, KvCacheConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.lm.draft_model import DraftModelDrafter
from decode.drafters.registry import build_drafter, parse_drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from spec_kernels import cpu_build
from tests.support import tiny
from tests.support.drafting import branches

pytestmark = pytest.mark.skipif(not cpu_build.library(), reason="no C compiler with OpenMP")

HEADS = {
    "eagle3": {},
    "eagle3.1": {"norm_output": True, "qk_norm": True},
    "eagle3 with joined norms": {"fc_norm": False, "norm_before_fc": True, "norm_before_residual": True},
    "eagle": {"kind": "eagle", "bias": True, "qkv_bias": True},
    "mtp": {"kind": "mtp"},
}


@pytest.fixture(scope="module")
def target(llama_folder):
    return tiny.load(llama_folder, "float32")


def trees(target, drafter, params, is_native, **config):
    """Returns the tree that was verified in each step."""
    engine = Engine(target, drafter, EngineConfig(max_num_tokens=16, **config))
    assert drafter.native
    if not is_native:
        drafter.native = None
    found, propose = [], drafter.propose
    drafter.propose = lambda batch: found.append(propose(batch)) or found[-1]
    list(engine.run([engine.request(prompt, params) for prompt in tiny.PROMPTS]))
    return [branches(tree, row) for tree in found for row in range(len(tree.tokens))]


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("name", [*HEADS, "model", "model with a threshold"])
def test_the_trees_are_those_of_the_reference(name, temperature, target, llama_folder):
    def drafter():
        if name in HEADS:
            return HeadDrafter(tiny.head(target, **HEADS[name]), TreeShape(4, 3, 9))
        return DraftModelDrafter(llama_folder, 4, 0.05 if "threshold" in name else 0, top_k=3, tokens=9)

    params = SamplingParams(14, temperature, seed=1, ignore_eos=True)
    native, reference = (trees(target, drafter(), params, is_native) for is_native in (True, False))
    assert len(native) == len(reference) > 10
    for found, expected in zip(native, reference, strict=True):
        assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_draft_model_accepts_more_with_a_tree_than_with_a_chain(dtype, llama_folder, tmp_path):
    target = tiny.load(llama_folder, dtype)
    similar = target.source.load_model()
    torch.manual_seed(0)
    for weight in similar.parameters():
        weight += 0.01 * torch.randn_like(weight)
    similar.save_pretrained(tmp_path)
    target.source.tokenizer.save_pretrained(tmp_path)

    params, lengths = SamplingParams(24, ignore_eos=True), []
    plain = tiny.decode(target, None, tiny.PROMPTS, params)
    for shape in ({}, {"max_total_draft_tokens": 20}):
        config = DraftTargetDecodingConfig(speculative_model=tmp_path, max_draft_len=3, confidence_threshold=0, **shape)
        small_pages = KvCacheConfig(tokens_per_block=1)
        drafted = tiny.decode(target, config.build(target.source.spec), tiny.PROMPTS, params, kv_cache=small_pages)
        assert [request.tokens for request in drafted] == [request.tokens for request in plain]
        lengths.append(tiny.acceptance(drafted).length)
    assert 1.2 < lengths[0] < lengths[1] - 0.3


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize(("top_k", "tokens"), [(1, 4), (3, 9)])
def test_a_draft_models_threshold_cuts_each_request_as_if_it_were_alone(top_k, tokens, is_native, target, llama_folder):
    def steps(batch_size):
        drafter = DraftModelDrafter(llama_folder, 4, 0.05, top_k, tokens)
        engine = Engine(target, drafter, EngineConfig(max_batch_size=batch_size))
        if not is_native:
            drafter.native = None
        requests = [engine.request(prompt, SamplingParams(24, ignore_eos=True)) for prompt in tiny.PROMPTS]
        list(engine.run(requests))
        return [request.acceptance.steps for request in requests]

    alone = steps(1)
    assert len({emitted for counts in alone for emitted in counts}) > 1
    assert steps(len(tiny.PROMPTS)) == alone


@pytest.mark.parametrize(
    ("flags", "shape"),
    [({}, (8, 4, 15)), ({"depth": 32}, (32, 4, 32)), ({"top_k": 20}, (8, 20, 20)), ({"tokens": 3}, (3, 3, 3))],
)
def test_a_draft_models_default_tree_makes_room_for_the_flags(flags, shape, target, llama_folder):
    drafter = build_drafter(parse_drafter(str(llama_folder), **flags), target.source.spec)
    assert drafter.tree_builder.shape == TreeShape(*shape)
