import pytest


@pytest.fixture
def weights_stay(monkeypatch):
    """Accelerate's hooks place the weights once more, which fails for numbered CPUs and for fake tensors."""
    monkeypatch.setattr("accelerate.hooks.set_module_tensor_to_device", lambda *args, **kwargs: None)
