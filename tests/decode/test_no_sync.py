"""A step reads nothing back from the device and has fixed shapes, so that it can be captured as a graph."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from decode import SamplingParams
from decode.engine import Engine
from tests import tiny
from tests.decode.test_lossless import DRAFTERS, HeadDrafter, MergedDrafter, NGramDrafter, TreeShape

DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
COPIES = {"tolist", "cpu", "numpy", "item", "__bool__", "__int__", "__index__", "tensor", "new_tensor"}


class NoValueDependence(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name.startswith("index_put") or name == "index":
            assert not any(index is not None and index.dtype == torch.bool for index in args[1]), f"sync: {op}"
        else:
            assert name != "is_nonzero" and not DEPENDS_ON_VALUES & set(op.tags), f"sync: {op}"
        return op(*args, **(kwargs or {}))


class NoCopies(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in COPIES, f"sync: {name}"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 5, "top_p": 0.9}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", ["plain", "head chain", "head tree", "head and ngram"])
def test_step_has_no_host_sync(name, options, llama, twins_only):
    merged = MergedDrafter([HeadDrafter(tiny.head(llama), TreeShape(3, 2, 6)), NGramDrafter(4, 2)])
    engine = Engine(llama, DRAFTERS[name](llama, None) if name in DRAFTERS else merged)
    run = engine.run(engine.request(prompt, SamplingParams(**options)) for prompt in tiny.PROMPTS)
    next(run)
    batch = tiny.next_batch(engine)
    with NoCopies(), NoValueDependence():
        _, verdict = engine.runner.step(batch)
    assert verdict.lengths.min() >= 1


@pytest.mark.parametrize(
    "sync", [torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: bool(x.sum()), lambda x: x.max().item()]
)
def test_the_guard_catches(sync):
    with pytest.raises(AssertionError, match="sync"), torch.inference_mode(), NoCopies(), NoValueDependence():
        sync(torch.ones(3))
