import json

import pytest

from decode import InputError
from decode.source import ModelSource
from tests import tiny
from trainer.data import prepare, turns
from trainer.data.chats import ChatFile
from trainer.features import FeatureSource
from trainer.ranks import Ranks
from trainer.recipe import DataConfig
from trainer.recipe_files import load_lineup
from trainer.run_folder import RunFolder

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hey"}]
DROPS_OLD_THINKING = tiny.CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("row", "chat"),
    [
        ({"messages": CHAT}, CHAT),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hey"}]}, CHAT),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, CHAT[:1]),
        ({"prompt": "Hi", "completion": "Hey"}, CHAT),
        ({"prompt": "Hi"}, CHAT[:1]),
    ],
)
def test_every_shape_gives_the_same_chat(row, chat, llama, tmp_path):
    path = write(tmp_path / "chats[1].jsonl", [row])
    for name in (path, str(tmp_path), str(tmp_path / "*.jsonl")):
        assert list(ChatFile(DataConfig(name), llama.source, seed=0)) == [chat]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "no file at"),
        ([], "Cannot read"),
        ([{"prompt": "2 + 3", "completion": 5}], "row 1: a turn has no text"),
        ([{"messages": CHAT}, {"messages": [{"role": "robot", "content": "a"}]}], "row 2: the role 'robot'"),
        ([{"question": "Hi"}], r"row 1: no chat or prompt is in its fields \(question\)"),
        ([{"messages": [{"role": "user", "content": [{"type": "image"}]}]}], "not text"),
    ],
)
def test_bad_data_is_named(rows, message, llama, tmp_path):
    if rows is not None:
        write(tmp_path / "a.jsonl", rows)
    with pytest.raises(InputError, match=message):
        ChatFile(DataConfig(str(tmp_path / "a.jsonl")), llama.source, seed=0)


def test_a_missing_file_is_not_looked_for_on_the_hub(llama):
    with pytest.raises(InputError, match=r"no file at chats\.csv"):
        ChatFile(DataConfig("chats.csv"), llama.source, seed=0)


def test_a_chat_that_the_template_refuses_is_named(tmp_path):
    picky = "{% if messages[0].role != 'user' %}{{ raise_exception('Users first') }}{% endif %}" + tiny.CHATML
    source = ModelSource(tiny.save_model(tmp_path, template=picky))
    with pytest.raises(InputError, match=r"row 2: The chat template .* Users first"):
        ChatFile(DataConfig(write(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": CHAT[::-1]}])), source, 0)


@pytest.mark.parametrize(("template", "samples"), [(tiny.CHATML, 1), (DROPS_OLD_THINKING, 2)])
def test_labels_are_the_replies_and_their_end_marks(template, samples, tmp_path):
    source = ModelSource(tiny.save_model(tmp_path, template=template))
    roles, texts = (["system", *["user", "assistant"] * 2], ["Be kind", "<s>assistant\n?", "hm|One", "More", "Two"])
    chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    found = list(turns.transcripts(source, chat, {tiny.EOS}))
    labels = [token for tokens, mask in found for token, label in zip(tokens, mask, strict=True) if label]
    assert (len(found), source.tokenizer.decode(labels)) == (samples, "hm|One</s>Two</s>")
    assert found[-1][0][:-4] == list(turns.prompts(source, chat))[-1]


@pytest.fixture
def make_samples(recipe_file, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_CHATS", 4)

    def make(chats, *overrides):
        recipe = load_lineup(recipe_file, overrides).shared
        preparation = prepare.Preparation(recipe, FeatureSource(llama, [6]), RunFolder(tmp_path), Ranks())
        held_out = preparation.hold_out(chats)
        samples = preparation.samples(chats, held_out)
        return held_out, [(sample.tokens.tolist(), sample.supervised.tolist()) for sample in samples]

    return make


def test_replies_are_the_targets_own_and_no_held_out_prompt_is_among_them(make_samples, llama, capsys):
    chats = [user(f"Q{n}") + CHAT[1:] for n in [0, 1, 1, 2, 3, 4, 0, 5]] + [user("long" * 30)]
    held_out, samples = make_samples(chats)
    assert [question.turns for question in held_out] == [("Q0",), ("Q1",), ("Q2",), ("Q3",)]
    prompts = [llama.source.chat_ids(user(text)) for text in ("Q4", "Q5")]
    replies = tiny.decode(llama, None, prompts, prepare.SamplingParams(16))
    assert samples == [(r.tokens, [False] * r.prompt_length + [True] * len(r.reply)) for r in replies]
    assert "data.max_length dropped: 1" in capsys.readouterr().err


def test_only_lost_or_outdated_shards_are_written_again(make_samples, tmp_path):
    chats, sampled = [user(f"Q{n}") for n in range(16)], ["--data.temperature", "1"]
    first = make_samples(chats, *sampled)
    kept, cut, lost = sorted(tmp_path.glob("data/replies-*"))
    inode = kept.stat().st_ino
    cut.write_bytes(cut.read_bytes()[:-5])
    lost.unlink()
    assert make_samples(chats, *sampled) == first
    assert kept.stat().st_ino == inode
    assert make_samples(chats, *sampled, "--seed", "1")[1][0] != first[1][0]


def test_cutting_every_reply_away_is_an_error(make_samples):
    chats = [user(f"Q{n}") for n in range(4)] + [user("long" * 30) + CHAT[1:]]
    with pytest.raises(InputError, match="No reply is left"):
        make_samples(chats, "--data.path", "given", "--data.replies", "data")


def test_a_sample_ends_at_its_last_label(make_samples, llama):
    chats = [user(f"Q{n}") for n in range(4)] + [CHAT + user("long" * 30) + CHAT[1:]]
    _, [(tokens, supervised)] = make_samples(chats, "--data.path", "given", "--data.replies", "data")
    assert supervised[-1] and llama.source.tokenizer.decode(tokens).endswith("Hey</s>")
