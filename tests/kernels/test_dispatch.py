"""Tests the switches that choose kernels and skip their launches."""

import pytest

from spec_kernels import dispatch


def test_backend_restores_the_triton_devices_after_an_error():
    before = set(dispatch.TRITON_DEVICES)
    with pytest.raises(KeyError), dispatch.backend("triton", "cpu"):
        with dispatch.backend("c", "cpu"):
            assert not dispatch.TRITON_DEVICES
        assert sorted(dispatch.TRITON_DEVICES) == ["cpu"]
        raise KeyError
    assert before == dispatch.TRITON_DEVICES


def test_launches_are_skipped_only_inside_without_launches():
    pytest.importorskip("triton")
    launches = []
    grid = (1,)
    kernel = {grid: launches.append}
    with dispatch.without_launches("meta"):
        assert sorted(dispatch.TRITON_DEVICES) == ["meta"]
        dispatch.launch_triton(kernel, grid, "inside")
    dispatch.launch_triton(kernel, grid, "after")
    assert launches == ["after"]
