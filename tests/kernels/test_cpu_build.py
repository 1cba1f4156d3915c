"""Tests the cache of compiled C kernels."""

import pytest
import torch

from spec_kernels import cpu_build

pytestmark = pytest.mark.skipif(not cpu_build.library(), reason="no C compiler with OpenMP")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu_build, "SOURCES", tmp_path)
    monkeypatch.setattr(cpu_build, "ARGUMENTS", {})
    (tmp_path / "only.c").write_text("int answer(void) { return 42; }")
    return tmp_path / "headstart"


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"\x80"])
def test_a_damaged_library_is_built_again(damage, cache):
    cpu_build.library.__wrapped__()
    (path,) = cache.iterdir()
    damaged = damage(path.read_bytes())
    path.unlink()  # This process has mapped the whole one.
    path.write_bytes(damaged)
    assert cpu_build.library.__wrapped__().answer() == 42
    (path,) = cache.iterdir()
    assert path.read_bytes() != damaged


def test_a_build_removes_the_folders_of_killed_builds_only(cache):
    with cpu_build._build_folder(cache):
        (running,) = cache.iterdir()
        cpu_build.library.__wrapped__()
        assert running.exists()
    (library,) = cache.iterdir()
    library.unlink()
    running.mkdir()
    cpu_build.library.__wrapped__()
    assert [path.suffix for path in cache.iterdir()] == [".so"]


@pytest.mark.parametrize("is_contended", [False, True])
def test_torch_gets_one_thread_only_inside_a_contended_block(is_contended, monkeypatch):
    monkeypatch.setattr(cpu_build.library(), "is_faster_alone", lambda: is_contended)
    torch.set_num_threads(2)
    try:
        with cpu_build.one_thread_if_contended():
            assert torch.get_num_threads() == (1 if is_contended else 2)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
