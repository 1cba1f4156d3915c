"""Tests the recording's writer against its reader, through restarts, rotation, damage and a full disk."""

import json
import random
import resource
import stat
from contextlib import contextmanager
from dataclasses import replace

import pytest

from spec_common.errors import InputError
from spec_common.recording import MANIFEST, RecordedRequest, RecordedTarget, Recording, RecordingWriter

TARGET = RecordedTarget("a/model", "tokens", 100, weights_hash="weights")
ROW = RecordedRequest([5, 6, 7, 8], 3, temperature=0.7, seed=2**62, top_p=0.9)
LARGE = 2**20


def numbers(folder, after=0):
    return [row.number for row in Recording(folder).rows(after)]


def shards(folder):
    return sorted(folder.glob("rows-*"))


@contextmanager
def files_limited_to(size):
    """Makes writes beyond this size come up short and then fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_follower_sees_each_row_at_once_and_only_the_owner_can_read_it(tmp_path):
    tmp_path.chmod(0o755)
    with RecordingWriter(tmp_path, TARGET, LARGE) as writer:
        recording = Recording(tmp_path)
        assert recording.target == TARGET
        for number in (1, 2, 3):
            assert writer.append(ROW) == number
            assert list(recording.rows(after=number - 1)) == [replace(ROW, number=number)]
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def test_a_follower_reads_each_line_once_and_waits_for_the_end_of_a_half_written_one(tmp_path):
    with RecordingWriter(tmp_path, TARGET, LARGE) as writer:
        writer.append(ROW)
        writer.append(ROW)
    (shard,) = shards(tmp_path)
    first, second = shard.read_bytes().splitlines(keepends=True)
    shard.write_bytes(first + second[:20])
    recording = Recording(tmp_path)
    assert [row.number for row in recording.rows()] == [1]
    shard.write_bytes(b"x" * (len(first) - 1) + b"\n" + second)  # Reading the first line again would find it damaged.
    assert [row.number for row in recording.rows(after=1)] == [2]
    assert not recording.damaged_rows and not recording.has_new_manifest()


@pytest.mark.parametrize("limit", [4096, 20_000])
def test_the_newest_rows_stay_under_the_limit_through_restarts_and_torn_lines(tmp_path, limit):
    rng = random.Random(0)
    written = {}
    for _ in range(12):
        with RecordingWriter(tmp_path, TARGET, limit) as writer:
            for _ in range(rng.randrange(20)):
                row = RecordedRequest([rng.randrange(100)] * rng.choice([2, 30, 900]), 1)
                number = writer.append(row)
                assert number > max(written, default=0)
                written[number] = replace(row, number=number)
                assert sum(path.stat().st_size for path in shards(tmp_path)) <= limit
        with shards(tmp_path)[-1].open("ab") as shard:
            shard.write(b'{"number":')
        recording = Recording(tmp_path)
        kept = list(recording.rows())
        assert kept == list(written.values())[-len(kept) :]
        assert not recording.damaged_rows
        for index, row in enumerate(kept):
            assert list(recording.rows(row.number)) == kept[index + 1 :]
    assert len(kept) < len(written)


def test_a_row_larger_than_the_limit_displaces_nothing(tmp_path):
    with RecordingWriter(tmp_path, TARGET, 4096) as writer:
        assert [writer.append(row) for row in (ROW, RecordedRequest([1] * 3000, 1), ROW)] == [1, None, 2]
    assert numbers(tmp_path) == [1, 2]


def test_a_reader_goes_on_when_shards_are_deleted_under_it(tmp_path):
    with RecordingWriter(tmp_path, TARGET, 4096) as writer:
        for _ in range(20):
            writer.append(ROW)
        rows = Recording(tmp_path).rows()
        assert next(rows).number == 1
        for _ in range(15):
            writer.append(ROW)
        oldest = numbers(tmp_path)[0]
        assert 2 < oldest < 20
        assert [row.number for row in rows] == list(range(oldest, 21))


def test_recording_goes_on_after_the_owner_deletes_the_shards(tmp_path):
    with RecordingWriter(tmp_path, TARGET, LARGE) as writer:
        writer.append(ROW)
        shards(tmp_path)[0].unlink()
        writer.append(ROW)
    assert numbers(tmp_path) == [2]


def test_another_recording_begins_after_the_owner_empties_the_folder(tmp_path):
    with RecordingWriter(tmp_path, TARGET, LARGE) as writer:
        writer.append(ROW)
        first_id = Recording(tmp_path).id
        for path in tmp_path.glob("r*"):
            path.unlink()
        with pytest.raises(OSError, match="cannot be written again"), files_limited_to(0):
            writer.append(ROW)
        writer.append(ROW)
    assert numbers(tmp_path) == [3] and Recording(tmp_path).id != first_id


def test_a_full_disk_loses_only_the_rows_that_did_not_fit(tmp_path):
    with RecordingWriter(tmp_path, TARGET, LARGE) as writer:
        writer.append(ROW)
        for room in (shards(tmp_path)[0].stat().st_size + 20, 20, 0, 20):
            with pytest.raises(OSError, match="too large"), files_limited_to(room):
                writer.append(ROW)
    with RecordingWriter(tmp_path, TARGET, LARGE) as writer:
        writer.append(ROW)
    assert numbers(tmp_path) == [1, 6]
    assert len(shards(tmp_path)) == 2


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b"[5,", b"[500,"), (b"[5,", b"[-5,"), (b'_length":3', b'_length":4'), (b"0.7", b"NaN"), (b'{"n', b"\0\xff")],
)
def test_a_damaged_row_is_skipped_and_counted(tmp_path, sound, damaged):
    with RecordingWriter(tmp_path, TARGET, LARGE) as writer:
        writer.append(ROW)
        writer.append(ROW)
    (shard,) = shards(tmp_path)
    shard.write_bytes(shard.read_bytes().replace(sound, damaged, 1))
    recording = Recording(tmp_path)
    assert [row.number for row in recording.rows()] == [2]
    assert recording.damaged_rows == {(shard.name, 0)}


def test_a_folder_takes_one_writer_and_one_model(tmp_path):
    with RecordingWriter(tmp_path, TARGET, LARGE), pytest.raises(InputError, match="Another server"):
        RecordingWriter(tmp_path, TARGET, LARGE)
    identity = Recording(tmp_path).id
    for change in ({"weights_hash": "tuned"}, {"tokenizer_hash": "other"}, {"weights_hash": None}):
        with pytest.raises(InputError, match="is a recording of a/model"):
            RecordingWriter(tmp_path, replace(TARGET, **change), LARGE)
    moved = replace(TARGET, model="/models/copy", dtype="bfloat16")
    RecordingWriter(tmp_path, moved, LARGE).close()
    assert (Recording(tmp_path).target, Recording(tmp_path).id) == (moved, identity)


def test_what_is_not_a_recording_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        RecordingWriter(tmp_path, TARGET, LARGE)
    with pytest.raises(InputError, match="Cannot record in"):
        RecordingWriter(tmp_path / "notes.txt", TARGET, LARGE)
    with pytest.raises(InputError, match="too small"):
        RecordingWriter(tmp_path / "new", TARGET, 0)
    with pytest.raises(InputError, match="not a recording"):
        Recording(tmp_path)
    for manifest, message in (
        ({"format_version": 2}, "later release"),
        ({"format_version": 1}, "damaged"),
        ([], "dam"),
    ):
        (tmp_path / MANIFEST).write_text(json.dumps(manifest))
        with pytest.raises(InputError, match=message):
            Recording(tmp_path)
