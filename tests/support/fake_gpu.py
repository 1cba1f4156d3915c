"""Lets an engine for a full-size model run on tensors without storage, and counts the memory that it would take."""

import pytest
import torch

from decode import SamplingParams
from decode.core.staging import AsyncCopy
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.engine.config import EngineConfig
from decode.engine.draft_size.cost_model import PassCost
from heads import build_head
from heads.models.eagle3 import Eagle3Config
from trainer.dry_run.fake_step import Allocations

META = torch.device("meta")
GIB = 2**30
CARDS = {"24 GB": 22 * GIB, "40 GB": 39.4 * GIB, "80 GB": 79.1 * GIB}  # what an L4, an A100 and an H100 let torch have
CUDA_CONTEXT = 0.7 * GIB
AS_SERVED = EngineConfig(adaptive_draft=True)
COSTLY = SamplingParams(6, 1.0, top_p=0.9, repetition_penalty=1.2, logit_bias={5: 1}, logprobs=20, ignore_eos=True)


@pytest.fixture
def without_storage(monkeypatch, reference_only):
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
