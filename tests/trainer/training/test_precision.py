"""Tests when training uses mixed precision."""

import pytest
import torch

from trainer.training.precision import mixes_precision


@pytest.mark.parametrize(
    ("device", "dtype", "instructions", "mixed"),
    [
        ("cpu", "auto", "avx512_bf16", True),
        ("cpu", "auto", "amx_bf16", True),
        ("cpu", "auto", "avx2", False),
        ("cpu", "float32", "avx512_bf16", False),
        ("cpu", "bfloat16", "avx2", True),
        ("cuda", "float32", "avx512_bf16", False),
        ("cuda", "auto", "avx2", True),
    ],
)
def test_a_head_trains_in_bf16_beside_a_half_target_or_on_a_cpu_built_for_it(
    device, dtype, instructions, mixed, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False, instructions: True})
    assert mixes_precision(dtype, torch.device(device)) is mixed


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_gpu_without_bf16_trains_in_float32(has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert mixes_precision("auto", torch.device("cuda")) is has_bf16
