"""Provides fake GPUs, and several CPU devices, for tests of a target's placement."""

from contextlib import contextmanager

import pytest
import torch
from accelerate import dispatch_model
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM

from decode.model.checkpoint import ModelCheckpoint
from decode.model.device_map import device_map
from decode.model.layers.linear import pack_linears
from decode.model.target import Target

# To accelerate these are three devices, between which it copies.
CPUS = [torch.device("cpu", index) for index in range(3)]
# Without a CUDA build, a fake CUDA tensor cannot be indexed.
FAKES = [torch.device("meta", index) for index in range(3)]


@pytest.fixture
def on_fake_gpus(llama_folder, monkeypatch, weights_stay):
    """Fake tensors fail, as real ones do, on an operation that mixes devices."""
    monkeypatch.setattr("decode.kv_cache.cache.free_bytes", lambda device: 2**20)
    with placed_on_fake_gpus(llama_folder) as target:
        yield target


@contextmanager
def placed_on_fake_gpus(folder):
    source = ModelCheckpoint(folder, "float32", devices=FAKES)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = AutoModelForCausalLM.from_config(source.config).eval().requires_grad_(False)
        places = device_map(model, source.num_layers, FAKES)
        for name, device in places.items():
            for module in model.get_submodule(name).modules():
                module._parameters |= {key: x.to(device) for key, x in module.named_parameters(recurse=False)}
                module._buffers |= {key: x.to(device) for key, x in module.named_buffers(recurse=False)}
        target = Target(source, dispatch_model(model, places))
        pack_linears(model)
        yield target
