"""The KV cache stays within the limits that are set on the process."""

import resource
from types import SimpleNamespace

import psutil
import pytest

from decode import InputError, KvCacheConfig, SamplingParams
from decode.core import host_memory as host_memory_module
from decode.core.host_memory import host_memory
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine

MIB = 2**20


@pytest.fixture(autouse=True)
def cgroups(tmp_path, monkeypatch):
    """Gives a machine with 64 GiB free, and returns a function that puts the process into made-up cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**36))
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (resource.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(host_memory_module, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory_module, "CGROUP_ROOT", tmp_path)

    def write(memberships, files):
        for name, text in {"own": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


V1 = {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 500, "memory.stat": "rss 400\ntotal_inactive_file 100"}
V2 = {"memory.max": 900, "memory.current": 500, "memory.stat": "anon 400\nactive_file 30\ninactive_file 70"}


@pytest.mark.parametrize(
    ("memberships", "folder", "files"),
    [
        ("0::/", ".", V2),
        ("0::/pod/job", "pod/job", V2),
        ("0::/pod/job", "pod", V2),
        ("0::/", ".", V2 | {"memory.max": "max", "memory.high": 900}),
        ("5:cpu:/other\n4:memory:/job\n0::/", "memory/job", V1),
        ("4:memory:/docker/unseen", "memory", V1),
    ],
)
def test_a_cgroup_leaves_its_limit_less_what_cannot_be_reclaimed(memberships, folder, files, cgroups):
    cgroups(memberships, {f"{folder}/{name}": text for name, text in files.items()})
    assert host_memory().free_bytes == 500


def test_cgroups_without_limits_leave_the_free_ram(cgroups):
    assert host_memory().free_bytes == 2**36
    cgroups("4:memory:/\n0::/", {"memory.max": "max", "memory/memory.limit_in_bytes": 2**63 - 4096})
    assert (host_memory().free_bytes, host_memory().limited_by) == (2**36, None)


def cache_bytes(engine):
    return sum(part.nbytes for store in engine.cache.stores for run in store.runs for part in run)


@pytest.mark.parametrize(("kind", "flag"), [(resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")])
def test_the_cache_shrinks_to_fit_a_ulimit_or_is_refused(kind, flag, llama, monkeypatch):
    usage = SimpleNamespace(vms=900 * MIB, data=600 * MIB)
    used = usage.vms if flag == "-v" else usage.data
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: usage)
    limits = {kind: used + 8 * MIB}
    monkeypatch.setattr(resource, "getrlimit", lambda asked: (limits.get(asked, resource.RLIM_INFINITY),) * 2)
    assert 2 * MIB < cache_bytes(Engine(llama)) <= 4 * MIB
    limits[kind] = used
    with pytest.raises(InputError, match=f"no room for a KV cache.*Raise `ulimit {flag}`"):
        Engine(llama)


def test_a_request_that_the_containers_limit_keeps_out_is_told_so(llama, cgroups):
    cgroups("0::/", {"memory.max": MIB, "memory.current": 0})
    engine = Engine(llama, config=EngineConfig(kv_cache=KvCacheConfig(free_gpu_memory_fraction=0.5)))
    assert cache_bytes(engine) < MIB
    with pytest.raises(InputError, match="container's memory limit"):
        engine.request([5] * 300, SamplingParams(10))
