"""Tests REST's datastore, and the command that builds it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decode import InputError
from decode.cli.main import main
from decode.drafters.model_free.datastore import END, MANIFEST, Datastore, is_datastore
from decode.drafters.model_free.rest import RESTDrafter
from tests.support.damage import with_each_bit_flipped
from tests.support.drafting import drafted

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hey"}]
BITS = st.lists(st.sampled_from([0, 0, 0, 0, 0, 1]), min_size=2, max_size=50)


@pytest.fixture
def spec(llama):
    return llama.source.spec


@pytest.fixture
def saved(tmp_path, spec):
    Datastore.build([[1, 2, 3], [4, 5]]).save(tmp_path, spec)
    return tmp_path


@pytest.fixture
def command(llama, llama_folder, tmp_path):
    """Builds from files of these names and bytes, and returns the documents' texts."""

    def run(files):
        for name, content in files.items():
            if content is not None:
                (tmp_path / name).write_bytes(content)
        words = ["--model", llama_folder, "--output", tmp_path / "store", "--corpus", *(tmp_path / n for n in files)]
        main(["datastore", *map(str, words)])
        tokens = Datastore.load(tmp_path / "store", llama.source.spec).tokens
        documents = np.split(tokens, np.flatnonzero(tokens == END) + 1)[:-1]
        return [llama.source.tokenizer.decode(document[:-1].tolist()) for document in documents]

    return run


@given(st.lists(BITS, min_size=1, max_size=4), BITS)
def test_search_finds_what_brute_force_does(documents, text):
    def after(size):
        return [
            d[end : end + 3] for d in documents for end in range(size, len(d)) if d[end - size : end] == text[-size:]
        ]

    longest = max((size for size in range(1, min(len(text), 15) + 1) if after(size)), default=0)
    length, found = Datastore.build(documents).search(text, 3, max_matches=1000)
    assert (length, sorted(found)) == (longest, sorted(after(longest)) if longest else [])


def test_a_sample_of_many_occurrences_keeps_their_shares():
    _, found = Datastore.build([[1, 2], [1, 3], [1, 3], [1, 3]] * 250).search([1], 2, max_matches=20)
    assert (found.count([2]), found.count([3])) == (5, 15)


def test_rest_drafts_the_commonest_continuations_within_documents():
    store = Datastore.build([[1, 2, 3, 4]] * 30 + [[1, 2, 5, 6]] * 10 + [[1, 2, 7], [9, 2, 8], [0, 1, 2]])
    assert list(drafted(RESTDrafter(store, 4, 4), [0, 1, 2])) == [(3,), (3, 4), (5,), (5, 6)]
    assert list(drafted(RESTDrafter(store, 4, 4), [9, 2])) == [(8,)]
    assert drafted(RESTDrafter(store, 4, 4), [3, 4]) == {}


def test_a_store_is_mapped_and_not_copied(saved, spec):
    assert is_datastore(saved) and not is_datastore(saved / "other")
    store = Datastore.load(saved, spec)
    assert isinstance(store.arrays.base, np.memmap)
    assert store.search([1], 5, 5) == (1, [[2, 3]])


def test_a_rebuild_replaces_a_store_wholly_or_not_at_all(saved, spec, monkeypatch):
    in_use, new = Datastore.load(saved, spec), Datastore.build([[1, 9]])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("decode.drafters.model_free.datastore.write_json", lambda *_: 1 / 0)
        new.save(saved, spec)
    assert Datastore.load(saved, spec).search([1], 1, 5) == (1, [[2]])
    new.save(saved, spec)
    assert Datastore.load(saved, spec).search([1], 1, 5) == (1, [[9]])
    assert len(list(saved.iterdir())) == 2
    assert in_use.search([1], 1, 5) == (1, [[2]])


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.npy", lambda data: data[:-4], "is damaged"),
        ("*.npy", lambda data: b"", "is damaged"),
        ("*.npy", lambda data: data[:-1] + b"\1", "is damaged.*checksum"),
        ("*.npy", None, "is damaged"),
        (MANIFEST, lambda data: data[:9], "is damaged"),
        (MANIFEST, lambda data: b"[]", "is damaged"),
        (MANIFEST, lambda data: data.replace(b"checksum", b"other"), "lacks 'checksum'"),
        (MANIFEST, lambda data: b'{"format_version": 2}', "format 2.*Upgrade"),
        (MANIFEST, None, "There is no datastore"),
    ],
)
def test_a_damaged_or_newer_store_is_refused(pattern, change, message, saved, spec):
    (path,) = saved.glob(pattern)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=message):
        Datastore.load(saved, spec)


@pytest.mark.parametrize("pattern", ["*.npy", MANIFEST])
def test_no_flipped_bit_gives_another_store(pattern, saved, spec):
    expected = Datastore.load(saved, spec).arrays.tolist()
    (path,) = saved.glob(pattern)
    for _ in with_each_bit_flipped(path):
        try:
            assert Datastore.load(saved, spec).arrays.tolist() == expected
        except InputError as error:
            assert str(saved) in str(error)


def test_another_token_map_is_refused_and_padding_is_not(saved, spec):
    Datastore.load(saved, replace(spec, vocab_size=320, name="padded"))
    for other in (replace(spec, tokenizer_hash="0"), replace(spec, vocab_size=5)):
        with pytest.raises(InputError, match="another vocabulary"):
            Datastore.load(saved, other)


def test_the_command_reads_files_as_people_save_them(command):
    shared = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hey"}]}
    rows = [{"text": "a\u2028b"}, {"text": ""}, {"messages": CHAT, "text": None}, shared]
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    found = command({"A.TXT": "\ufeffnaïve\r\n漢字".encode(), "empty.txt": b"", "b.jsonl": lines.encode()})
    assert found == ["naïve\n漢字", "a\u2028b", *["<s>user\nHi</s>\n<s>assistant\nHey</s>\n"] * 2]


def test_a_long_file_is_cut_between_lines(command, monkeypatch):
    monkeypatch.setattr("spec_common.data.readers.CHUNK", 6)
    assert command({"a.txt": b"one\ntwo\nthree\n"}) == ["one\ntwo\n", "three\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "There is no file at"),
        ("a.csv", b"a,b", "no header"),
        ("a.txt", b"", "has no text"),
        ("a.txt", "Pluie d'été".encode("cp1252"), "a.txt.*UTF-8"),
        ("a.jsonl", b'{"text": "ab"}\n\n{"text": ', "a.jsonl, line 3: it is not JSON"),
        ("a.jsonl", b"[1]", "line 1: it is not an object"),
        ("a.jsonl", b'{"body": "ab"}', r"line 1: .*\(body\)"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .*lone surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: a turn has no text"),
    ],
)
def test_a_bad_corpus_is_named_and_leaves_no_store(name, content, message, command, tmp_path):
    with pytest.raises(InputError, match=message):
        command({name: content})
    assert not is_datastore(tmp_path / "store")
