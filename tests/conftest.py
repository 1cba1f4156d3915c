"""Keeps every test offline and on the CPU by default, and holds the fixtures that all folders share."""

import os
from random import Random
from types import SimpleNamespace

import pytest
import torch

# Both must be set before the libraries that read them are imported.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from hypothesis import HealthCheck, settings

from decode.core import hardware
from decode.engine import cuda_graphs
from spec_kernels import cpu_build, dispatch
from tests.support import tiny
from tests.support.devices import on_fake_gpus  # noqa: F401
from tests.support.guards import no_weights  # noqa: F401
from tests.support.tape import Tape

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    max_examples=60,
    database=None,
)
settings.load_profile("seeded")
# Tiny models gain nothing from threads, and lose much when the machine is busy.
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    """Marks the tests whose fixtures use the GPU where there is one."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if {"kernel_device", "graph_device"} & set(item.fixturenames) or params.get("any_device") == "triton":
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session", autouse=True)
def models_on_the_cpu():
    """Loads models on the CPU, where exact equality is tested in float64. Kernel tests ask for `kernel_device`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "default_device", lambda: torch.device("cpu"))
        yield


@pytest.fixture(scope="session", autouse=True)
def small_bandwidth_buffer():
    """Shrinks the buffer with which each `bench` measures memory bandwidth, since no test needs the true figure."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "BANDWIDTH_TEST_BYTES", 2**22)
        yield


@pytest.fixture(autouse=True)
def repeatable_seeds():
    """Gives requests without a seed the same seeds in every run. Otherwise one in hundreds would end at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("decode.core.request.secrets", SimpleNamespace(randbits=Random(0).getrandbits))
        yield


@pytest.fixture
def kernel_device(monkeypatch):
    """Runs the Triton kernels: on a GPU where there is one, and else in the interpreter."""
    pytest.importorskip("triton")
    found = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    monkeypatch.setattr(dispatch, "TRITON_DEVICES", {found.type})
    monkeypatch.setattr(hardware, "default_device", lambda: found)
    return found


@pytest.fixture
def reference_only(monkeypatch):
    """Runs the torch operations that a GPU would: no C kernel bypasses them, and no code reads a tensor's values."""
    monkeypatch.setattr(cpu_build, "library", lambda: None)
    monkeypatch.setattr(dispatch, "READABLE_DEVICES", set())


@pytest.fixture
def graph_device(monkeypatch, reference_only):
    """Captures steps: as CUDA graphs where there is a GPU, and else on a tape of torch's operations."""
    found = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    monkeypatch.setattr(hardware, "default_device", lambda: found)
    monkeypatch.setitem(cuda_graphs.CAPTURES, "cpu", lambda device: Tape.capture)
    return found


@pytest.fixture(params=["reference", "c", "triton"])
def any_device(request):
    """Runs a test with each of an operation's three implementations, and returns the device to use."""
    if request.param == "triton":
        return request.getfixturevalue("kernel_device")
    if request.param == "reference":
        request.getfixturevalue("reference_only")
    return torch.device("cpu")


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama(llama_folder):
    return tiny.load(llama_folder)


@pytest.fixture(scope="session")
def head_folder(llama, tmp_path_factory):
    return tiny.save_head(tmp_path_factory.mktemp("head"), llama)


@pytest.fixture(scope="session", autouse=True)
def own_caches(tmp_path_factory):
    """Points the caches of datasets and wandb at temporary folders."""
    for name in ("HF_DATASETS_CACHE", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))
