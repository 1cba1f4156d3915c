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
DENSE = {
    "heads": {"eagle3": {"head": {"taps": [1, 3, 5], "draft_vocab_size": 200}, "train": SGD}},
    # Each group gets a shard of chats.
    "data": SHARED["data"] | {"chats": 70},
    "train": SHARED["train"] | {"batch_tokens": 384, "feature_cache_gib": 1},
}
KILLED_IN_STEP = 4


@pytest.fixture(scope="module")
def runs(llama_folder, tmp_path_factory):
    """Returns the folder of all the runs, each of which was killed once and resumed, and their output."""
    folder = tmp_path_factory.mktemp("runs")
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    (folder / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    stage_3 = [f"--parallel.deepspeed_config={folder / 'ds.json'}"]

    planned = []

    def plan_alone(name, model, values):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(SHARED | values))
        flags = ["fit", f"--recipe={folder / name}.yaml", f"--target.model={model}"]
        planned.append({"flags": [*flags, f"--output={folder / name}-alone"], "ranks": 1})
        return [*flags, f"--output={folder / name}", "--resume"]

    experts = plan_alone("experts", deepseek.save(tmp_path_factory.mktemp("deepseek")), {"heads": WITH_EXPERTS})
    dense = [*plan_alone("dense", llama_folder, DENSE), "--target.tensor_parallel=2"]
    planned += [
        {"flags": dense, "ranks": 4, "killed_in_step": KILLED_IN_STEP},
        {"flags": dense, "ranks": 4},
        # The third rank holds none of the four experts.
        {
            "flags": [*experts, *stage_3, "--parallel.offload_optimizer=true"],
            "ranks": 3,
            "killed_in_step": KILLED_IN_STEP,
        },
        {"flags": [*experts, *stage_3, "--target.tensor_parallel=2"], "ranks": 2},
    ]
    (folder / "runs.json").write_text(json.dumps(planned))
    with started("-m", "tests.support.forked_fits", folder / "runs.json") as process:
        status, text = process.finish()
    assert status == 0, text
    for run in json.loads((folder / "runs.json").read_text()):
        first, other = (-signal.SIGKILL, 1) if "killed_in_step" in run else (0, 0)
        assert run["ranks"] == 1 or run["statuses"] == [first] + [other] * (run["ranks"] - 1), text
    return folder, text


def held_out_losses(run):
    """Returns each head's last loss, for which the target has answered the held-out prompts."""
    lines = (json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines())
    return {key: value for _, values in lines for key, value in values.items() if key.endswith("val/loss")}


def assert_same_run(found, expected, heads):
    after, wanted = (torch.load(run / "last.ckpt") for run in (found, expected))
    assert after["finished"] and after["step"] > KILLED_IN_STEP and after["data_hash"] == wanted["data_hash"]
    torch.testing.assert_close(after["heads"], wanted["heads"], atol=2e-5, rtol=0)
    torch.testing.assert_close(after["moments"], wanted["moments"], atol=1e-5, rtol=1e-3)
    assert held_out_losses(found) == pytest.approx(held_out_losses(expected), rel=1e-3)
    assert len(held_out_losses(found)) == len(heads)
    for name in heads:
        saved, wanted = (SavedHead.load(run / "heads" / name).head.state_dict() for run in (found, expected))
        torch.testing.assert_close(saved, wanted, atol=2e-5, rtol=2**-7)  # They are rounded to bfloat16.
    assert len(json.loads((found / "results.json").read_text())["heads"]) == len(heads)


def test_two_groups_of_two_are_killed_and_resumed_and_train_as_one_process_does(runs):
    folder, text = runs
    assert text.count("Resuming after step 2") == 2
    assert_same_run(folder / "dense", folder / "dense-alone", DENSE["heads"])
    assert "--tensor-parallel-size 2" in " ".join(text.split())


def test_a_module_with_experts_trains_under_stage_3_and_resumes_on_a_sharded_target(runs):
    folder, text = runs
    assert "target.tensor_parallel was 1 and is now 2" in " ".join(text.split())
    assert_same_run(folder / "experts", folder / "experts-alone", WITH_EXPERTS)
