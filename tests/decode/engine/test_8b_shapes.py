"""The engine that `serve` builds for an 8B model and an EAGLE-3 head, on tensors without storage."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from decode import SamplingParams
from decode.engine import cuda_graphs
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.eval.selftest.decoding import RandomCheckpoint
from decode.eval.selftest.model_sizes import MODELS
from decode.model.target import Target
from spec_kernels import dispatch
from tests.support import tiny
from tests.support.fake_gpu import AS_SERVED, CARDS, COSTLY, GIB, META, FakeGpu, eagle3, without_storage  # noqa: F401

pytestmark = pytest.mark.slow

WEIGHT_BYTES = 2 * 8_030_261_248


@pytest.fixture
def target(without_storage):  # noqa: F811
    config = type(MODELS["8b"])(**MODELS["8b"].to_dict() | {"max_position_embeddings": 131072})
    source = RandomCheckpoint(config, torch.bfloat16, META)
    with dispatch.without_launches("meta"):
        with META:
            model = AutoModelForCausalLM.from_config(source.config, dtype=torch.bfloat16).requires_grad_(False)
        assert 2 * model.num_parameters() == WEIGHT_BYTES
        target = Target(source, model.eval())
        target.pack_and_fuse()
        assert target.fused
        yield target


@pytest.mark.parametrize("card", ["24 GB", *(pytest.param(f"{n} GB", marks=pytest.mark.exhaustive) for n in (40, 80))])
def test_weights_cache_graphs_and_the_largest_step_fit(card, target, monkeypatch):
    drafter = eagle3(target)
    gpu = FakeGpu(CARDS[card], WEIGHT_BYTES)
    monkeypatch.setattr("decode.kv_cache.cache.free_bytes", gpu.free_bytes)
    monkeypatch.setitem(cuda_graphs.CAPTURES, "meta", lambda device: gpu.capture)
    with gpu:
        engine = Engine(target, drafter, AS_SERVED)
        left_at_start = gpu.free_bytes(META)
        cache_tokens = engine.cache.pool.capacity * engine.cache.page_size
        prompts = [range(n, n + 300) for n in range(31)] + [range(8000)]
        list(engine.run(engine.request(prompt, COSTLY) for prompt in prompts))
    print(f"{card}: the KV cache holds {cache_tokens} tokens, and {gpu.free_bytes(META) / GIB:.2f} GiB stay free.")
    assert cache_tokens > 20_000 and gpu.free_bytes(META) > left_at_start / 2
    assert 40 < len(engine.graphs.captured) <= 64 and engine.graphs.drafter.replays


def test_a_burst_of_prompts_takes_the_fewest_passes(target, monkeypatch):
    engine = Engine(target, eagle3(target), replace(AS_SERVED, max_batch_size=64))
    rows, score = [], target.score
    monkeypatch.setattr(
        target, "score", lambda batch, tokens, *rest: rows.append(tokens.numel()) or score(batch, tokens, *rest)
    )
    requests = [engine.request(range(n, n + 30 + n * 37 % 400), SamplingParams(9, ignore_eos=True)) for n in range(64)]
    for request in requests:
        engine.submit(request)
    while any(request.num_computed_tokens < request.prompt_length for request in requests):
        engine.step()
    assert len(rows) == -(-sum(request.prompt_length for request in requests) // 4096) == 4 and max(rows) <= 4096


class Launches(TorchDispatchMode):
    """Counts the operations that would launch a kernel."""

    num_torch = num_triton = 0

    def add_triton_launch(self, *args, **kwargs):
        self.num_triton += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.num_torch += not op.is_view and "empty" not in str(op) and getattr(out, "is_meta", True)
        return out


def test_top_p_adds_few_launches(target, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def launches(params):
        engine = Engine(target, eagle3(target), EngineConfig(max_batch_size=64))
        for n in range(64):
            engine.submit(engine.request([n, 7], params))
        engine.step()
        engine.step()
        plan = tiny.next_plan(engine)
        with monkeypatch.context() as patch, Launches() as counter:
            for kernel_class in (InterpretedFunction, JITFunction):
                patch.setattr(kernel_class, "run", counter.add_triton_launch)
            patch.setattr(dispatch, "_skip_launches", False)
            engine.runner.step(plan)
        assert counter.num_triton > 4 * target.num_layers
        return counter.num_torch + counter.num_triton

    greedy, top_p = launches(SamplingParams(temperature=0)), launches(SamplingParams(temperature=1, top_p=0.9))
    print(f"A greedy step has {greedy} launches, and one with top-p {top_p}.")
    assert greedy < top_p <= 1.1 * greedy
