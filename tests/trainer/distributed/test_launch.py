"""Tests what is decided, and what is refused, before any rank starts."""

import json
import os

import pytest
import torch

from decode import InputError
from trainer.config.loader import load_multi_head_config
from trainer.distributed.launch import Cluster

TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "x",
    "WORLD_SIZE": "16",
    "LOCAL_WORLD_SIZE": "8",
    "GROUP_RANK": "1",
    "LOCAL_RANK": "3",
}
SRUN = {
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_NNODES": "2",
    "SLURM_NTASKS_PER_NODE": "8",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "3",
}
# `srun -n 16 -N 2 -m cyclic` within `salloc -N 4`.
IN_SALLOC = {
    "SLURM_JOB_NAME": "interactive",
    "SLURM_NNODES": "4",
    "SLURM_NODELIST": "node[1-4]",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2)",
    "SLURM_STEP_NODELIST": "node[3-4]",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "3",
    "SLURM_PROCID": "7",
}


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr("decode.core.hardware.default_device", lambda: torch.device("cuda"))

    def make(*flags, gpus=8, at_prompt=False, **variables):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(os, "isatty", lambda _: at_prompt)
        monkeypatch.setattr(os, "environ", os.environ | variables)
        return Cluster(load_multi_head_config("eagle3_llama8b", flags).shared)

    return make


@pytest.mark.parametrize(
    ("flags", "options", "rank", "count", "devices", "stage"),
    [
        ([], {"gpus": 1}, 0, 1, [0], None),
        ([], {}, 0, 8, [0], 2),
        (["--parallel.ranks=1"], {}, 0, 1, [0], None),
        (["--parallel.offload_optimizer=true"], {"gpus": 1}, 0, 1, [0], 2),
        (["--target.gpus=4"], {"WORLD_SIZE": "2", "LOCAL_RANK": "1"}, 1, 2, [1, 3, 5, 7], 2),
        (["--parallel.zero_stage=3"], TORCHRUN, 11, 16, [3], 3),
        (["--target.tensor_parallel=4"], {"gpus": 6}, 0, 4, [0], 2),
        (["--target.tensor_parallel=16"], TORCHRUN, 11, 16, [3], 2),
        ([], SRUN, 11, 16, [3], 2),
        ([], {"SLURM_NTASKS": "1"}, 0, 8, [0], 2),
        ([], {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, 0, 8, [0], 2),  # a batch script without srun
        ([], IN_SALLOC, 11, 16, [3], 2),
        ([], IN_SALLOC | {"at_prompt": True}, 0, 8, [0], 2),
    ],
)
def test_ranks_devices_and_stage(flags, options, rank, count, devices, stage, cluster):
    made = cluster(*flags, **options)
    assert (made.rank, made.count, [device.index for device in made.devices]) == (rank, count, devices)
    assert (made.zero and made.zero["zero_optimization"]["stage"]) == stage


@pytest.mark.parametrize("job_name", ["interactive", "fit"])
def test_lightning_sees_srun_s_step_also_without_ntasks_per_node(job_name, cluster):
    environment = cluster(**IN_SALLOC | {"SLURM_JOB_NAME": job_name}).environment
    environment.validate_settings(num_devices=8, num_nodes=2)
    assert (environment.global_rank(), environment.world_size()) == (11, 16)
    assert environment.resolve_root_node_address(os.environ["SLURM_NODELIST"]) == "node3"


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        (["--parallel.ranks=4", "--target.gpus=4"], {}, "need 16 GPUs, and 8 are visible"),
        (["--target.tensor_parallel=16"], {}, "the run has 8 ranks. Start a multiple of 16"),
        (["--target.tensor_parallel=2", "--target.gpus=2"], {}, "Set one of them to 1"),
        (["--parallel.ranks=2"], TORCHRUN, "the launcher started 8"),
        ([], SRUN | {"gpus": 1}, "let each task see all GPUs"),
        ([], IN_SALLOC | {"SLURM_STEP_TASKS_PER_NODE": "9,7"}, "unevenly .* --ntasks-per-node"),
        ([], SRUN | {"SLURM_STEP_NUM_TASKS": "15"}, "unevenly .* --ntasks-per-node"),
        ([], {"WORLD_SIZE": "16"}, "torchrun or srun"),
        (["--parallel.deepspeed_config=missing.json"], {}, "Cannot read missing.json"),
    ],
)
def test_a_wrong_start_is_refused(flags, options, message, cluster):
    with pytest.raises(InputError, match=message):
        cluster(*flags, **options)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "not a DeepSpeed configuration"),
        ({"optimizer": {"type": "AdamW"}}, "set train.optimizer"),
        ({"bf16": {"enabled": True}}, "set target.dtype"),
        ({"gradient_accumulation_steps": 4}, "set train.accumulate"),
        ({"zero_optimization": {"stage": 0}}, "Choose 1, 2 or 3"),
        ({"zero_optimization": {"stage": 3}}, "zero_stage is 2"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "NVMe"),
    ],
)
def test_a_json_that_conflicts_with_the_recipe_is_refused(config, message, cluster, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        cluster(f"--parallel.deepspeed_config={path}", "--parallel.zero_stage=2")


def test_a_json_s_own_settings_reach_deepspeed(cluster, tmp_path):
    config = {"bf16": {"enabled": "auto"}, "zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 5}}
    path = tmp_path / "ds.json"
    path.write_text(json.dumps(config))
    zero = cluster(f"--parallel.deepspeed_config={path}").zero
    assert "bf16" not in zero and config["zero_optimization"].items() <= zero["zero_optimization"].items()
