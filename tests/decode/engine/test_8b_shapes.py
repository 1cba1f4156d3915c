"""The engine that `serve` builds for an 8B model and an EAGLE-3 head, on tensors without storage."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from decode import SamplingParams
from decode.core.staging import AsyncCopy
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.engine import cuda_graphs
from decode.engine.config import EngineConfig
from decode.engine.draft_size.cost_model import PassCost
from decode.engine.engine import Engine
from decode.eval.selftest.decoding import RandomCheckpoint
from decode.eval.selftest.model_sizes import MODELS
from decode.model.target import Target
from heads import build_head
from heads.models.eagle3 import Eagle3Config
from spec_kernels import dispatch
from tests.support import tiny
from trainer.dry_run.fake_step import Allocations

pytestmark = pytest.mark.slow

META = torch.device("meta")
GIB = 2**30
CARDS = {"24 GB": 22 * GIB, "40 GB": 39.4 * GIB, "80 GB": 79.1 * GIB}  # what an L4, an A100 and an H100 let torch have
WEIGHT_BYTES = 2 * 8_030_261_248
CUDA_CONTEXT = 0.7 * GIB
AS_SERVED = EngineConfig(adaptive_draft=True)
COSTLY = SamplingParams(6, 1.0, top_p=0.9, repetition_penalty=1.2, logit_bias={5: 1}, logprobs=20, ignore_eos=True)


@pytest.fixture
def target(monkeypatch, reference_only):
    """A step's results read back as 1, a valid token, count and logit. A draft reads back as 0, which is a root."""
    pytest.importorskip("triton")
    end = AsyncCopy.end
    monkeypatch.setattr(
        AsyncCopy, "end", lambda self, *results: end(self, *(torch.ones(x.shape, dtype=x.dtype) for x in results))
    )
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda x: tolist(torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x)
    )
    monkeypatch.setattr(PassCost, "of", lambda target: PassCost([1, 512], [1, 1.2]))  # This asks for the most drafts.
    monkeypatch.setattr("decode.kv_cache.cache.free_bytes", lambda device: 40 * GIB)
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


def eagle3(target):
    with META:
        return HeadDrafter(build_head(Eagle3Config(draft_vocab_size=32000), target.source.spec), TreeShape())


class FakeGpu(Allocations):
    """Keeps the most that eager work has used, as torch's allocator does, and apart from it a pool for the graphs."""

    def __init__(self, capacity, weight_bytes):
        super().__init__()
        self.room = capacity - CUDA_CONTEXT - weight_bytes
        self.pool = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = super().__torch_dispatch__(op, types, args, kwargs)
        assert self.free_bytes(META) > 0
        return out

    def free_bytes(self, device):
        return self.room - self.peak - self.pool

    def capture(self, function):
        self.peak = self.now  # A capture empties torch's cache.
        outputs = function()
        self.pool = max(self.pool, self.peak - self.now)
        self.peak = self.now
        return lambda: None, outputs


@pytest.mark.parametrize("card", CARDS)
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
