"""Tests real DeepSpeed on two CPU ranks, under each launcher."""

import json
import signal
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml

from decode import LLM, HeadDecodingConfig, SamplingParams
from heads.formats.native import SavedHead
from tests.support.chats import CHAT, user, write
from tests.support.processes import TRAINER, free_port, started
from tests.support.stopped_runs import stopped_fit
from tests.support.wandb_file import charts
from trainer.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")]
SGD = {"optimizer": "sgd", "lr": 0.05}  # AdamW and Muon would hide a gradient of the wrong size
DSPARK = {"kind": "dflash", "layers": 1, "block_size": 3, "anchor_predicts": True, "markov_rank": 4, "confidence": True}
HEADS = {
    "sgd": {"train": SGD},
    "muon": {"tree": {"static": True}},
    "block": {"head": DSPARK, "train": SGD | {"anchor_stride": 3}},
}
WITH_FAULT = Path(__file__).parents[2] / "support" / "with_fault.py"


@pytest.fixture(scope="module")
def recipe(recipe_file, tmp_path_factory):
    """Returns the arguments of a run with three shards, and steps of three batches, which two ranks pad to two each."""
    values = {
        "base": recipe_file,
        "target": {"dtype": "float32"},
        "data": {"chats": 140, "max_reply_tokens": 8},
        "train": {"epochs": 1, "accumulate": 3, "max_gradient_norm": 0.5},
        "validation": {"prompts": 3, "timed_prompts": 1},
        "heads": HEADS,
    }
    path = tmp_path_factory.mktemp("recipe") / "ranks.yaml"
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return ["fit", "--recipe", str(path)]


@pytest.fixture(scope="module")
def alone(recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    main.main([*recipe, "--output", str(run)])
    return run


def assert_same_run(found, expected):
    after, wanted = (torch.load(run / "last.ckpt") for run in (found, expected))
    assert after["finished"] and after["data_hash"] == wanted["data_hash"]
    torch.testing.assert_close(after["heads"], wanted["heads"], atol=2e-5, rtol=0)
    torch.testing.assert_close(after["moments"], wanted["moments"], atol=1e-6, rtol=1e-3)
    logged = charts(found)
    wanted = charts(expected)
    for key in wanted:
        if "acceptance" in key or key.endswith("train/loss"):
            assert logged[key] == pytest.approx(wanted[key], rel=1e-4), key
    for name in HEADS:
        saved, wanted = (SavedHead.load(run / "heads" / name) for run in (found, expected))
        torch.testing.assert_close(saved.head.state_dict(), wanted.head.state_dict())
        assert saved.static_paths == wanted.static_paths

    model = saved.head.target.name
    params = SamplingParams(8, ignore_eos=True)
    drafted = LLM(model, speculative_config=HeadDecodingConfig(speculative_model=found / "heads/sgd"))
    assert drafted.generate([5, 6], params).outputs == LLM(model).generate([5, 6], params).outputs


def succeed(*processes):
    with ExitStack() as stack:
        results = [process.finish() for process in [stack.enter_context(process) for process in processes]]
    assert [status for status, _ in results] == [0] * len(results), "\n".join(text for _, text in results)
    return [text for _, text in results]


def test_fit_starts_its_own_ranks_with_stage_2(recipe, alone, tmp_path):
    (text,) = succeed(started(*TRAINER, *recipe, "--output", tmp_path, "--parallel.ranks", 2))
    assert_same_run(tmp_path, alone)
    assert "76/76" in text  # rank 0 wrote two of the three shards
    assert text.count("Acceptance length") == 1 and "warn" not in text.lower()


def test_stage_3_from_a_user_s_json_on_two_torchrun_nodes(recipe, alone, tmp_path):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero, "train_batch_size": "auto"}))
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    flags = ["--output", tmp_path / "run", "--parallel.deepspeed_config", tmp_path / "ds.json"]
    succeed(*(started(*torchrun, f"--node-rank={node}", *TRAINER, *recipe, *flags) for node in range(2)))
    assert_same_run(tmp_path / "run", alone)


def test_stage_1_under_slurm_on_seven_rows_of_which_one_has_no_label(recipe, tmp_path):
    """Rank 1 has no shard to write and no prompt to validate, and in the last step no sample."""
    rows = [{"messages": user(f"Q{n}" * n) + CHAT[1:] * (n != 3)} for n in range(1, 9)]
    recipe = [*recipe, "--data.path", write(tmp_path / "rows.jsonl", rows), "--data.replies=data"]
    recipe += ["--validation.prompts=1", "--data.max_length=48", "--train.batch_tokens=48", "--train.accumulate=5"]
    main.main([*recipe, "--output", str(tmp_path / "alone")])

    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_JOB_NAME": "interactive"}
    job |= {"SLURM_LOCALID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [*TRAINER, *recipe, "--output", tmp_path / "run", "--parallel.zero_stage=1"]
    texts = succeed(*(started(*command, **job, SLURM_PROCID=n, SLURM_NODEID=n) for n in "01"))
    assert_same_run(tmp_path / "run", tmp_path / "alone")
    assert "without a reply dropped: 1" in texts[0] and "in 6 samples" in texts[0] and not texts[1]


def test_a_run_moves_from_one_process_to_two_with_offload_and_back(recipe, alone, tmp_path):
    recipe = [*recipe, "--output", str(tmp_path), "--resume"]
    stopped_fit(recipe, step=2)
    flags = ["--parallel.ranks=2", "--parallel.offload_optimizer=true"]
    with started(WITH_FAULT, *recipe, *flags, FAULT="SIGTERM", FAULT_STEP="5") as process:
        status, text = process.finish()
    assert status == 128 + signal.SIGTERM and "Saved after step 5" in text, text
    assert "parallel.ranks was None and is now 2" in text
    main.main(recipe)
    assert_same_run(tmp_path, alone)


def test_a_value_that_deepspeed_refuses_is_named(recipe, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps({"zero_optimization": {"reduce_bucket_size": "large"}}))
    with started(*TRAINER, *recipe, "--output", tmp_path / "run", "--parallel.deepspeed_config", path) as process:
        status, text = process.finish()
    assert status != 0 and "Traceback" not in text
    assert "DeepSpeed refuses parallel.deepspeed_config" in text and "reduce_bucket_size" in text


def ends_of_two_ranks(recipe, output, **fault):
    """Starts two ranks as Lightning would, and returns the status and the output of each."""
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [WITH_FAULT, *recipe, "--output", output, "--parallel.ranks=2"]
    with ExitStack() as stack:
        ranks = [started(*command, **place, **fault, LOCAL_RANK=n) for n in "01"]
        return [process.finish() for process in list(map(stack.enter_context, ranks))]


def test_an_error_on_one_rank_ends_both_with_that_error(recipe, tmp_path):
    (first, first_text), (second, second_text) = ends_of_two_ranks(recipe, tmp_path, FAULT="error", FAULT_STEP="2")
    assert first == second == 1
    assert first_text.endswith("error: on rank 1: ZeroDivisionError: division by zero\n")
    assert "Traceback" in second_text and "Traceback" not in first_text


def test_a_rank_that_is_killed_while_the_data_is_written_ends_the_other(recipe, tmp_path):
    (first, text), (second, _) = ends_of_two_ranks(recipe, tmp_path, FAULT="SIGKILL", FAULT_STEP="0")
    assert (first, second) == (1, -signal.SIGKILL)
    assert "error: rank 1 has been silent" in text


def test_a_rank_that_fit_started_is_named_with_the_signal_that_killed_it(recipe, tmp_path):
    command = [WITH_FAULT, *recipe, "--output", tmp_path, "--parallel.ranks=2"]
    with started(*command, FAULT="SIGKILL", FAULT_STEP="2") as process:
        status, text = process.finish()
    assert status == 1 and "Traceback" not in text, text
    assert "error: Rank 1 was killed by SIGKILL" in text
