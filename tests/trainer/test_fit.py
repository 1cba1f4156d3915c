import json
import os
import shlex
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard

from decode import InputError
from decode import cli as decode_cli
from heads.saved import SavedHead
from tests.trainer.test_data import CHAT, write
from tests.trainer.wandb_file import charts
from trainer import cli
from trainer.module import HeadModule
from trainer.tracking import logged_in


@pytest.fixture(scope="module")
def finished(recipe_file, tmp_path_factory):
    """A run as a user starts it: in a process of its own, in another folder, with no W&B login."""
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
        "val/acceptance_to_context_128",
        "val/acceptance_in_held-out",
        "val/tokens_per_second",
        "train/tokens_per_second",
    } <= set(logged)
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


def test_a_login_is_found_in_netrc(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", "https://wandb.example")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for host, expected in [("other.example", False), ("wandb.example", True)]:
        (tmp_path / "netrc").write_text(f"machine {host} login user password x")
        assert logged_in() == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Add --resume"),
        (["--output", "new", "--train.warm_start", "runs/tiny", "--head.taps", "[1]"], r"head.taps to \[1, 3, 5\]"),
        (["--resume"], "train.epochs was 10 and is now 2"),
        (["--output", "new", "--data.path", "missing.jsonl"], "no file at missing.jsonl"),
        (["--output", "new", "--head.taps", "[1,9]"], "head.taps includes 9"),
        (["--output", "new", "--target.model", "no/model"], "no model at no/model"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(flags, message, finished, recipe_file, monkeypatch):
    monkeypatch.chdir(finished[0].parent.parent)
    monkeypatch.setattr("trainer.fit.load_target", lambda *args: pytest.fail("weights were loaded"))
    with pytest.raises(InputError, match=message):
        cli.main(["fit", "--recipe", recipe_file, *flags])


def test_an_interrupted_run_resumes_to_the_weights_of_an_unbroken_one(recipe_file, tmp_path, monkeypatch, capsys):
    rows = [{"messages": [{"role": "user", "content": f"Q{n}"}, *CHAT[1:], *CHAT]} for n in range(24)]
    data = ["--data.path", write(tmp_path / "chats.jsonl", rows), "--target.dtype", "float64"]

    def fit(name):
        options = ["--output", str(tmp_path / name), "--train.accumulate", "2", "--resume"]
        cli.main(["fit", "--recipe", recipe_file, *data, *options])
        return torch.load(tmp_path / name / "last.ckpt")["state_dict"], capsys.readouterr().out.split(", and")[0]

    expected, step = fit("unbroken"), HeadModule.training_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            HeadModule, "training_step", lambda self, batch, _: step(self, batch) + 0 / (self.global_step - 5)
        )
        fit("broken")
    write(tmp_path / "chats.jsonl", rows[1:])
    with pytest.raises(InputError, match="data has changed"):
        fit("broken")
    write(tmp_path / "chats.jsonl", rows)
    for _ in ("resumed", "already finished"):
        weights, last_words = fit("broken")
        torch.testing.assert_close(weights, expected[0], atol=0, rtol=0)
        assert last_words == expected[1]
    assert all(name.startswith("heads.0.") for name in weights)


def test_a_warm_start_on_other_data_begins_with_the_same_vocabulary_and_weights(
    finished, recipe_file, tmp_path, monkeypatch
):
    first, step = {}, HeadModule.training_step

    def spy(self, *args):
        first.update(first or {name: value.clone() for name, value in self.heads[0].state_dict().items()})
        return step(self, *args)

    monkeypatch.setattr(HeadModule, "training_step", spy)
    options = ["--train.warm_start", str(finished[0] / "head"), "--seed", "1", "--output", str(tmp_path)]
    cli.main(["fit", "--recipe", recipe_file, *options])
    earlier = SavedHead.load(finished[0]).head.state_dict()
    torch.testing.assert_close(first, earlier, atol=0, rtol=0, check_dtype=False)
    assert torch.equal(SavedHead.load(tmp_path).head.d2t, earlier["d2t"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fit_learns_on_a_gpu(recipe_file, tmp_path, kernel_device):
    cli.main(["fit", "--recipe", recipe_file, "--train.epochs", "10", "--output", str(tmp_path)])
    losses = charts(tmp_path)["train/loss"]
    assert losses[-1] < losses[0]
