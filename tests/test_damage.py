"""Whatever is done to a file, it is either read or refused with an `InputError`."""

import copy
import gzip
import json
import shutil
from collections import Counter
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from decode import InputError, SamplingParams
from decode.drafters.names import build_drafter, parse_drafter
from decode.source import ModelSource
from heads.formats.read import load_head
from tests import exports, tiny
from tests.trainer.test_data_shapes import CONTAINERS, PAIRS, SHAPES
from trainer.card import model_card
from trainer.data.encoding import encoded
from trainer.data.sources import UserData
from trainer.recipe_files import load_lineup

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
ROWS = [
    *(shape(PAIRS[2]) for shape in SHAPES.values()),
    {"messages": [{"role": "user", "content": "a"}, CALL], "tools": [{"type": "function"}], "system": "s"},
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "category": "f"},
    {"turns": ["a", "b"]},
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
    source = ModelSource(llama_folder)

    def read(path):
        recipe = load_lineup("eagle3_smollm135m", {"data.path": path}).shared
        with suppress(InputError):
            for content in UserData(recipe, source):
                assert all(len(sample.tokens) <= 64 for sample in encoded(source, {tiny.EOS}, 64, Counter(), content))

    return read


@settings(max_examples=250)
@given(st.data(), st.sampled_from(list(CONTAINERS)), st.sampled_from([str.encode, lambda text: text.encode("utf-16")]))
def test_damaged_bytes_of_data(read_data, scratch, data, name, encode):
    whole = encode(CONTAINERS[name](list(map(SHAPES["openai"], PAIRS))))
    (scratch / name).write_bytes(
        data.draw(with_other_bytes(gzip.compress(whole, mtime=0) if len(name) % 3 == 0 else whole))
    )
    read_data(scratch / name)


@settings(max_examples=400)
@given(st.sampled_from(ROWS).flatmap(with_another_value))
def test_damaged_rows(read_data, scratch, row):
    (scratch / "a.jsonl").write_text(json.dumps(row))
    read_data(scratch / "a.jsonl")


RECIPES = [load_lineup(name).as_dict() for name in ("eagle3_smollm135m", "dflash_qwen3_8b", "compare_smollm135m")]
RECIPES.append({"base": "eagle3_smollm135m", "export": ["vllm"], "data": {"mix": [{"path": "a", "weight": 1}]}})


@settings(max_examples=200)
@given(st.data(), st.sampled_from(RECIPES), st.booleans())
def test_damaged_recipes(scratch, data, keys, as_bytes):
    text = with_other_bytes(yaml.safe_dump(keys).encode()) if as_bytes else with_another_value(keys).map(yaml.safe_dump)
    (scratch / "r.yaml").write_bytes(drawn if isinstance(drawn := data.draw(text), bytes) else drawn.encode())
    with suppress(InputError):
        assert load_lineup(str(scratch / "r.yaml")).shared.train.epochs > 0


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


@settings(max_examples=300)
@given(st.data())
def test_damaged_heads(heads, scratch, data):
    target, folders = heads
    shutil.rmtree(scratch / "head", ignore_errors=True)
    folder = shutil.copytree(data.draw(st.sampled_from(folders)), scratch / "head")
    path = data.draw(st.sampled_from(sorted(folder.iterdir())))
    if path.suffix == ".json" and data.draw(st.integers(0, 4)):
        path.write_text(json.dumps(data.draw(with_another_value(json.loads(path.read_text())))))
    else:
        path.write_bytes(data.draw(with_other_bytes(path.read_bytes()[:600])) + path.read_bytes()[600:])
    with suppress(InputError):
        assert model_card(load_head(folder))
        drafter = build_drafter(parse_drafter(str(folder)), target.source.spec)
        assert tiny.decode(target, drafter, [[5, 6]], SamplingParams(3, ignore_eos=True))[0].finish_reason == "length"
