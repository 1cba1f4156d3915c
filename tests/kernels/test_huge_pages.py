"""Tensors that share an arena are real, zeroed and apart."""

import torch
from torch._subclasses import FakeTensorMode

from spec_kernels import huge_pages


def test_an_allocation_on_fake_tensors_leaves_the_next_ones_real():
    with FakeTensorMode(allow_non_fake_inputs=True):
        huge_pages.zeros((256, 256), torch.float32)
    first, second = (huge_pages.zeros((256, 256), torch.bfloat16) for _ in range(2))
    first.fill_(1)
    assert type(second) is torch.Tensor and not second.any()
