"""Tests, on real CPU ranks, that sharding the target and the heads' large layers changes only the rounding."""

import json
import signal
from importlib.util import find_spec

import pytest
import torch
import yaml

from heads.formats.native import SavedHead
from tests.support import deepseek
from tests.support.processes import started
from trainer.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")]
SGD = {"optimizer": "sgd", "lr": 0.05}  # AdamW and Muon would hide a gradient of the wrong size
NATIVE = {"kind": "mtp", "native": True}
SHARED = {
    "target": {"dtype": "float32"},
    "tree": {"depth": 2, "top_k": 1, "tokens": 2},
    "data": {"chats": 14, "max_length": 48, "max_prompt_tokens": 6, "max_reply_tokens": 8},
    "train": {"epochs": 2, "batch_tokens": 96, "accumulate": 2, "depth": 2, "checkpoint_steps": 2},
    "validation": {"prompts": 3, "max_tokens": 8, "times": 1, "timed_prompts": 1},
}
WITH_EXPERTS = {
    "sgd": {"head": NATIVE, "train": SGD},
    "muon": {"head": NATIVE, "train": {"lr": 1e-3}},
}
KILLED_IN_STEP = 4


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Returns the folder of all the runs, each of which was killed once and resumed, and their output."""
    folder = tmp_path_factory.mktemp("runs")
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    (folder / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    stage_3 = [f"--parallel.deepspeed_config={folder / 'ds.json'}"]

    def fit_alone(name, model, values):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(SHARED | values))
        flags = ["fit", f"--recipe={folder / name}.yaml", f"--target.model={model}"]
        main.main([*flags, f"--output={folder / name}-alone"])
        return [*flags, f"--output={folder / name}", "--resume"]

    experts = fit_alone("experts", deepseek.save(tmp_path_factory.mktemp("deepseek")), {"heads": WITH_EXPERTS})
    planned = [
        # The third rank holds none of the four experts.
        {"flags": [*experts, *stage_3], "ranks": 3, "killed_in_step": KILLED_IN_STEP},
        {"flags": [*experts, *stage_3, "--parallel.offload_optimizer=true"], "ranks": 2},
    ]
    (folder / "runs.json").write_text(json.dumps(planned))
    with started("-m", "tests.support.forked_fits", folder / "runs.json") as process:
        status, text = process.finish()
    assert status == 0, text
    for run in json.loads((folder / "runs.json").read_text()):
        first, other = (-signal.SIGKILL, 1) if "killed_in_step" in run else (0, 0)
        assert run["statuses"] == [first] + [other] * (run["ranks"] - 1), text
    return folder, text


def assert_same_run(found, expected, heads):
    after, wanted = (torch.load(run / "last.ckpt") for run in (found, expected))
    assert after["finished"] and after["step"] > KILLED_IN_STEP and after["data_hash"] == wanted["data_hash"]
    torch.testing.assert_close(after["heads"], wanted["heads"], atol=2e-5, rtol=0)
    torch.testing.assert_close(after["moments"], wanted["moments"], atol=1e-5, rtol=1e-3)
    for name in heads:
        assert after["curves"][name][-1][1] == wanted["curves"][name][-1][1]
        saved = SavedHead.load(found / "heads" / name).head.state_dict()
        for key, weight in after["heads"][name].items():
            assert torch.equal(saved[key].bfloat16(), weight.bfloat16()), key
    assert len(json.loads((found / "results.json").read_text())["heads"]) == len(heads)


def test_a_module_with_experts_trains_under_stage_3_as_in_one_process(runs):
    folder, text = runs
    assert "Resuming after step 2" in text
    assert_same_run(folder / "experts", folder / "experts-alone", WITH_EXPERTS)
