"""Tests the disk cache of the target's hidden states."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from decode import InputError
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.model.target import Target
from spec_common.data.row_formats import Chat
from tests.support import tiny
from tests.support.chats import CHAT, user
from tests.support.learning import module_for
from trainer.config.loader import load_multi_head_config
from trainer.data.collate import collate
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.prepare import Preparation
from trainer.data.split import Prompts, hold_out
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

CHATS = [user(f"Q{n}") + CHAT[1:] for n in range(10)]


@pytest.fixture
def prepared(recipe_file, llama, tmp_path):
    def prepare(*flags, target=llama, taps=(*tiny.TAPS, 6), chats=CHATS):
        recipe = load_multi_head_config(
            recipe_file, ["--train.feature_cache_gib=1", "--data.path=given", *flags]
        ).shared
        preparation = Preparation(recipe, HiddenStateSource(target, taps), RunDir(tmp_path), Ranks())
        chats = list(map(Chat, chats))
        held_out = hold_out(map(Prompts(target.source).opening, chats), target.source, recipe)
        return preparation.hidden_states, collate(list(preparation.samples(chats, held_out)))

    return prepare


def loss(hidden_states, batch):
    module = module_for(hidden_states.target, {"taps": tiny.TAPS, "fc_norm": False})  # which starts without a pass
    module.hidden_states = hidden_states
    return module.losses(batch)


@pytest.mark.parametrize("replies", ["target", "data"])
def test_cached_and_live_losses_agree(replies, prepared, llama, monkeypatch):
    hidden_states, batch = prepared(f"--data.replies={replies}")
    live = loss(HiddenStateSource(llama, hidden_states.taps), batch)
    if replies == "data":  # Those of generated replies were cached during generation.
        loss(hidden_states, batch)
    monkeypatch.setattr(Target, "read", lambda *_, **__: pytest.fail("the target ran"))
    torch.testing.assert_close(loss(prepared(f"--data.replies={replies}")[0], batch), live)


@pytest.mark.parametrize("cache_gib", [0, 1])
def test_a_gpu_generates_with_overlap_and_fills_the_cache_in_training(cache_gib, prepared, tmp_path, monkeypatch):
    flags = [f"--train.feature_cache_gib={cache_gib}", "--data.temperature=1"]
    _, expected = prepared(*flags)
    for path in list(tmp_path.rglob("*.safetensors")):
        path.unlink()
    resolve, step = EngineConfig.resolve, Engine.step
    overlapped = set()

    def resolve_as_on_a_gpu(config, *args):
        return resolve(replace(config, overlap=config.overlap is not False), *args)

    monkeypatch.setattr(EngineConfig, "resolve", resolve_as_on_a_gpu)
    monkeypatch.setattr(Engine, "step", lambda engine: overlapped.add(engine.config.overlap) or step(engine))
    hidden_states, batch = prepared(*flags)
    assert overlapped == {True} and torch.equal(batch.tokens, expected.tokens)
    for num_computed in (6, 0 if cache_gib else 6):
        loss(hidden_states, batch)
        assert len(hidden_states.computed) == num_computed


@pytest.mark.parametrize("change", ["taps", "target", "template"])
def test_a_change_misses_and_frees_the_old_hidden_states(change, prepared, tmp_path, tmp_path_factory):
    old, batch = prepared()
    models = {"target": {"seed": 1}, "template": {"template": tiny.CHATML.replace("\n", " ")}}
    options = {"taps": {"taps": [2, 3, 5, 6]}}.get(change)
    new, _ = prepared(
        **options or {"target": tiny.load(tiny.save_model(tmp_path_factory.mktemp("m"), **models[change]))}
    )
    assert list(tmp_path.glob("features/*")) == [new.cache.folder]
    assert old.cached(batch) == [None] * 6


def test_other_rows_keep_their_hidden_states_when_the_data_changes(prepared):
    old, batch = prepared()
    new, _ = prepared(chats=[*CHATS[:-1], user("New")])
    assert [states is None for states in new.cached(batch)] == [False] * 5 + [True]
    assert len(list(old.cache.folder.iterdir())) == 6


def test_a_cut_file_is_written_again(prepared):
    hidden_states, batch = prepared()
    expected, file = loss(hidden_states, batch), next(hidden_states.cache.folder.iterdir())
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[:-5])
    torch.testing.assert_close(loss(hidden_states, batch), expected)
    assert len(hidden_states.computed) == 1 and file.stat().st_size == size


@pytest.mark.parametrize(("budget", "free", "message"), [(1e-4, 2**40, "Raise it"), (1, 10_000, "Free some")])
def test_too_little_room_fails_before_anything_is_written(budget, free, message, prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(InputError, match=message):
        prepared(f"--train.feature_cache_gib={budget}")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_by_default_nothing_is_kept(prepared, tmp_path):
    loss(
        *prepared(
            f"--train.feature_cache_gib={load_multi_head_config('eagle3_llama8b').shared.train.feature_cache_gib}"
        )
    )
    assert not (tmp_path / "features").exists()
