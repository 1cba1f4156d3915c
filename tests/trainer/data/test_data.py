"""Tests how rows are sampled, held out and turned into training samples."""

import re
import sys
from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest

from decode import InputError
from spec_common.data.row_formats import Chat
from tests.support import tiny
from tests.support.chats import CHAT, user, write
from trainer.config.loader import load_multi_head_config
from trainer.data import prepare
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.sources import UserData
from trainer.data.split import Prompts, hold_out, normalise_prompt
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir


@pytest.fixture
def make_samples(recipe_file, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_CHATS", 4)

    def make(chats, *overrides):
        recipe = load_multi_head_config(recipe_file, overrides).shared
        preparation = prepare.Preparation(recipe, HiddenStateSource(llama, [6]), RunDir(tmp_path), Ranks())
        if chats is None:
            candidates = (contents := UserData(recipe, llama.source)).questions
        else:
            contents = list(map(Chat, chats))
            candidates = [Prompts(llama.source).opening(chat) for chat in contents]
        held_out = hold_out(candidates, llama.source, recipe)
        samples = preparation.samples(contents, held_out)
        return held_out, [(sample.tokens.tolist(), sample.supervised.tolist()) for sample in samples]

    return make


def test_replies_are_the_targets_own_and_no_held_out_prompt_is_among_them(make_samples, llama, capsys):
    chats = [user(f"Q{n}") + CHAT[1:] for n in [0, 1, 1, 2, 3, 4, 0, 5]] + [user("long" * 30)]
    held_out, samples = make_samples(chats)
    assert [question.turns for question in held_out] == [("Q0",), ("Q1",), ("Q2",), ("Q3",)]
    prompts = [llama.source.chat.ids(user(text)) for text in ("Q4", "Q5")]
    replies = tiny.decode(llama, None, prompts, prepare.SamplingParams(16))
    assert samples == [(r.tokens, [False] * r.prompt_length + [True] * len(r.reply)) for r in replies]
    assert "data.max_length dropped: 1" in capsys.readouterr().err


def test_only_lost_or_outdated_shards_are_regenerated(make_samples, tmp_path):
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


def texts_of(samples, llama):
    return [llama.source.tokenizer.decode(tokens) for tokens, _ in samples]


def test_no_copy_of_a_held_out_prompt_is_trained_on_wherever_it_stands(make_samples, llama, tmp_path):
    rows = [
        {"prompt": spelling.format(n), "completion": "ok"} for n in range(9) for spelling in ("Ask {}.", " ask  {}.")
    ]
    rows += [{"messages": [*user(f"Other {n}"), CHAT[1], *user(f"Ask {n}."), CHAT[1]]} for n in range(9)]
    held_out, samples = make_samples(None, "--data.path", write(tmp_path / "a.jsonl", rows), "--data.replies=data")
    asked, texts = {normalise_prompt(question.turns[0]) for question in held_out}, texts_of(samples, llama)
    assert len(asked) == 4 and any(prompt.startswith("ask") for prompt in asked) and len(texts) >= 15
    assert not any(prompt in normalise_prompt(text) for prompt in asked for text in texts)


def test_a_held_out_prompt_is_found_in_templated_texts_and_tokens_too(make_samples, llama, tmp_path):
    source, rows = llama.source, []
    for n in range(9):
        chats = [[*user(f"Ask {n}."), {"role": "assistant", "content": "ok " * times}] for times in (1, 4, 9)]
        texts = [source.chat.text(chat, add_generation_prompt=False) for chat in chats]
        rows += [{"messages": chats[0]}, {"text": texts[1]}, {"input_ids": source.tokenizer.encode(texts[2])}]
    held_out, samples = make_samples(None, "--data.path", write(tmp_path / "a.jsonl", rows), "--data.replies=data")
    asked = {re.search(r"Ask \d", question.turns[0])[0] for question in held_out}
    assert len(asked) == 4 and any(question.turns[0].endswith("assistant\n") for question in held_out)
    assert len(samples) == 15 and not any(prompt in text for prompt in asked for text in texts_of(samples, llama))


def test_a_later_turn_follows_the_targets_own_reply(make_samples, llama, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"turns": [f"Q{n}", "And?"]} for n in range(5)])
    _, (first, second) = make_samples(
        None, "--data.path", path, "--data.max_reply_tokens=5", "--train.feature_cache_gib=1"
    )
    decode = llama.source.tokenizer.decode
    reply = decode(first[0][-sum(first[1]) :], skip_special_tokens=True)
    assert f"assistant\n{reply}</s>\n<s>user\nAnd?</s>" in decode(second[0]) and 0 < sum(second[1]) <= 5


def test_a_long_text_goes_on_in_further_samples_beside_chats(make_samples, llama, tmp_path):
    rows = [{"text": f"{n} " + "rain " * 50} for n in range(5)] + [{"prompt": f"Q{n}"} for n in range(5)]
    held_out, samples = make_samples(None, "--data.path", write(tmp_path / "a.jsonl", rows))
    plain = [sample for sample in samples if all(sample[1])]
    kept = [row["text"] for row in rows[:5] if not any(row["text"].startswith(one.turns[0]) for one in held_out)]
    assert "".join(texts_of(plain, llama)) == "".join(kept) and len(plain) == 3 * len(kept)
    assert len(samples) - len(plain) + len(kept) == 6


def sampled_prompts(recipe_file, llama, **data):
    recipe = load_multi_head_config(recipe_file, {"data": data}).shared
    given = UserData(recipe, llama.source)
    prompts = [chat.messages[0]["content"] for chat in given]
    assert len(set(prompts)) == len(given) and prompts == [chat.messages[0]["content"] for chat in given]
    return Counter(prompt[0] for prompt in prompts), prompts


def test_sources_mix_by_weight(recipe_file, llama, tmp_path, capsys):
    a, b = (
        write(tmp_path / f"{x}.jsonl", [{"prompt": f"{x}{n}"} for n in range(size)])
        for x, size in (("a", 60), ("b", 200))
    )
    assert sampled_prompts(recipe_file, llama, mix=[{"path": a}, {"path": b, "rows": 9}])[0] == {"a": 60, "b": 9}
    mix = [{"path": a, "weight": 3}, {"path": b, "weight": 1}]
    assert sampled_prompts(recipe_file, llama, mix=mix)[0] == {"a": 60, "b": 20}
    counts, prompts = sampled_prompts(recipe_file, llama, mix=mix, chats=40)
    assert counts == {"a": 30, "b": 10} and max(int(prompt[1:]) for prompt in prompts) > 100
    assert "Sampling 10 of the 200 rows" in capsys.readouterr().err


def test_bad_rows_stop_the_run_unless_they_may_be_skipped_and_are_then_counted(recipe_file, llama, tmp_path, capsys):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a1"}\n{"prompt": \n\n{"x": 1}\n{"prompt": "a2"}\n')
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: it is not JSON.*data\.skip_bad_rows"):
        sampled_prompts(recipe_file, llama, path=path)
    assert sampled_prompts(recipe_file, llama, path=path, skip_bad_rows=True)[1] == ["a1", "a2"]
    assert f"Bad rows skipped in {path}: 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("bad", "good", "advice"),
    [
        (1, 0, "Fix that row."),
        (3, 0, "convert the whole file."),
        (200, 1, "convert the whole file."),
        (3, 1, "to true."),
    ],
)
def test_skipping_is_advised_only_where_it_would_leave_rows(bad, good, advice, recipe_file, llama, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": {"en": "Hi"}}] * bad + [{"prompt": "Hi"}] * good)
    with pytest.raises(InputError, match="line 1: prompt is not text") as caught:
        sampled_prompts(recipe_file, llama, path=path)
    assert str(caught.value).endswith(advice)


def test_a_hub_data_set_is_streamed_if_only_its_first_rows_are_wanted(recipe_file, llama, monkeypatch):
    def load_dataset(name, subset, split, streaming):
        assert (name, subset, split, streaming) == ("acme/chats", "en", "train_sft", True)
        return ({"prompt": f"a{n}", "completion": None} for n in count())

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert sampled_prompts(recipe_file, llama, path="acme/chats", subset="en", split="train_sft", rows=7)[0] == {"a": 7}
    with pytest.raises(InputError, match=r"Cannot read acme/other.*hf auth login"):
        sampled_prompts(recipe_file, llama, path="acme/other")
    with pytest.raises(InputError, match=r"no file at chats\.csv"):
        sampled_prompts(recipe_file, llama, path="chats.csv")
