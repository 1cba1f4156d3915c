"""The 8B recipe's training step at its real shapes, on tensors without storage."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoModelForCausalLM, LlamaConfig

from decode.source import ModelSource
from decode.target import Target
from heads import build_head
from tests import tiny
from trainer.cli import load_recipe
from trainer.data.batches import collate
from trainer.data.shards import Sample
from trainer.features import FeatureSource
from trainer.module import HeadModule
from trainer.optimizer import Muon

LLAMA_8B = LlamaConfig(
    vocab_size=128256,
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    rope_parameters={
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)


@pytest.fixture
def step(tmp_path):
    """Runs the recipe's worst batch, and gives the head and the peak bytes."""
    LLAMA_8B.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    recipe, source = load_recipe("eagle3_llama8b.yaml", []), ModelSource(tmp_path)
    length = recipe.data.max_length
    batch = collate([0] * (recipe.train.batch_tokens // length), [Sample.of([5] * length, [True] * length)])

    def run(device, dtype):
        with FakeTensorMode(allow_non_fake_inputs=True) as fake:
            with torch.device(device):
                model = AutoModelForCausalLM.from_config(LLAMA_8B, dtype=dtype).requires_grad_(False)
                head = build_head(recipe.head, source.spec)
            target = Target(source, model)
            module = HeadModule(head, target, FeatureSource(target, head.taps, 0), recipe.train)
            tensors = {k: fake.from_tensor(v).to(device) for k, v in vars(batch).items() if torch.is_tensor(v)}
            optimizer = Muon([{"params": [w], "orthogonal": w.ndim == 2} for w in head.parameters()], 1e-3)
            tracker = WholeStepTracker()
            tracker.track_external(model, head, optimizer)
            with tracker:
                for _ in range(2):  # the second step has the optimizer's state beside it
                    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
                        loss = module.loss(replace(batch, **tensors))
                    loss.backward()
                    optimizer.step()
        return head, tracker.get_tracker_snapshot("peak")[torch.device(device)]["Total"]

    return run


class WholeStepTracker(MemTracker):
    """Without the figures by module, which assume that a module runs once in a step."""

    def _pre_fw_hook(self, *args):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


def test_no_tensor_is_left_on_the_host(step):
    head, _ = step("meta", torch.float32)
    assert {weight.grad.device.type for weight in head.parameters() if weight.requires_grad} == {"meta"}


def test_the_step_fits_the_gpu_that_the_recipe_names(step):
    """Counted on the CPU device, where SDPA keeps no scores, as on CUDA. On meta it does."""
    _, peak = step("cpu", torch.bfloat16)
    print(f"peak: {peak / 2**30:.1f} GiB")
    assert 16e9 < peak < 0.8 * 80e9
