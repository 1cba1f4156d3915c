"""Tests the optimizer against torch's own."""

import pytest
import torch

from trainer.distributed.collectives import Ranks
from trainer.training.optimizer import Muon, orthogonalise, orthogonalise_strips


@pytest.mark.parametrize("rule", ["adamw", "muon", "sgd"])
@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_steps_equal_those_of_torch(shape, rule):
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    reference = {
        "adamw": torch.optim.AdamW([theirs], 0.1, (0.9, 0.95), weight_decay=0),
        "muon": torch.optim.Muon([theirs], 0.1, 0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        "sgd": torch.optim.SGD([theirs], 0.1 * (1 - 0.9), momentum=0.9),  # ours keeps a mean, and torch a sum
    }[rule]
    group = {"params": [ours], "rule": rule, "lr": 0.1, "momentum": 0.9, "head": "", "key": "w", "shape": ours.shape}
    optimizer = Muon([group], Ranks(), torch.float32, lambda _: None)
    optimizer.gradient_scales = {"": 0.5}
    for gradient in torch.randn(4, *shape):
        ours.grad = 2 * gradient
        theirs.grad = gradient.clone()
        optimizer.step()
        reference.step()
    # torch orthogonalises in bf16.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-3 if rule == "muon" else 1e-6)


def test_a_stack_of_experts_is_orthogonalised_one_by_one():
    torch.manual_seed(0)
    experts = torch.randn(3, 24, 8).double() * torch.tensor([1, 10, 100])[:, None, None]
    one_by_one = [orthogonalise(expert, torch.float64) for expert in experts]
    torch.testing.assert_close(orthogonalise(experts, torch.float64), torch.stack(one_by_one))


def test_strips_are_cut_from_the_shorter_side_and_orthogonalised_one_by_one():
    torch.manual_seed(0)
    matrix = torch.randn(40, 12).double()
    one_by_one = [orthogonalise(strip, torch.float64) for strip in matrix.split(4, dim=1)]
    torch.testing.assert_close(orthogonalise_strips(matrix, torch.float64, max_rows=5), torch.cat(one_by_one, dim=1))
