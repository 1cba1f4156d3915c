"""Tests that a change of the data generates only the replies that are new."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count
from threading import Barrier
from types import SimpleNamespace

import pytest

from decode import InputError
from tests.support.chats import write
from trainer.config.loader import load_multi_head_config
from trainer.data import prepare
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.sources import UserData
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

SAMPLED = "--data.temperature=1"


def rows(*numbers):
    return [{"prompt": f"Q{number}"} for number in numbers]


@pytest.fixture
def replies(recipe_file, llama, tmp_path, monkeypatch):
    """Returns a function that gives the samples' texts, and how many were generated. No two replies are alike."""
    monkeypatch.setattr(prepare, "SHARD_CHATS", 4)
    tokenizer = llama.source.tokenizer
    numbers = count()

    def make(data, *flags, may_change=False, all_ranks=None):
        path = write(tmp_path / "rows.jsonl", data)
        recipe = load_multi_head_config(recipe_file, ["--data.path", path, *flags]).shared
        generated = []

        def complete(jobs, eos_ids):
            for tag, _, _ in jobs:
                generated.append(tag)
                yield tag, tokenizer.encode(f"R{next(numbers)}</s>")

        def samples(ranks):
            server = SimpleNamespace(complete=complete)
            run = RunDir(tmp_path)
            preparation = prepare.Preparation(recipe, HiddenStateSource(llama, [6]), run, ranks, server, may_change)
            return preparation.samples(UserData(recipe, llama.source), [])

        with ThreadPoolExecutor() as pool:
            found, *_ = list(pool.map(samples, all_ranks or [Ranks()]))
        return [tokenizer.decode(sample.tokens) for sample in found], len(generated)

    return make


def test_rows_added_anywhere_generate_only_their_own_replies(replies, capsys):
    first, _ = replies(rows(*range(10)), SAMPLED)
    second, num_generated = replies(rows(20, *range(5), 21, *range(5, 10), 22), SAMPLED)
    assert num_generated == 3 and second[1:6] + second[7:12] == first
    assert "10. Replies generated: 3" in capsys.readouterr().err
    assert replies(rows(3, 21), SAMPLED) == ([first[3], second[6]], 0)
    assert replies(rows(*range(10)), SAMPLED) == (first, 0)


def test_a_reply_moves_to_the_shard_of_another_rank(replies, monkeypatch):
    monkeypatch.setattr(prepare, "progress", lambda *_: nullcontext(lambda _: None))
    barrier = Barrier(2, timeout=20)
    values = {}

    class ThreadRanks(Ranks):
        def gather(self, value=None):
            values[self.rank] = value
            barrier.wait()
            gathered = [values[0], values[1]]
            barrier.wait()
            return gathered

    first, _ = replies(rows(*range(4)), SAMPLED)
    both = [ThreadRanks(rank, 2) for rank in range(2)]
    second, num_generated = replies(rows(*range(10, 14), *range(4)), SAMPLED, all_ranks=both)
    assert num_generated == 4 and second[4:] == first


def test_a_trained_run_changes_its_shards_only_if_it_may(replies, tmp_path):
    first, _ = replies(rows(*range(6)))
    RunDir(tmp_path).checkpoint.touch()
    with pytest.raises(InputError, match="data has changed"):
        replies(rows(9, *range(6)))
    second, num_generated = replies(rows(9, *range(6)), may_change=True)
    assert (second[1:], num_generated) == (first, 1)
    assert replies(rows(9, *range(6))) == (second, 0)


@pytest.mark.parametrize(
    "flag", [SAMPLED, "--seed=1", "--data.max_reply_tokens=9", "--data.max_length=60", "--data.precision=fastest"]
)
def test_a_reply_is_not_kept_for_other_settings(flag, replies):
    replies(rows(1, 2))
    assert replies(rows(0, 1, 2), flag)[1] == 3


def test_copies_of_a_prompt_keep_their_different_sampled_replies(replies):
    first, _ = replies(rows(1, 1), SAMPLED)
    second, num_generated = replies(rows(0, 1, 1, 1), SAMPLED)
    assert second[1:3] == first and len(set(second)) == 4 and num_generated == 2


def test_follow_ups_are_kept_too(replies):
    chats = [{"turns": [f"Q{number}", "And?"]} for number in range(6)]
    first, _ = replies(chats[1:], "--data.history=target", "--data.max_length=128")
    second, num_generated = replies(chats, "--data.history=target", "--data.max_length=128")
    assert num_generated == 2 and sorted(first) == sorted(text for text in second if "Q0" not in text)


def test_a_larger_sample_includes_the_smaller(replies):
    first, _ = replies(rows(*range(40)), "--data.chats=10")
    second, num_generated = replies(rows(*range(40)), "--data.chats=17")
    assert num_generated == 7 and set(first) < set(second)


def test_a_damaged_kept_shard_is_generated_again(replies, tmp_path):
    first, _ = replies(rows(*range(8)))
    replies(rows(9))
    damaged = min(tmp_path.glob("data/kept/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-3])
    second, num_generated = replies(rows(*range(8)))
    assert num_generated == 4 and second[4:] == first[4:]
