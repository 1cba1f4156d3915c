"""The first of four ranks that serve Llama-70B with an EAGLE-3 head, on tensors without storage."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig

from decode import SamplingParams
from decode.engine import cuda_graphs
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.model.checkpoint import ModelCheckpoint
from decode.model.sharding.fake_mesh import fake_mesh
from decode.model.target import Target
from spec_kernels import dispatch
from tests.support import tiny
from tests.support.fake_gpu import AS_SERVED, CARDS, COSTLY, GIB, META, FakeGpu, eagle3, without_storage  # noqa: F401
from tests.support.guards import NoCopies, NoValueDependence

pytestmark = pytest.mark.slow

RANKS = 4
LLAMA_70B = {
    **{"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072},
}
WEIGHTS = 70_553_706_496
WHOLE_WEIGHTS = (2 * 128256 + 2 * 80 + 1) * 8192  # the embedding, the output layer and the norms
RANK_BYTES = 2 * (WHOLE_WEIGHTS + (WEIGHTS - WHOLE_WEIGHTS) // RANKS)
NCCL_BUFFERS = 2 * GIB  # a generous guess


@pytest.fixture
def target(without_storage, tmp_path):  # noqa: F811
    LlamaConfig(**LLAMA_70B).save_pretrained(tmp_path)
    with fake_mesh(RANKS) as mesh, dispatch.without_launches("meta"):
        source = ModelCheckpoint(tmp_path, "bfloat16", devices=[META], tokenizer=tiny.tokenizer(), tensor_parallel=mesh)
        with META:
            model = source.build_model()
        assert sum(weight.nbytes for weight in model.parameters()) == RANK_BYTES
        target = Target(source, model)
        target.pack_and_fuse()
        assert target.fused
        yield target


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace:
            self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def test_a_step_has_two_collectives_a_layer_and_no_host_sync(target):
    engine = Engine(target, eagle3(target), EngineConfig(max_batch_size=4, overlap=True))
    for n in range(4):
        engine.submit(engine.request([n, 7], SamplingParams(temperature=1, top_p=0.9, ignore_eos=True)))
    engine.step()
    engine.step()
    plan = tiny.next_plan(engine)
    with Collectives() as collectives, NoCopies(), NoValueDependence():
        engine.runner.step(plan)
    assert collectives.names == ["allreduce_"] * 2 * 80


def test_a_rank_fits_an_80_gb_card_with_its_graphs(target, monkeypatch):
    drafter = eagle3(target)
    gpu = FakeGpu(CARDS["80 GB"] - NCCL_BUFFERS, RANK_BYTES)
    monkeypatch.setattr("decode.kv_cache.cache.free_bytes", gpu.free_bytes)
    monkeypatch.setitem(cuda_graphs.CAPTURES, "meta", lambda device: gpu.capture)
    with gpu:
        engine = Engine(target, drafter, AS_SERVED)
        cache_tokens = engine.cache.pool.capacity * engine.cache.page_size
        prompts = [range(n, n + 300) for n in range(31)] + [range(8000)]
        list(engine.run(engine.request(prompt, COSTLY) for prompt in prompts))
    print(f"The KV cache holds {cache_tokens} tokens, and {gpu.free_bytes(META) / GIB:.2f} GiB stay free.")
    assert {layer.heads for layer in target.kv_layers} == {8 // RANKS}
    assert cache_tokens > 131072 and engine.graphs.target.captured
