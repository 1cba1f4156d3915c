"""Tests ZeRO-3's layers in one process. `test_large_models.py` runs them on several ranks."""

import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts

from tests.support import learning, tiny
from trainer.distributed import sharded_layers
from trainer.distributed.collectives import Ranks
from trainer.distributed.sharded_layers import ShardedExperts
from trainer.distributed.zero_config import LayerSharding
from trainer.dry_run.fake_step import Allocations, SimulatedRanks

EXPERTS = 64
WIDTH = 32


@pytest.fixture
def experts(monkeypatch):
    monkeypatch.setattr(sharded_layers, "PART_ELEMENTS", 4 * WIDTH**2)
    config = DeepseekV3Config(hidden_size=WIDTH, moe_intermediate_size=WIDTH, n_routed_experts=EXPERTS)
    config._experts_implementation = "eager"
    torch.manual_seed(0)
    made = DeepseekV3Experts(config)
    for stack in made.parameters():
        torch.nn.init.normal_(stack, std=0.2)
    return made


def twice(layer, chosen):
    """Runs experts on their own output, as a head's depths do, and then the backward pass."""
    states = torch.linspace(-1, 1, len(chosen) * WIDTH).view(-1, WIDTH)
    shares = torch.linspace(0.2, 1, chosen.numel()).view_as(chosen)
    outputs = layer(layer(states, chosen, shares), chosen, shares)
    outputs.square().sum().backward()
    return outputs


def test_sharded_experts_give_the_outputs_and_gradients_of_transformers_own(experts):
    chosen = torch.tensor([[0, 63], [5, 0], [62, 5]])
    sharded = ShardedExperts(experts, Ranks(), None)
    torch.testing.assert_close(twice(sharded, chosen), twice(experts, chosen))
    for name, stack in experts.named_parameters():
        torch.testing.assert_close(sharded.sharded[name].gradient, stack.grad.flatten())


def test_a_pass_holds_only_a_part_and_moves_the_same_bytes_whichever_experts_are_chosen(experts):
    whole_bytes = sum(stack.nbytes for stack in experts.parameters())
    for chosen in (torch.tensor([[0, 1]]), torch.arange(EXPERTS)[::8].view(-1, 2)):
        ranks = SimulatedRanks(count=8)
        sharded = ShardedExperts(experts, ranks, None)
        with Allocations() as allocations:
            twice(sharded, chosen)
        assert allocations.peak < whole_bytes / 8
        assert ranks.moved_bytes == 2 * 3 * whole_bytes  # Each depth gathers twice and reduces once.


@pytest.mark.parametrize("kind", ["eagle3", "hydra"])
def test_a_head_in_mixed_precision_with_checkpointing_gets_the_same_gradient(kind, llama_folder):
    target = tiny.load(llama_folder, "float32")
    batch = learning.own_replies(target)
    plain = learning.module_for(target, {"kind": kind}, checkpoint_activations=True)
    sharded = learning.module_for(target, {"kind": kind}, checkpoint_activations=True)
    sharded.load_state_dict(plain.state_dict())
    sharded.shard_large_layers(Ranks(), LayerSharding(min_elements=0, offloads=False))
    for module in (plain, sharded):
        module.objectives[0].mixed = True
        module.losses(batch).sum().backward()
    ((name, weights),) = sharded.sharded.items()
    assert weights
    for key, weight in weights.items():
        expected = plain.heads[name].get_parameter(key).grad.flatten()
        assert (weight.gradient - expected).norm() <= 0.02 * expected.norm(), key
