import pytest
import torch

from trainer.optimizer import Muon, orthogonalise


@pytest.mark.parametrize("orthogonal", [False, True])
@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_steps_equal_those_of_torch(shape, orthogonal):
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    reference = torch.optim.AdamW([theirs], 0.1, (0.9, 0.95), weight_decay=0)
    if orthogonal:
        reference = torch.optim.Muon([theirs], 0.1, 0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizer = Muon([{"params": [ours], "orthogonal": orthogonal, "lr": 0.1, "betas": (0.9, 0.95)}])
    for gradient in torch.randn(4, *shape):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        optimizer.step()
        reference.step()
    # torch orthogonalises in bf16.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-3 if orthogonal else 1e-6)


def test_a_stack_of_experts_is_orthogonalised_one_by_one():
    torch.manual_seed(0)
    experts = torch.randn(3, 24, 8).double() * torch.tensor([1, 10, 100])[:, None, None]
    torch.testing.assert_close(orthogonalise(experts), torch.stack(list(map(orthogonalise, experts))))
