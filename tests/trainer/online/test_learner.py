"""Tests the learner on a tiny model's recorded replies."""

import errno
import json
import shutil
import signal
from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
import yaml

from decode import SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from heads.formats.native import SavedHead
from spec_common.errors import InputError
from spec_common.recording import RecordedRequest, RecordedTarget, Recording, RecordingWriter
from tests.support import tiny
from trainer.online import folder as folder_module
from trainer.online import learner as learner_module
from trainer.online.command import learn, open_learner
from trainer.online.hidden_state_memory import HiddenStateMemory
from trainer.online.judge import Judge
from trainer.online.pool import ServedRequest
from trainer.reporting import logger

FIRST_TOKEN = 200
LATER_TOKEN = 250
SMALL = {"learn.held_out": 8, "learn.passes": 4, "learn.average_steps": 2, "train.lr": 0.01}
SMALL |= {"train.batch_tokens": 88, "data.max_length": 64}
SMALL |= {"loss.ce": 1, "loss.kl": 0}  # A random model's distribution is almost flat, and teaches little.
NEW_HEAD = {"head.head_dim": 32, "head.intermediate_size": 64, "head.draft_vocab_size": 40}


def rows_of(requests):
    return [
        RecordedRequest(each.tokens, each.prompt_length, each.params.temperature or 0.0, each.seed) for each in requests
    ]


def prompts(count):
    return [[10 + number // 8, 10 + number % 8, 5] for number in range(count)]


def repeating(token):
    """Makes a reply that is quick to learn: a random model's own is all but noise."""
    return SamplingParams(8, logit_bias={token: 100})


@pytest.fixture(scope="module")
def rows(llama):
    return rows_of(tiny.decode(llama, None, prompts(48), repeating(FIRST_TOKEN)))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Ends a round without waiting for a lull, and starts no W&B service."""
    monkeypatch.setattr(learner_module, "LULL_SECONDS", 0)
    monkeypatch.setattr(logger, "is_installed", lambda name: False)


class Bench:
    """Holds a recording, and opens learners on it."""

    def __init__(self, folder, target):
        self.recording = folder / "recording"
        self.run = folder / "run"
        spec = target.source.spec
        self.target = RecordedTarget(spec.name, spec.tokenizer_hash, spec.vocab_size, target.weights_hash)

    def record(self, rows):
        with RecordingWriter(self.recording, self.target, 2**20) as writer:
            for row in rows:
                writer.append(row)

    def open(self, keys, recipe=None):
        overrides = [f"--{key}={value}" for key, value in (SMALL | keys).items()]
        return open_learner(Recording(self.recording), self.run, recipe, overrides)

    def learn(self, keys, recipe=None):
        with self.open(keys, recipe) as learner:
            finish(learner)
        return learner

    @property
    def published(self):
        return sorted(self.run.glob("published/[0-9]*"))


def finish(learner):
    while learner.work():
        pass


@pytest.fixture
def bench(tmp_path, llama):
    return Bench(tmp_path, llama)


def live_length(target, saved, token):
    drafter = HeadDrafter(saved.head, TreeShape(**saved.tree))
    return tiny.acceptance(tiny.decode(target, drafter, [[90, 91, 92]], repeating(token))).length


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_the_judge_counts_the_steps_of_live_decoding(llama, head_folder, temperature):
    head = SavedHead.load(head_folder).head
    tree = TreeShape(3, 40, 60)
    params = SamplingParams(16, temperature, seed=5, ignore_eos=True)
    live = tiny.decode(llama, HeadDrafter(head, tree), prompts(6), params)
    served = [ServedRequest.of(row, 64) for row in rows_of(live)]
    steps = Judge(served, HiddenStateMemory(llama, head.taps, max_bytes=0)).steps(head, tree)
    for index, request in enumerate(live):
        emitted = [step.emitted for step in steps if step.prompt == index]
        assert sorted(emitted) == sorted(request.acceptance.steps.elements())
    assert tiny.acceptance(live).length > 1


def test_it_learns_from_no_head_and_then_follows_a_shift_to_a_token_that_it_lacks(bench, llama, rows):
    bench.record(rows[:24])
    with bench.open(NEW_HEAD) as learner:
        finish(learner)
        first = SavedHead.load(bench.run)
        assert LATER_TOKEN not in first.head.token_ids
        bench.record(rows_of(tiny.decode(llama, None, prompts(64)[24:], repeating(LATER_TOKEN))))
        finish(learner)
    start, last = SavedHead.load(bench.run / "start"), SavedHead.load(bench.run)
    assert (bench.run / "head").resolve() == bench.published[-1]
    assert live_length(llama, first, FIRST_TOKEN) > live_length(llama, start, FIRST_TOKEN)
    assert live_length(llama, first, LATER_TOKEN) == 1
    assert min(live_length(llama, last, token) for token in (FIRST_TOKEN, LATER_TOKEN)) > 2
    card, _, recipe = (bench.run / "head" / "README.md").read_text().partition("## Recipe")
    assert "64 requests" in card and "weights may reveal" in card
    recipe = yaml.safe_load(recipe)
    assert (recipe["learn"]["passes"], recipe["data"], recipe.get("validation")) == (4, {"max_length": 64}, None)
    charted = [json.loads(line)[1] for line in (bench.run / "metrics.jsonl").read_text().splitlines()]
    assert len(charted) == learner.rounds
    assert sum(values["learn/published"] for values in charted) == int(bench.published[-1].name)
    assert bench.run.stat().st_mode & 0o077 == 0


def test_a_ruinous_learning_rate_publishes_nothing(bench, rows, tmp_path, capsys):
    bench.record(rows[:32])
    bench.learn(NEW_HEAD)
    good = shutil.copytree(bench.run / "head", tmp_path / "good")
    shutil.rmtree(bench.run)
    assert bench.learn({"train.warm_start": good, "train.lr": 1e30}).rounds >= 3
    assert not bench.published
    assert "lower train.lr" in " ".join(capsys.readouterr().err.split())


def test_a_learner_that_is_killed_in_a_round_ends_with_the_same_weights(bench, rows, tmp_path, llama):
    whole = Bench(tmp_path / "whole", llama)
    for each in (bench, whole):
        each.record(rows[:28])
    expected = whole.learn(NEW_HEAD)
    with bench.open(NEW_HEAD) as killed:
        while killed.rounds < 1 or len(killed.round_losses) < 2:
            killed.work()
    for shard in bench.recording.glob("rows-*"):
        shard.unlink()  # The checkpoint has the requests.
    resumed = bench.learn(NEW_HEAD)
    assert resumed.steps == expected.steps
    torch.testing.assert_close(resumed.student.average.state_dict(), expected.student.average.state_dict())


def test_with_a_damaged_checkpoint_it_goes_on_from_the_published_head(bench, rows):
    bench.record(rows[:24])
    bench.learn(NEW_HEAD)
    (bench.run / "learner.ckpt").write_bytes(b"damaged")
    with bench.open(NEW_HEAD) as learner:
        published = SavedHead.load(bench.run).head.state_dict()
        torch.testing.assert_close(learner.student.head.state_dict(), published, check_dtype=False)


def test_a_full_disk_publishes_nothing_torn_and_learning_goes_on(bench, rows, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    bench.record(rows[:24])
    with bench.open(NEW_HEAD) as learner:
        with monkeypatch.context() as patch:
            patch.setattr("trainer.reporting.head_folder.model_card", full)
            patch.setattr(folder_module, "write_checkpoint", full)
            finish(learner)
        assert not bench.published
        bench.record(rows[24:32])
        finish(learner)
    assert SavedHead.load(bench.run).training["served"]["requests"] == 32


def test_it_follows_a_recording_that_is_begun_again_and_says_what_is_too_long(bench, rows, capsys):
    bench.record(rows[:5])
    with bench.open(NEW_HEAD) as learner:
        finish(learner)
        shutil.rmtree(bench.recording)
        assert not learner.work()
        bench.record([rows[5], RecordedRequest([7] * 90, 80)])
        finish(learner)
    assert len(learner.pool.held_out) == 6
    assert "1 of 7 requests were skipped" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["medusa", "dflash", "hydra"])
def test_a_warm_start_of_any_kind_brings_its_own_settings(bench, rows, llama, tmp_path, kind):
    tree = asdict(TreeShape(2, 2, 5))
    SavedHead(tiny.head(llama, kind=kind), llama.weights_hash, tree).save(tmp_path / kind)
    bench.record(rows[:18])
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("base: base/learn.yaml\nlearn: {recent: 5}")
    learner = bench.learn({"train.warm_start": tmp_path / kind, "learn.passes": 1}, str(recipe))
    assert learner.config.recent == 5
    assert learner.rounds
    assert (learner.student.head.config.kind, asdict(learner.recipe.tree.shape)) == (kind, tree)


def test_a_recipe_for_fit_works_and_what_it_leaves_unused_is_named(bench, rows, recipe_file, capsys):
    bench.record(rows[:1])
    assert bench.learn({}, recipe_file).recipe.head.taps == [1, 3, 5]
    assert "recipe: data, validation, train.epochs, train.checkpoint_steps." in " ".join(
        capsys.readouterr().err.split()
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train.epochs": 3}, "no use for train.epochs"),
        ({"learn.pases": 3}, "learn.pases.* is not a key"),
        ({"learn.old_share": 2}, "learn.old_share"),
    ],
)
def test_bad_keys_are_refused(bench, keys, message):
    bench.record([])
    with pytest.raises(InputError, match=message):
        bench.learn(keys)


def test_it_refuses_another_model_another_start_and_the_folder_of_a_fit(bench, llama, head_folder, tmp_path):
    bench.record([])
    with pytest.raises(InputError, match="other weights"):
        bench.learn({"target.model": tiny.save_model(tmp_path / "other", seed=3)})
    bench.learn({"train.warm_start": head_folder})
    bench.learn({"train.warm_start": head_folder})
    other = tmp_path / "other_head"
    SavedHead(tiny.head(llama, scramble=False), llama.weights_hash, asdict(TreeShape(3, 2, 6))).save(other)
    with pytest.raises(InputError, match="began from another head"):
        bench.learn({"train.warm_start": other})
    folder_module.LearnerFolder(bench.run).publish(SavedHead.load(other))
    bench.learn({"train.warm_start": bench.run / "head"})
    (bench.run / "recipe.yaml").touch()
    with pytest.raises(InputError, match="folder of a fit"):
        bench.learn({})


def test_a_folder_of_other_files_is_refused_and_keeps_its_mode(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    with pytest.raises(InputError, match="holds other files"), folder_module.LearnerFolder(tmp_path).claimed():
        pass
    assert tmp_path.stat().st_mode & 0o777 == 0o755


def test_sigterm_closes_the_learner_without_an_error(monkeypatch):
    closed = []

    @contextmanager
    def opened(*_):
        yield SimpleNamespace(run=lambda: signal.raise_signal(signal.SIGTERM))
        closed.append(True)

    monkeypatch.setattr("trainer.online.command.open_learner", opened)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        learn(None, None, None, [])
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert closed


def test_it_says_when_the_same_prompts_keep_coming(bench, rows, capsys):
    bench.record(rows[:2] * 5)
    assert bench.learn(NEW_HEAD).steps == 0
    assert "8 requests were skipped, as their prompts had come before" in capsys.readouterr().err
