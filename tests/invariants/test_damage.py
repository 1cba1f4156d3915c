"""Whatever is done to a file, it is either read or refused with an `InputError`.

The same files must be read when they are whole, or when the damage is in a part that does not matter.
"""

import copy
import gzip
import json
import shutil
from collections import Counter

import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from decode import InputError, SamplingParams
from decode.drafters.registry import build_drafter, parse_drafter
from decode.model.checkpoint import ModelCheckpoint
from heads.formats.load import load_head
from tests.support import exports, tiny
from tests.support.data_files import CONTAINERS, PAIRS, SHAPES
from trainer.config.loader import load_multi_head_config
from trainer.data.sources import UserData
from trainer.data.tokenize import tokenize_row
from trainer.reporting.model_card import model_card

ODD = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        2,
        1.5,
        10**30,
        float("nan"),
        "",
        "x",
        "\x00",
        "\ud800",
        "[",
        [],
        [[]],
        [1],
        ["a"],
        [{}],
        {},
        {"a": 1},
    ]
)
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
PROMPTS_ONLY = {"turns": ["a", "b"]}
MAX_LENGTH = 256
UNREAD_FILES = ("README.md", ".exported")  # Loading a head does not depend on these.
ROWS = [
    *(shape(PAIRS[2]) for shape in SHAPES.values()),
    {"messages": [{"role": "user", "content": "a"}, CALL], "tools": [{"type": "function"}], "system": "s"},
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "category": "f"},
    PROMPTS_ONLY,
    {"text": "a b"},
    {"input_ids": [4, 5, 6], "labels": [-100, 5, 6], "loss_mask": [0, 1, 1], "attention_mask": [1, 1, 1]},
]


@st.composite
def with_other_bytes(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        put = draw(st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b"{", b"]", b",", b":", b"\r", b"\0", b"&"]))
        data = data[:start] + put + data[start + draw(st.sampled_from([0, 1, 7, len(data)])) :]
    return data


@st.composite
def with_another_value(draw, value):
    def places(part):
        for key in list(part) if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else ():
            yield from ((part, key), *places(part[key]))

    part, key = draw(st.sampled_from(list(places(value := copy.deepcopy(value)))))
    if draw(st.integers(0, 5)):
        part[key] = draw(ODD)
    else:
        del part[key]
    return value


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@pytest.fixture(scope="module")
def read_data(llama_folder):
    source = ModelCheckpoint(llama_folder)

    def read(path):
        """Returns the text of each sample."""
        recipe = load_multi_head_config("eagle3_smollm135m", {"data.path": path}).shared
        samples = []
        for content in UserData(recipe, source):
            samples += tokenize_row(source, {tiny.EOS}, MAX_LENGTH, Counter(), content)
        assert all(len(sample.tokens) <= MAX_LENGTH for sample in samples)
        return [source.tokenizer.decode(sample.tokens) for sample in samples]

    return read


def unless_refused(read, *args):
    """Returns None if the input is refused, and lets any other error fail the test."""
    try:
        return read(*args)
    except InputError as error:
        assert str(error)
        return None


def data_file(name, encoding, compressed):
    whole = CONTAINERS[name](list(map(SHAPES["openai"], PAIRS))).encode(encoding)
    return gzip.compress(whole, mtime=0) if compressed else whole


@pytest.mark.parametrize(("encoding", "compressed"), [("utf-8", False), ("utf-16", True)])
def test_whole_data_is_read(encoding, compressed, read_data, scratch):
    for name in CONTAINERS:
        (scratch / name).write_bytes(data_file(name, encoding, compressed))
        texts = read_data(scratch / name)
        assert len(texts) == len(PAIRS)
        assert all(any(question in text for text in texts) for question, _ in PAIRS)


@settings(max_examples=250)
@given(st.data(), st.sampled_from(list(CONTAINERS)), st.sampled_from(["utf-8", "utf-16"]), st.booleans())
def test_damaged_bytes_of_data(read_data, scratch, data, name, encoding, compressed):
    (scratch / name).write_bytes(data.draw(with_other_bytes(data_file(name, encoding, compressed))))
    unless_refused(read_data, scratch / name)


def test_whole_rows_are_read(read_data, scratch):
    for row in ROWS:
        (scratch / "a.jsonl").write_text(json.dumps(row))
        assert read_data(scratch / "a.jsonl") or row == PROMPTS_ONLY


@given(ODD)
def test_a_column_that_is_not_used_may_hold_a_value_of_any_type(read_data, scratch, value):
    assume(value != "\ud800")  # A lone surrogate is not valid text.
    (scratch / "a.jsonl").write_text(json.dumps(SHAPES["openai"](("2 + 3", "5")) | {"notes": value}))
    assert read_data(scratch / "a.jsonl") == ["<s>user\n2 + 3</s>\n<s>assistant\n5</s>"]


@settings(max_examples=400)
@given(st.sampled_from(ROWS).flatmap(with_another_value))
def test_damaged_rows(read_data, scratch, row):
    (scratch / "a.jsonl").write_text(json.dumps(row))
    unless_refused(read_data, scratch / "a.jsonl")


RECIPES = [
    load_multi_head_config(name).as_dict() for name in ("eagle3_smollm135m", "dflash_qwen3_8b", "compare_smollm135m")
]
RECIPES.append({"base": "eagle3_smollm135m", "export": ["vllm"], "data": {"mix": [{"path": "a", "weight": 1}]}})


@pytest.mark.parametrize("keys", RECIPES)
def test_whole_recipes_are_read(keys, scratch):
    (scratch / "r.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    found = load_multi_head_config(str(scratch / "r.yaml")).as_dict()
    if "base" in keys:
        assert (found["export"], found["data"]["mix"][0]["path"]) == (["vllm"], "a")
    else:
        assert found == keys


@settings(max_examples=200)
@given(st.data(), st.sampled_from(RECIPES), st.booleans())
def test_damaged_recipes(scratch, data, keys, as_bytes):
    text = with_other_bytes(yaml.safe_dump(keys).encode()) if as_bytes else with_another_value(keys).map(yaml.safe_dump)
    (scratch / "r.yaml").write_bytes(drawn if isinstance(drawn := data.draw(text), bytes) else drawn.encode())
    multi_head = unless_refused(load_multi_head_config, str(scratch / "r.yaml"))
    assert multi_head is None or multi_head.shared.train.epochs > 0


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    target = exports.save_target(folder / "target")
    pairs = [
        ("headstart", "eagle3"),
        ("vllm", "eagle3"),
        ("speculators", "dspark"),
        ("medusa", "medusa"),
        ("hydra", "hydra++"),
    ]
    for engine, method in pairs:
        exports.export(folder / engine, target, engine, method)
    return target, [folder / engine for engine, _ in pairs]


def generate(target, folder):
    """Returns the tokens that the target generates with the head in `folder`, or with none."""
    drafter = None
    if folder:
        assert model_card(load_head(folder))
        drafter = build_drafter(parse_drafter(str(folder)), target.source.spec)
    return tiny.decode(target, drafter, [[5, 6]], SamplingParams(3, ignore_eos=True))[0].tokens


@pytest.fixture(scope="module")
def plain_tokens(heads):
    return generate(heads[0], None)


def test_whole_heads_are_served(heads, plain_tokens):
    target, folders = heads
    assert [generate(target, folder) for folder in folders] == [plain_tokens] * len(folders)


@settings(max_examples=300)
@given(st.data())
def test_damaged_heads(heads, plain_tokens, scratch, data):
    target, folders = heads
    shutil.rmtree(scratch / "head", ignore_errors=True)
    folder = shutil.copytree(data.draw(st.sampled_from(folders)), scratch / "head")
    path = data.draw(st.sampled_from(sorted(folder.iterdir())))
    if path.suffix == ".json" and data.draw(st.integers(0, 4)):
        path.write_text(json.dumps(data.draw(with_another_value(json.loads(path.read_text())))))
    else:
        path.write_bytes(data.draw(with_other_bytes(path.read_bytes()[:600])) + path.read_bytes()[600:])
    tokens = unless_refused(generate, target, folder)
    assert tokens == plain_tokens or (tokens is None and path.name not in UNREAD_FILES)
