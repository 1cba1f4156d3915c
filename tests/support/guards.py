"""Holds guards that fail a test when weights load or a step waits for the device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if a model's weights are loaded."""
    monkeypatch.setattr(
        "decode.model.checkpoint.ModelCheckpoint.load_model", lambda *a, **k: pytest.fail("weights were loaded")
    )


DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
COPIES = {"tolist", "cpu", "numpy", "item", "__bool__", "__int__", "__index__", "tensor", "new_tensor"}


class NoValueDependence(TorchDispatchMode):
    """Fails on an operation whose output shape or host result depends on a tensor's values."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name.startswith("index_put") or name == "index":
            assert not any(index is not None and index.dtype == torch.bool for index in args[1]), f"sync: {op}"
        else:
            assert name != "is_nonzero" and not DEPENDS_ON_VALUES & set(op.tags), f"sync: {op}"
        return op(*args, **(kwargs or {}))


class NoCopies(TorchFunctionMode):
    """Fails on a copy between host and device. On a CPU these calls never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in COPIES, f"sync: {name}"
        return function(*args, **(kwargs or {}))
