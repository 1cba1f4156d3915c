"""Tests every shipped recipe at its real shapes, on tensors without storage, and the dry run's report."""

import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from decode import InputError
from decode.core.host_memory import HostMemory
from decode.drafters.head.drafter import HeadDrafter
from heads import build_head
from tests.support.chats import user, write
from trainer.cli import main
from trainer.config.loader import load_multi_head_config
from trainer.config.recipe_layers import EARLIER_RELEASES, SHIPPED
from trainer.dry_run import memory
from trainer.dry_run.fake_step import Allocations, estimate_memory
from trainer.dry_run.known_targets import shapes_of, with_known_shapes

NAMES = sorted(path.stem for path in SHIPPED.glob("*.yaml"))


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_loads_by_bare_name_from_any_folder_and_builds_its_heads(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    multi_head = load_multi_head_config(name)
    assert multi_head == load_multi_head_config(f"{name}.yaml") == load_multi_head_config(str(SHIPPED / f"{name}.yaml"))
    spec = shapes_of(multi_head.shared.target.model, "auto").spec
    for recipe in multi_head.recipes.values():
        with torch.device("meta"):
            head = build_head(with_known_shapes(recipe.head), spec)
        assert HeadDrafter(head, recipe.tree.shape).size == recipe.tree.tokens + 1


def test_no_head_leaves_a_tensor_on_the_host():
    multi_head = load_multi_head_config("compare_smollm135m", ["--target.dtype=float32"])
    module = estimate_memory(
        multi_head, shapes_of(multi_head.shared.target.model, "float32"), on_gpu=True, device="meta"
    ).module
    assert {weight.grad.device.type for weight in module.parameters()} == {"meta"}


@pytest.fixture
def dry_run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "decode.model.checkpoint.ModelCheckpoint.load_model", lambda *_, **__: pytest.fail("weights were loaded")
    )
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 2**40}))

    def run(*flags, error=None):
        with pytest.raises(InputError, match=error) if error else nullcontext():
            main.main(["fit", "--dry-run", "--recipe", *flags])
        assert not list(tmp_path.iterdir())
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", [name for name in NAMES if re.search(r"(llama|qwen3_|qwen3_5_|oss_)\d+b$", name)])
def test_a_recipe_fits_the_gpu_that_it_names(name, dry_run):
    size = re.search(r"(\d+) GB", (SHIPPED / f"{name}.yaml").read_text())[1]
    assert dry_run(name, "--gpu-gib", size).endswith("It fits.\n")


def test_deepseek_s_full_size_module_fits_two_nodes_that_gather_a_part_at_a_time(dry_run):
    text = dry_run("mtp_deepseek_671b", "--gpu-gib=131")
    assert "671,026.4 M in the target, 11,610.1 M in the head" in text
    assert "16 ranks on 2 nodes, 16 to a target" in text
    assert "2.7  heads" in text and "2.7  gradients" in text and "5.4  optimizer" in text  # a sixteenth of each
    assert "hours  moving the head's weights" in text and text.endswith("It fits.\n")


def test_a_plan_whose_ranks_do_not_make_whole_groups_is_refused(dry_run):
    dry_run("eagle3_llama70b", "--parallel.ranks=3", "--nodes=2", error="has 6 ranks. Start a multiple of 4")


def test_a_shard_that_would_cut_a_block_of_scales_is_refused(dry_run):
    dry_run(
        "mtp_deepseek_671b", "--target.tensor_parallel=32", error="128 of its 18432 .* share a scale.* parts of 576"
    )


def test_a_bucket_size_that_is_no_number_is_refused(dry_run, recipe_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("deepspeed") / "ds.json"
    path.write_text('{"zero_optimization": {"reduce_bucket_size": "large"}}')
    dry_run(recipe_file, f"--parallel.deepspeed_config={path}", "--gpu-gib=80", error="reduce_bucket_size is 'large'")


@pytest.mark.parametrize("release", EARLIER_RELEASES)
def test_the_70b_recipe_still_spreads_its_layers_for_a_run_or_a_flag_of_an_earlier_release(release):
    for flags, its_release in (([], release), (["--target.gpus=4"], None)):
        target = load_multi_head_config("eagle3_llama70b", flags, its_release).shared.target
        assert (target.gpus, target.tensor_parallel) == (4, 1)


def test_the_hours_come_from_the_lengths_in_local_data(dry_run, recipe_file, tmp_path_factory):
    rows = [{"messages": user(f"{number:040}")} for number in range(30)]
    text = dry_run(recipe_file, "--data.path", write(tmp_path_factory.mktemp("data") / "rows.jsonl", rows))
    assert "for 30 samples of 59 prompt and 11 reply tokens, as measured in the data" in text
    assert "hours  generating replies" in text and "hours  training" in text and "generating prompts" not in text


def test_the_phases_of_a_timed_run_add_up_to_its_minutes(dry_run):
    text = dry_run("smollm1_7b", "--head.layers=2", "--minutes=600", "--gpu-gib=80")
    assert sum(map(float, re.findall(r"([\d.]+) hours", text))) == pytest.approx(10, abs=0.02)


def test_a_timed_run_takes_all_of_a_plain_text(dry_run, recipe_file, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("data") / "rows.jsonl", [{"text": f"Line {n} of a text."} for n in range(900)])
    text = dry_run(recipe_file, f"--data.path={path}", "--minutes=1e-5", "--train.feature_cache_gib=1e-4", error="disk")
    assert "for 900 samples" in text and "generating replies" not in text


def test_the_disk_has_to_hold_the_second_turns_of_invented_tasks(dry_run):
    flags = [
        "--data.chats=8000",
        "--data.max_length=4096",
        "--train.batch_tokens=4096",
        "--gpu-gib=80",
        "--train.feature_cache_gib=16",
    ]
    assert "may exceed train.feature_cache_gib" in dry_run("eagle3_smollm135m", *flags, error="not fit on disk")


def test_the_figures_are_those_of_the_published_model(dry_run):
    text = dry_run("eagle3_llama8b", "--parallel.ranks=8", "--train.feature_cache_gib=100", error="not fit on disk")
    assert "8,030.3 M in the target, 424.7 M in the head" in text
    assert "15.0  target" in text and "0.5  optimizer" in text
    assert "1.50e+10 in the target" in text  # twice its 7.0e9 weights, and attention
    assert "hidden states 6250.0" in text and "Set it to 6251, or to 0" in text  # 32 KiB a token


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["eagle3_llama8b", "--gpu-gib=28"], "--train.checkpoint_activations true"),
        (["eagle3_llama70b", "--target.gpus=1"], "--target.tensor_parallel 4"),
    ],
)
def test_what_it_says_to_change_makes_the_run_fit(flags, remedy, dry_run):
    advice = dry_run(*flags, error="will not fit in memory").partition("It will not fit")[2].splitlines()[1]
    assert remedy in advice
    assert dry_run(*flags, *advice.split()).endswith("It fits.\n")


@pytest.mark.parametrize(
    ("limit", "expected_gib"), [(None, 32), ("its container's memory limit", 4), ("`ulimit -v`", 8)]
)
def test_two_cpu_ranks_share_the_ram_or_a_container_but_not_a_ulimit(limit, expected_gib, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * memory.GIB))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=memory.GIB))
    monkeypatch.setattr(memory, "host_memory", lambda: HostMemory(7 * memory.GIB, limit))
    assert memory.cpu_capacity(ranks=2) == (expected_gib * memory.GIB, limit)


def test_a_cpu_run_that_exceeds_the_memory_limit_is_refused(dry_run, recipe_file, monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: HostMemory(0, "`ulimit -v`"))
    assert "limited by `ulimit -v`" in dry_run(recipe_file, error="will not fit in memory")


def test_allocations_count_a_storage_once_while_it_lives():
    outside = torch.empty(1000)
    with Allocations() as allocations:
        kept = (outside[:100] + 1).view(10, 10)
        for _ in range(3):
            torch.empty(50).add_(1)
    assert (allocations.now, allocations.peak) == (kept.nbytes, 600)
