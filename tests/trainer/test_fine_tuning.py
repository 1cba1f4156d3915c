"""Tests that a warm start or an extended run says what it gained, and never ends with a worse head."""

import hashlib
import json
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from safetensors.torch import load_file, save_file

import trainer
from decode import InputError
from decode.eval.acceptance import Gain
from heads.formats.convert import convert_head
from heads.formats.native import SavedHead
from tests.support import tiny
from tests.support.chats import write
from tests.support.stopped_runs import stopped_fit
from tests.support.wandb_file import summary
from trainer.cli import main
from trainer.config.loader import load_multi_head_config
from trainer.data.shards import read_shard
from trainer.reporting.gain import verdict
from trainer.run_dir import RunDir
from trainer.training.optimizer import Muon
from trainer.training.rounds import Learnt, Round

WEIGHTS = "head/model.safetensors"
FLAGS = [
    *("--target.model=model", "--data.path=chats.jsonl", "--resume", "--loss.kl=0", "--loss.ce=1"),
    *("--head.taps=[1,3,5]", "--validation.prompts=6", "--validation.timed_prompts=1"),
]


def save_model_without_attention(folder):
    """Saves a target that gives every prompt the same reply, so that a head learns in a few steps."""
    path = tiny.save_model(folder) / "model.safetensors"
    tensors = {name: tensor * ("o_proj" not in name) for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


def write_chats(folder, count):
    write(folder / "chats.jsonl", [{"prompt": f"Q{number}"} for number in range(count)])


@pytest.fixture(scope="module")
def arguments(recipe_file):
    return lambda output, *flags: ["fit", f"--recipe={recipe_file}", f"--output={output}", *FLAGS, *flags]


@pytest.fixture(scope="module")
def trained(arguments, tmp_path_factory):
    """Returns a folder with some chats, and a finished run on them that has much left to learn."""
    folder = tmp_path_factory.mktemp("trained")
    save_model_without_attention(folder / "model")
    write_chats(folder, 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("trainer.reporting.logger.is_installed", lambda _: False)
        main.main(arguments("run", "--head.draft_vocab_size=12"))
    return folder


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def quickly(monkeypatch):
    """Leaves out W&B and the report's pictures."""
    monkeypatch.setattr("trainer.reporting.logger.is_installed", lambda _: False)
    monkeypatch.setattr("trainer.reporting.html_report._plot", lambda *_: "")


@pytest.fixture
def extend(arguments, quickly):
    return lambda *flags, output="run": arguments(output, "--head.draft_vocab_size=12", *flags)


@pytest.fixture
def unlearns(monkeypatch):
    monkeypatch.setattr(Muon, "_update", lambda _, weight, *__: weight.normal_())


@pytest.fixture
def parent(folder):
    """Saves the trained head without the replies' two most frequent tokens."""
    saved = SavedHead.load("run")
    sample, *_ = read_shard(next(folder.glob("run/data/replies-*")))
    frequent = sample.tokens[sample.supervised].bincount().topk(2).indices
    kept = saved.head.token_ids[~torch.isin(saved.head.token_ids, frequent)]
    saved.head = convert_head(saved.head, {"draft_vocab_size": len(kept)}, kept, scale=1)
    saved.training["recordings"] = ["traffic"]
    saved.save(folder / "parent/head")
    return folder / "parent"


def row_of(run):
    return json.loads((run / "results.json").read_text())["heads"][0]


def test_a_new_head_has_no_before(trained):
    assert 0 not in RunDir(trained / "run").read_curves()["val/acceptance_length"]
    assert "gain" not in row_of(trained / "run")
    assert "Parent" not in (trained / "run/head/README.md").read_text()


def test_a_warm_start_gains_with_more_tokens_and_says_so_everywhere(arguments, folder, parent, capsys):
    main.main(arguments("new", "--train.warm_start=parent/head", "--head.draft_vocab_size=250", "--train.epochs=4"))
    printed = capsys.readouterr()
    gain = Gain(**row_of(folder / "new")["gain"])
    assert gain.after == row_of(folder / "new")["acceptance_length"]
    assert gain.is_clear and "Training improved the head" in printed.out and "Use the head with" in printed.out

    old_ids, new_ids = (SavedHead.load(name).head.token_ids for name in ("parent", "new"))
    assert len(new_ids) == 250 and torch.isin(old_ids, new_ids).all()
    curves = RunDir(folder / "new").read_curves()
    coverage = curves["val/vocabulary_coverage"]
    assert curves["val/acceptance_length"][0] == gain.before and coverage[0] < 0.9 and coverage[max(coverage)] == 1
    assert "covers only" not in printed.err

    card, report = ((folder / "new" / name).read_text() for name in ("head/README.md", "report.html"))
    for text in (card, report):
        assert all(figure in text for figure in (f"{gain.before:.3f}", f"{coverage[max(coverage)]:.1%}"))
    assert "{:+.3f} to {:+.3f}".format(*gain.interval) in report and f"{coverage[0]:.1%}" in report
    digest = hashlib.sha256((parent / WEIGHTS).read_bytes()).hexdigest()
    assert f"parent/head\n    SHA-256 of its weights: {digest}" in card
    assert "weights may reveal" in card  # Only its parent learnt from a recording.
    logged = summary(folder / "new")
    assert [logged[f"gain/{key}"] for key in ("before", "interval_low", "is_clear")] == [
        gain.before,
        gain.interval[0],
        True,
    ]


def test_a_warm_start_that_gets_worse_keeps_its_parent(arguments, folder, parent, quickly, unlearns, capsys):
    command = arguments("new", "--train.warm_start=parent/head", "--head.draft_vocab_size=11")
    stopped_fit(command, step=2)
    assert re.search(r"covers only \d+\.\d% .* --head.draft_vocab_size 1024", capsys.readouterr().err)
    main.main(command)
    assert (folder / "new" / WEIGHTS).read_bytes() == (parent / WEIGHTS).read_bytes()
    assert "did not improve them" in (folder / "new/head/README.md").read_text()
    printed = capsys.readouterr().out
    assert "the starting head, unchanged" in printed and "Use the head with" not in printed
    row = row_of(folder / "new")
    assert row["gain"]["after"] < row["gain"]["before"] == row["acceptance_length"]


def test_a_users_own_trainer_keeps_the_parent_too(recipe_file, folder, unlearns):
    keys = {"target.model": "model", "data.path": "chats.jsonl", "train.warm_start": "run", "head.draft_vocab_size": 12}
    module = trainer.prepare(recipe_file, "own", keys)
    L.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False).fit(module)
    assert (folder / "own" / WEIGHTS).read_bytes() == (folder / "run" / WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        (Gain(2.0, 2.4, [0.1, 0.6]), "improved the head"),
        (Gain(2.0, 2.1, [-0.1, 0.3]), "no clear gain"),
        (Gain(2.0, 3.0, None), "no clear gain"),
        (Gain(2.0, 2.0, [0.0, 0.0]), "did not improve"),
        (Gain(2.4, 2.0, [-0.6, -0.1]), "made the head worse"),
    ],
)
def test_only_a_clear_gain_is_called_one(gain, words):
    assert words in verdict(gain)


def test_more_epochs_get_a_schedule_of_their_own_and_resume_exactly(extend, folder):
    run = folder / "run"
    checkpoint = torch.load(run / "last.ckpt")
    first_step = checkpoint["step"]
    # These two keys are all that a checkpoint of the first release lacks here.
    torch.save({key: checkpoint[key] for key in checkpoint.keys() - {"round", "baselines"}}, run / "last.ckpt")
    stopped = shutil.copytree(run, folder / "stopped")
    before = row_of(run)["acceptance_length"]

    main.main(extend("--train.epochs=5"))
    gain = row_of(run)["gain"]
    assert gain["before"] == before < gain["after"] == SavedHead.load(run).training["acceptance_length"]
    rates = RunDir(run).read_curves()["train/share_of_peak_lr"]
    assert list(rates) == list(range(1, max(rates) + 1)) and max(rates) == pytest.approx(2.5 * first_step, rel=0.2)
    assert rates[first_step + 2] == 1 and rates[max(rates)] < 0.5

    stopped_fit(extend("--train.epochs=5", output="stopped"), step=first_step + 2)
    assert not (stopped / "results.json").exists()
    main.main(extend("--train.epochs=5", output="stopped"))
    assert (stopped / WEIGHTS).read_bytes() == (run / WEIGHTS).read_bytes()
    assert row_of(stopped)["gain"] == gain


def test_more_rows_keep_the_held_out_prompts_and_the_best_head(extend, folder, unlearns, monkeypatch, capsys):
    run = folder / "run"
    kept = {name: (run / name).read_bytes() for name in (WEIGHTS, "head/config.json", "validation.jsonl")}
    results = (run / "results.json").read_bytes()
    write_chats(folder, 26)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("trainer.run.Fit._train", lambda *_: 1 / 0)
        main.main(extend())
    assert (run / "results.json").read_bytes() == results

    capsys.readouterr()
    main.main(extend())
    printed = capsys.readouterr()
    assert "in 20 samples" in printed.err and "Use the head with" not in printed.out
    assert {name: (run / name).read_bytes() for name in kept} == kept
    assert row_of(run)["gain"]["before"] == json.loads(results)["heads"][0]["acceptance_length"]

    monkeypatch.setattr("trainer.run.load_target", lambda *_: pytest.fail("The run was extended again."))
    main.main(extend())
    (folder / "chats.jsonl").unlink()
    main.main(extend())


def test_rows_that_give_no_new_sample_train_nothing(extend, folder, capsys):
    checkpoint = (folder / "run/last.ckpt").read_bytes()
    with (folder / "chats.jsonl").open("a") as file:
        file.write("\n")
    main.main(extend())
    assert "nothing more to train on" in capsys.readouterr().err
    assert (folder / "run/last.ckpt").read_bytes() == checkpoint


@pytest.mark.parametrize(("epochs", "passes"), [(3, [1, 3, 1]), (5, [2, 5, 2])])
def test_each_sample_gets_its_epochs_and_an_old_one_at_least_one_more(epochs, passes, recipe_file):
    recipe = load_multi_head_config(recipe_file, [f"--train.epochs={epochs}"]).shared
    samples = SimpleNamespace(hash="new", checksums=[7, 8, 9], lengths=[90] * 3, labels=[9] * 3)
    steps = Round({}, 4, Learnt(3, "", "old", torch.tensor([9, 7, 5]))).plan(samples, recipe)
    assert not any(steps[:4]) and all(steps[4:])
    assert Counter(index for step in steps for batch in step for index in batch) == dict(enumerate(passes))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train.epochs=1"], "train.epochs was 2 and is now 1.*To extend a run"),
        (["--train.epochs=3", "--train.lr=0.5"], r"recipe: train.lr was 0.01 and is now 0.5\."),
        (["--data.rows=30"], "data.rows was None and is now 30"),
    ],
)
def test_an_extension_may_change_nothing_else(flags, message, extend, folder):
    with pytest.raises(InputError, match=message):
        main.main(extend(*flags))


@pytest.mark.parametrize(
    ("change", "message"), [({"finished": False}, "let it finish"), ({"data_hash": "a b"}, "target has changed")]
)
def test_a_run_that_has_not_finished_or_had_another_target_is_not_extended(change, message, extend, folder):
    torch.save(torch.load("run/last.ckpt") | change, "run/last.ckpt")
    with pytest.raises(InputError, match=message):
        main.main(extend("--train.epochs=3"))
