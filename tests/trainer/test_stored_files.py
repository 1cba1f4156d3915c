"""Tests that a flipped bit in a shard, cached hidden states or a checkpoint is either noticed or harmless."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from decode import InputError
from tests.support.damage import with_each_bit_flipped
from trainer.checkpoint_file import FORMAT_VERSION, newest_checkpoint, read_checkpoint
from trainer.data.hidden_state_cache import HiddenStateCache
from trainer.data.shards import Sample, Samples, read_shard, stored_key, write_shard
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

TEXTS = [([1, 2, 3], [False, False, True]), ([4, 5, 6, 7], [False, True, True, True])]


def texts(samples):
    return [(sample.tokens.tolist(), sample.supervised.tolist()) for sample in samples]


@pytest.fixture
def shard(tmp_path):
    write_shard(tmp_path / "shard", [Sample.of(*text) for text in TEXTS], "key")
    return tmp_path / "shard"


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setattr("spec_common.console.log.print", lambda *_: None)


def test_a_damaged_shard_is_written_again_or_refused(shard):
    assert stored_key(shard) == "key"
    for _ in with_each_bit_flipped(shard):
        if (key := stored_key(shard)) is None:
            with pytest.raises(InputError, match="shard is damaged"):
                read_shard(shard)
        else:
            assert (key, texts(read_shard(shard))) == ("key", TEXTS)


def test_a_shard_without_a_checksum_opens_with_the_same_hash_and_gives_no_traceback(shard):
    expected = Samples([shard], 8).hash
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    save_file(tensors, shard, {"format_version": "1", "key": "key"})
    assert (stored_key(shard), Samples([shard], 8).hash) == ("key", expected)
    for _ in with_each_bit_flipped(shard):
        try:
            assert all(0 <= token < 8 for tokens, _ in texts(Samples([shard], 8)) for token in tokens)
        except InputError as error:
            assert str(shard) in str(error)


def test_a_shard_that_is_damaged_during_training_is_refused(shard):
    samples = Samples([shard], 8)
    assert texts(samples) == TEXTS
    shard.write_bytes(shard.read_bytes()[:-1] + b"\0")
    with pytest.raises(InputError, match=r"shard is damaged.*--resume"):
        samples[1]


def test_damaged_hidden_states_are_never_returned(tmp_path):
    cache = HiddenStateCache(tmp_path, "inputs", 1, 1, Ranks())
    hidden_states = torch.arange(12.0, dtype=torch.bfloat16).view(2, 2, 3)
    cache.put(b"key", hidden_states)
    (path,) = cache.folder.iterdir()
    assert torch.equal(cache.get(b"key"), hidden_states)
    for _ in with_each_bit_flipped(path):
        try:
            assert torch.equal(cache.get(b"key"), hidden_states)
        except InputError as error:
            assert f"{path} is damaged" in str(error)
    save_file({"features": hidden_states}, path)  # The first release stored no checksum.
    assert torch.equal(cache.get(b"key"), hidden_states)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path):
    run = RunDir(tmp_path)
    checkpoint = {"format_version": FORMAT_VERSION, "weights": torch.arange(4.0)}
    for path in (run.checkpoint, run.previous_checkpoint):
        torch.save(checkpoint, path)
    assert newest_checkpoint(run) == run.checkpoint
    whole = run.checkpoint.read_bytes()
    # These are the pickle, the tensor, the first entry of the zip file's directory, and the records that end the file.
    entry = whole.index(b"PK\x01\x02")
    places = [70, whole.index(checkpoint["weights"].numpy().tobytes()), *range(entry, entry + 46), *range(-98, 0)]
    for _ in with_each_bit_flipped(run.checkpoint, places):
        torch.testing.assert_close(read_checkpoint(newest_checkpoint(run)), checkpoint, rtol=0, atol=0)

    # torch may happen to read this one correctly, from memory that still holds an earlier copy.
    marked_as_directory = bytearray(whole)
    marked_as_directory[entry + 38] ^= 0x10
    run.checkpoint.write_bytes(marked_as_directory)
    assert newest_checkpoint(run) == run.previous_checkpoint
