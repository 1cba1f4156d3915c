"""Tests that `fit` learns a recording's replies as they are, and validates on its prompts as they were served."""

import stat

import pytest

from decode import InputError
from decode.eval.prompts import read_questions
from spec_common.recording import RecordedRequest, RecordedTarget, RecordingWriter
from tests.support.chats import user
from trainer.cli import main
from trainer.config.loader import load_multi_head_config
from trainer.data.generation.shard_generator import ShardGenerator
from trainer.data.shards import read_shard
from trainer.data.sources import UserData

REPLY = [40, 41, 42, 43]


def requests_of(source, num_chats):
    """Returns two requests for each chat. All chats have the same second turn."""
    requests = []
    for number in range(num_chats):
        first = user(f"Q{number}")
        for chat in (first, [*first, {"role": "assistant", "content": "A"}, *user("Go on")]):
            prompt = source.chat.ids(chat)
            requests.append(RecordedRequest(prompt + REPLY, len(prompt)))
    return requests


def record(folder, source, requests, max_bytes=2**20, tokenizer_hash=None):
    target = RecordedTarget("recorded/model", tokenizer_hash or source.spec.tokenizer_hash, source.spec.vocab_size)
    with RecordingWriter(folder, target, max_bytes) as writer:
        for request in requests:
            writer.append(request)


def read(recipe_file, folder, source, *overrides):
    return UserData(load_multi_head_config(recipe_file, ["--data.path", str(folder), *overrides]).shared, source)


def test_fit_generates_nothing_and_holds_out_whole_chats(recipe_file, llama, tmp_path, monkeypatch):
    requests = requests_of(llama.source, 8)
    record(tmp_path / "rows", llama.source, requests)
    monkeypatch.delattr(ShardGenerator, "generate")
    run = tmp_path / "run"
    flags = ["--data.path", tmp_path / "rows", "--output", run, "--train.epochs", 1, "--validation.max_tokens", 4]
    main.main(["fit", "--recipe", recipe_file, *map(str, flags)])

    assert stat.S_IMODE(run.stat().st_mode) == 0o700
    assert "weights may reveal" in (run / "head" / "README.md").read_text()
    prompts = [request.prompt for request in requests]
    held_out = [prompts.index(question.prompt(llama.source)) for question in read_questions(run / "validation.jsonl")]
    assert {index % 2 for index in held_out} == {0, 1}
    trained_on = [row for index, row in enumerate(requests) if index // 2 not in {held // 2 for held in held_out}]
    samples = [sample for path in sorted(run.glob("data/*.safetensors")) for sample in read_shard(path)]
    assert len(samples) == 8 and [sample.tokens.tolist() for sample in samples] == [row.tokens for row in trained_on]
    assert all(sample.tokens[sample.supervised].tolist() == REPLY for sample in samples)


def test_a_growing_recording_gives_the_same_rows_until_it_loses_one(recipe_file, llama, tmp_path):
    requests = requests_of(llama.source, 3)
    record(tmp_path, llama.source, requests)
    data = read(recipe_file, tmp_path, llama.source)
    assert len(read(recipe_file, tmp_path, llama.source, "--data.rows", "2")) == 2
    record(tmp_path, llama.source, requests)
    assert [content.ids for content in data] == [request.tokens for request in requests]
    record(tmp_path, llama.source, requests * 3, max_bytes=4096)
    with pytest.raises(InputError, match=r"Row 1 .* train on the copy"):
        list(data)


def test_a_recording_that_does_not_suit_is_refused(recipe_file, llama, tmp_path):
    record(tmp_path, llama.source, [], tokenizer_hash="other")
    with pytest.raises(InputError, match="has no rows to learn from"):
        main.main(["data", "--recipe", recipe_file, "--data.path", str(tmp_path)])
    with pytest.raises(InputError, match="tokens of recorded/model, whose tokenizer is not"):
        read(recipe_file, tmp_path, llama.source)
    with pytest.raises(InputError, match="no subset, split or field"):
        read(recipe_file, tmp_path, llama.source, "--data.field", "request")
    record(tmp_path / "learn" / "recording", llama.source, [])
    with pytest.raises(InputError, match="Name its subfolder"):
        read(recipe_file, tmp_path / "learn", llama.source)
