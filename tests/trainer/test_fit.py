"""Tests `fit` from the command line: what it logs, prints and refuses."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model

from decode import LLM, InputError, SamplingParams
from decode.cli import main as decode_cli
from heads.formats.native import SavedHead
from tests.support import tiny
from tests.support.reply_server import serve
from tests.support.wandb_file import charts
from trainer.cli import main
from trainer.data import prepare
from trainer.data.shards import read_shard
from trainer.training.module import HeadModule


@pytest.fixture(scope="module")
def finished(recipe_file, tmp_path_factory):
    """Runs `fit` as a user would: in its own process, in another folder, and with no W&B login."""
    home = tmp_path_factory.mktemp("home")
    dropped = ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "TRITON_INTERPRET")
    env = {key: value for key, value in os.environ.items() if key not in dropped}
    env.update(NETRC=str(home / "none"), CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", "trainer", "fit", "--recipe", recipe_file, "--train.epochs", "10"]
    result = subprocess.run(command, cwd=home, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return home / "runs/tiny", result


def test_the_chart_shows_the_acceptance_that_bench_measures(finished, llama_folder, tmp_path):
    run, result = finished
    files = ["--questions", str(run / "validation.jsonl"), "--json", str(tmp_path / "out.json")]
    decode_cli.main(
        ["bench", "--model", str(llama_folder), "--drafter", str(run / "head"), *files, "--max-tokens", "16"]
    )
    served = json.loads((tmp_path / "out.json").read_text())["drafters"][0]["acceptance_length"]

    logged = charts(run)
    assert len(logged["val/acceptance_length"]) == 2
    assert max(logged["val/acceptance_length"]) == served > 1
    assert logged["train/loss"][-1] < logged["train/loss"][0]
    assert {
        "val/acceptance_at_depth_3",
        "val/vocabulary_coverage",
        "val/loss",
        "val/ngram_acceptance_length",
        "val/acceptance_to_context_128",
        "val/acceptance_in_held-out",
        "val/tokens_per_second",
        "train/tokens_per_second",
    } <= set(logged)
    shares = [logged[f"train/time_in_{part}"] for part in ("data", "target", "heads")]
    assert all(0 < share < 1 for part in shares for share in part)
    assert min(logged["train/model_flop_use"]) > 0 < min(logged["train/peak_memory_gib"])
    assert f"{served:.3f}" in result.stdout.splitlines()[-2]
    assert f"{served:.3f}" in ModelCard.load(run / "head/README.md").text


def test_the_last_line_is_a_command_that_works(finished, monkeypatch, capsys):
    run, result = finished
    monkeypatch.chdir(run.parent.parent)
    decode_cli.main([*shlex.split(result.stdout.splitlines()[-1])[3:], "--max-tokens", "5"])
    assert "acceptance length" in capsys.readouterr().err


def test_without_a_login_one_line_says_so_and_nothing_warns(finished):
    errors = finished[1].stderr
    assert errors.lower().count("w&b") == 1 and "offline" in errors
    assert "warn" not in errors.lower() and ".py:" not in errors


@pytest.mark.parametrize("mode", [[], ["--dry-run"]], ids=["fit", "dry-run"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Add --resume"),
        (["--output", "new", "--train.warm_start", "runs/tiny", "--head.taps", "[1]"], r"head.taps to \[1, 3, 5\]"),
        (["--resume"], "train.epochs was 10 and is now 2"),
        (["--output", "new", "--data.path", "missing.jsonl"], "no file at missing.jsonl"),
        (["--output", "new", "--head.taps", "[1,9]"], "head.taps includes 9"),
        (["--output", "new", "--target.model", "no/model"], "no model at no/model"),
        (["--output", "new", "--train.warm_start", "runs/none"], "runs/none"),
        (["--output", "runs/tiny/recipe.yaml/new"], "Cannot write in"),
        (["--output", "new", "--target.adapter", "no/adapter"], "no/adapter"),
        (["--output", "new", "--parallel.zero_stage", "1", "--target.dtype", "float64"], "no float64"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(flags, message, mode, finished, recipe_file, monkeypatch):
    monkeypatch.chdir(finished[0].parent.parent)
    monkeypatch.setattr("trainer.run.load_target", lambda *args: pytest.fail("weights were loaded"))
    with pytest.raises(InputError, match=message):
        main.main(["fit", "--recipe", recipe_file, *flags, *mode])


@pytest.mark.parametrize(
    ("flag", "message"), [("--target.gpus=2", "need 2 GPUs, and 0 are visible"), ("--gpu-gib=40", "Add --dry-run")]
)
def test_only_a_dry_run_plans_for_gpus_that_are_not_there(flag, message, recipe_file, tmp_path):
    with pytest.raises(InputError, match=message):
        main.main(["fit", "--recipe", recipe_file, f"--output={tmp_path}", flag])


def test_a_dry_run_leaves_damaged_files_as_they_are(finished, recipe_file, tmp_path, capsys):
    run = shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
    for name in ("results.json", "recipe.yaml"):
        with (run / name).open("a") as file:
            file.write("{")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    main.main(["fit", "--recipe", recipe_file, "--train.epochs=10", f"--output={run}", "--resume", "--dry-run"])
    assert capsys.readouterr().out.endswith("It fits.\n")
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_server_generates_the_replies_also_after_it_was_down(
    recipe_file, llama_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(prepare, "SHARD_CHATS", 4)
    monkeypatch.setattr("trainer.data.generation.remote.PAUSES", (0, 0))
    data = str(tmp_path / "chats.jsonl")
    Path(data).write_text("".join(json.dumps({"prompt": f"Q{n}"}) + "\n" for n in range(24)))

    def fit(name, *flags):
        options = ["--data.path", data, "--data.batch_size", "3", "--target.dtype", "float64", "--resume", *flags]
        main.main(["fit", "--recipe", recipe_file, "--output", str(tmp_path / name), *options])
        return torch.load(tmp_path / name / "last.ckpt")["heads"]

    with serve(tiny.load(llama_folder), failures=[503], down_after=11, together=2) as served:
        with pytest.raises(InputError, match="--resume"):
            fit("remote", "--data.server", served.url)
        kept = sum(len(list(read_shard(path))) for path in tmp_path.glob("remote/data/replies-*"))
        served.down_after = None
        served.replies = 0
        weights = fit("remote", "--data.server", served.url)
    # A retry of the failed run may still arrive.
    assert kept and 20 - kept <= served.replies < 24 - kept and served.peak > 1
    assert "Traceback" not in capsys.readouterr().err
    torch.testing.assert_close(weights, fit("local"), atol=0, rtol=0)


def test_a_head_is_trained_on_the_adapter_that_it_will_serve(recipe_file, llama_folder, tmp_path, caplog, capsys):
    adapter = str(tmp_path / "lora")
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    get_peft_model(tiny.load(llama_folder).source.load_model(), config).save_pretrained(adapter)
    main.main(["fit", "--recipe", recipe_file, "--output", str(tmp_path / "run"), "--target.adapter", adapter])
    command = [*shlex.split(capsys.readouterr().out.splitlines()[-1])[3:], "--max-tokens", "5"]

    (prompts, supervised), *_ = read_shard(next(tmp_path.glob("run/data/replies-*")))
    reply = LLM(llama_folder, adapter=adapter).generate(prompts[~supervised].tolist(), SamplingParams(16))
    assert reply.outputs[0].token_ids == prompts[supervised].tolist()
    decode_cli.main(command)
    assert "other weights" not in caplog.text
    decode_cli.main([word for word in command if word not in ("--adapter", adapter)])
    assert "other weights" in caplog.text


def test_a_warm_start_on_other_data_begins_with_the_same_vocabulary_and_weights(
    finished, recipe_file, tmp_path, monkeypatch
):
    first = {}
    step = HeadModule.training_step

    def spy(self, *args):
        if not first:
            first.update({name: value.clone() for name, value in self.heads[""].state_dict().items()})
        return step(self, *args)

    monkeypatch.setattr(HeadModule, "training_step", spy)
    options = ["--train.warm_start", str(finished[0] / "head"), "--seed", "1", "--output", str(tmp_path)]
    main.main(["fit", "--recipe", recipe_file, *options])
    earlier = SavedHead.load(finished[0]).head.state_dict()
    torch.testing.assert_close(first, earlier, atol=0, rtol=0, check_dtype=False)
    assert torch.equal(SavedHead.load(tmp_path).head.d2t, earlier["d2t"])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fit_learns_on_a_gpu(recipe_file, tmp_path, kernel_device):
    main.main(["fit", "--recipe", recipe_file, "--train.epochs=10", "--parallel.ranks=1", f"--output={tmp_path}"])
    logged = [json.loads(line)[1] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    losses = [values["train/loss"] for values in logged if "train/loss" in values]
    assert losses[-1] < losses[0]
