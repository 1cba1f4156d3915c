"""Every shipped recipe at its real shapes, on tensors without storage."""

import pytest
import torch
from lightning_utilities import apply_to_collection
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoModelForCausalLM

from decode.drafters.head import HeadDrafter
from decode.source import ModelSource
from decode.target import Target
from heads import build_head
from tests import published, tiny
from trainer import objective
from trainer.data.batches import collate
from trainer.data.shards import Sample
from trainer.features import FeatureSource
from trainer.module import HeadModule
from trainer.optimizer import Muon, parameter_groups
from trainer.recipe import SOLE_HEAD
from trainer.recipe_files import SHIPPED, load_lineup

NAMES = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
FOR_ONE_GPU = [name for name in NAMES if name.endswith("8b")]
CUDA = torch.device("cuda")


def source_of(recipe, folder):
    published.CONFIGS[recipe.target.model].save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return ModelSource(folder)


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_loads_by_bare_name_from_any_folder_and_builds_its_heads(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lineup = load_lineup(name)
    assert lineup == load_lineup(f"{name}.yaml") == load_lineup(str(SHIPPED / f"{name}.yaml"))
    spec = source_of(lineup.shared, tmp_path).spec
    for recipe in lineup.recipes.values():
        with torch.device("meta"):
            head = build_head(recipe.head, spec)
        assert HeadDrafter(head, recipe.tree.shape).size == recipe.tree.tokens + 1


def worst_step(name, folder, device, dtype):
    """Runs the recipe's worst batch, and gives the head and the peak bytes."""
    recipe = load_lineup(name).shared
    source, length = source_of(recipe, folder), recipe.data.max_length
    samples = [Sample.of([5] * length, [True] * length)]
    batch = collate([0] * (recipe.train.batch_tokens // length), samples, [recipe.train.anchor_stride])
    with FakeTensorMode(allow_non_fake_inputs=True) as fake, pytest.MonkeyPatch.context() as patch:
        patch.setattr(objective, "chunk_rows", lambda width, _, rows=objective.chunk_rows: rows(width, CUDA))
        # Fake weights cannot be converted, and these are in float32 already.
        patch.setattr(torch.nn.ModuleList, "to", lambda heads, _: heads)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(source.config, dtype=dtype).requires_grad_(False)
            head = build_head(recipe.head, source.spec)
        target = Target(source, model)
        module = HeadModule({SOLE_HEAD: head}, {SOLE_HEAD: recipe}, target, FeatureSource(target, head.taps, 0))
        batch = apply_to_collection(batch, torch.Tensor, lambda tensor: fake.from_tensor(tensor).to(device))
        optimizer, tracker = Muon(parameter_groups(head, recipe.train)), WholeStepTracker()
        for weight in head.parameters():  # as in every step but the first, the optimizer's state is there
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        tracker.track_external(model, head, optimizer)
        with tracker:
            with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
                loss = module.losses(batch)[SOLE_HEAD]
            loss.backward()
            optimizer.step()
    return head, tracker.get_tracker_snapshot("peak")[torch.device(device)]["Total"]


class WholeStepTracker(MemTracker):
    """Without the figures by module, which assume that a module runs once in a step."""

    def __enter__(self):
        super().__enter__()
        self._mod_tracker.__exit__()
        return self


@pytest.mark.parametrize("name", [name for name in NAMES if "smollm" in name and "compare" not in name])
def test_no_tensor_is_left_on_the_host(name, tmp_path):
    head, _ = worst_step(name, tmp_path, "meta", torch.float32)
    assert {weight.grad.device.type for weight in head.parameters()} == {"meta"}


@pytest.mark.parametrize("name", FOR_ONE_GPU)
def test_the_step_fits_the_gpu_that_the_recipe_names(name, tmp_path):
    """Counted on the CPU device, where SDPA keeps no scores, as on CUDA. On meta it does."""
    _, peak = worst_step(name, tmp_path, "cpu", torch.bfloat16)
    print(f"{name} peaks at {peak / 2**30:.1f} GiB")
    assert 16e9 < peak < 0.8 * 80e9
