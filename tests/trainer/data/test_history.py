"""Tests `data.history: target`, in which a chat's turns share a sample wherever that changes nothing that is learnt."""

from collections import Counter
from types import SimpleNamespace

import pytest

from decode import InputError
from spec_common.data.row_formats import Chat
from tests.support import chat_templates, tiny
from tests.support.chats import user, write
from trainer.config.loader import load_multi_head_config
from trainer.config.recipe_layers import EARLIER_RELEASES
from trainer.data import prepare
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.history import without_given_replies
from trainer.data.shards import read_shard
from trainer.data.sources import UserData
from trainer.distributed.collectives import Ranks
from trainer.dry_run.checks import check_data
from trainer.run_dir import RunDir

GIVEN = {"role": "assistant", "content": "Given"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
RESULT = {"role": "tool", "content": "3"}
DROPS_THINKING = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]")


def chat_of(*turns):
    return [message for turn in turns for message in (*user(turn), GIVEN)]


@pytest.fixture
def samples_of(recipe_file, llama, tmp_path, monkeypatch):
    """Returns a function that prepares the chats, with a target that always gives the same reply."""
    monkeypatch.setattr(prepare, "SHARD_CHATS", 2)
    tokenizer = llama.source.tokenizer

    def make(chats, reply, *overrides):
        path = write(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
        flags = ["--data.path", path, "--data.history=target", "--data.max_length=128", *overrides]
        recipe = load_multi_head_config(recipe_file, flags).shared
        ids = tokenizer.encode(reply) if isinstance(reply, str) else reply
        server = SimpleNamespace(complete=lambda jobs, eos_ids: ((tag, ids) for tag, _, _ in jobs))
        preparation = prepare.Preparation(recipe, HiddenStateSource(llama, [6]), RunDir(tmp_path), Ranks(), server)
        return preparation.samples(UserData(recipe, llama.source), [])

    return make


def labels_in_context(samples):
    """Counts each token that is learnt, together with all that precedes it."""
    return Counter(
        tuple(sample.tokens[: index + 1].tolist())
        for sample in samples
        for index in sample.supervised.nonzero().flatten().tolist()
    )


def stored_replies(folder):
    return [sample for path in folder.glob("data/replies*") for sample in read_shard(path)]


def test_turns_share_a_sample_that_teaches_what_their_own_samples_would(samples_of, llama, tmp_path, capsys):
    chats = [chat_of("A", "B", "C"), chat_of("D"), chat_of("E", "F"), chat_of("E", "G"), chat_of("H", "I")]
    samples = samples_of(chats, "Own</s>")
    assert len(samples) == len(chats) and len(stored_replies(tmp_path)) == 10
    assert labels_in_context(samples) == labels_in_context(stored_replies(tmp_path))
    texts = [llama.source.tokenizer.decode(sample.tokens) for sample in samples]
    assert sorted(text.count("assistant\nOwn</s>") for text in texts) == [1, 2, 2, 2, 3]
    assert "share a sample with the next turn: 5" in capsys.readouterr().err
    assert samples_of(chats, "Not generated again").hash == samples.hash


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (DROPS_THINKING, "<think>Hm</think>Own</s>"),
        (tiny.CHATML.replace("m.content", "m.content | trim"), " Own</s>"),
        (tiny.CHATML, [tiny.VOCAB_SIZE - 1, tiny.EOS]),  # The text of this token is encoded as other tokens.
        (chat_templates.QWEN35, "Own</s>"),  # The prompt ends with an empty thought, which the history lacks.
    ],
    ids=["thinking", "trimmed", "other tokens", "other header"],
)
def test_turns_stay_apart_where_the_history_is_not_what_was_generated(
    template, reply, samples_of, llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(llama.source.tokenizer, "chat_template", template)
    samples = samples_of([chat_of("A", "B")], reply)
    assert len(samples) == 2 and labels_in_context(samples) == labels_in_context(stored_replies(tmp_path))


def test_turns_past_the_maximum_length_are_counted_and_end_the_rounds(samples_of, capsys):
    (sample,) = samples_of([chat_of(*"ABCDEFGHIJ")], "Own</s>", "--data.max_length=64")
    log = capsys.readouterr().err
    assert sample.supervised.sum() == 2 * 4 and "max_length dropped: 8" in log and "turn 4" not in log


def test_by_default_each_reply_follows_the_history_in_the_data(samples_of, llama):
    _, second = samples_of([chat_of("A", "B")], "Own</s>", "--data.history=data")
    assert "Given</s>" in llama.source.tokenizer.decode(second.tokens)


@pytest.mark.parametrize(
    ("messages", "num_kept", "follow_ups"),
    [
        (chat_of("A", "B", "C"), 1, ["B", "C"]),
        ([*chat_of("A"), *user("B")], 1, ["B"]),
        ([*chat_of("A"), *user("B"), CALL, RESULT, GIVEN, *chat_of("C")], 5, ["C"]),
        ([*user("A"), GIVEN | {"weight": 0}, *chat_of("B", "C")], 3, ["C"]),
        ([*chat_of("A"), *user("B"), GIVEN | {"weight": 0}], 4, []),
        ([GIVEN, *chat_of("A")], 2, []),
        ([*chat_of("A"), *user("B"), *chat_of("C")], 4, []),
    ],
)
def test_only_replies_that_the_target_s_own_can_replace_are_dropped(messages, num_kept, follow_ups):
    assert without_given_replies(Chat(messages)) == Chat(messages[:num_kept], follow_ups=follow_ups)


def test_a_dry_run_counts_one_sample_for_a_chat(recipe_file, llama, tmp_path):
    path = write(tmp_path / "chats.jsonl", [{"messages": chat_of(f"A{n}", "B")} for n in range(8)])
    apart, shared = (
        check_data(load_multi_head_config(recipe_file, {"data": data}).shared, llama.source).workload
        for data in ({"path": path}, {"path": path, "history": "target"})
    )
    assert (apart.samples, shared.samples) == (16, 8) and shared.reply_tokens == 2 * apart.reply_tokens


def test_the_llama_recipes_share_samples_except_in_earlier_runs_and_with_the_data_s_replies():
    assert load_multi_head_config("eagle3_llama8b.yaml").shared.data.history == "target"
    assert load_multi_head_config("eagle3_llama8b.yaml", ["--data.replies=data"]).shared.data.history == "data"
    for release in EARLIER_RELEASES:
        assert load_multi_head_config("eagle3_llama8b.yaml", (), release).shared.data.history == "data"
    with pytest.raises(InputError, match="the target generates no history"):
        load_multi_head_config("eagle3_llama8b.yaml", ["--data.replies=data", "--data.history=target"])
