"""A step reads nothing back from the device and has fixed shapes, so that it can be captured as a graph."""

from functools import cache

import pytest
import torch

from decode import SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.drafters.model_free.ngram import NGramDrafter
from decode.engine.config import EngineConfig
from decode.engine.draft_size.policy import AdaptiveDraftSize
from decode.engine.engine import Engine
from tests.support import tiny
from tests.support.guards import NoCopies, NoValueDependence

DRAFTERS = {
    "plain": lambda target: None,
    "head chain": lambda target: HeadDrafter(tiny.head(target), TreeShape(3, 1, 3)),
    "head tree": lambda target: HeadDrafter(tiny.head(target), TreeShape(4, 3, 7)),
    "head and ngram": lambda target: MergedDrafter([DRAFTERS["head tree"](target), NGramDrafter(4, 2)]),
}


@pytest.fixture(scope="module")
def load(llama, tmp_path_factory):
    """Loads each model once, from inside a test, so that `reference_only` decides how its weights are packed."""

    @cache
    def load(family, dtype):
        if (family, dtype) == ("llama", "float64"):
            return llama
        return tiny.load(tiny.save_model(tmp_path_factory.mktemp(family), family), dtype)

    return load


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 5, "top_p": 0.9}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", DRAFTERS)
@pytest.mark.parametrize(("family", "dtype"), [("llama", "float64"), ("llama", "float32"), ("qwen3", "float32")])
def test_step_has_no_host_sync(family, dtype, name, options, load, reference_only):
    target = load(family, dtype)
    drafter = DRAFTERS[name](target)
    policy = AdaptiveDraftSize(drafter.size, lambda rows: 1) if drafter and options else None
    engine = Engine(target, drafter, EngineConfig(overlap=True), draft_size_policy=policy)
    run = engine.run(engine.request(prompt, SamplingParams(**options)) for prompt in tiny.PROMPTS)
    next(run)
    late = engine.request([5, 9, 7], SamplingParams(**options))
    engine.submit(late)
    engine.scheduler.admit()
    plan = engine.planner.plan(engine._schedule())
    assert plan.chunks and len(plan.requests.rows) > 1
    with tiny.fused_passes() as passes, NoCopies(), NoValueDependence():
        verified = engine.runner.step(plan).verified
    # A GPU runs the fused layers, and float64 turns them off.
    fused = {"target"} if name == "plain" else {"target", "head"}
    assert passes == (fused if dtype == "float32" else set())
    assert verified.lengths.min() >= 1


@pytest.mark.parametrize(
    "sync", [torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: bool(x.sum()), lambda x: x.max().item()]
)
def test_the_guard_catches(sync):
    with pytest.raises(AssertionError, match="sync"), torch.inference_mode(), NoCopies(), NoValueDependence():
        sync(torch.ones(3))
