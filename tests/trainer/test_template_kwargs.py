"""Tests `chat_template_kwargs` as a recipe key and as a column of the data, up to the head's record and card."""

import json
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from decode import InputError
from decode.eval.prompts import read_questions
from heads.formats.native import SavedHead
from spec_common.data import row_formats
from spec_common.data.template_kwargs import MAX_RECORDED, TemplateKwargsCounter
from tests.support import tiny
from tests.support.chats import write
from tests.support.reply_server import serve
from tests.support.stopped_runs import stopped_fit
from trainer.cli import main
from trainer.config.loader import load_multi_head_config
from trainer.data.generation import shard_generator
from trainer.data.shards import read_shard

TEMPLATE = tiny.CHATML + "{% if add_generation_prompt %}[{{ Mood }} {{ enable_thinking }}]{% endif %}"
KEY = "data.chat_template_kwargs"
CALM = {"Mood": "calm", "enable_thinking": False}
ROWS = [{"prompt": f"calm {n}", "completion": "ok"} for n in range(14)] + [
    {"prompt": f"thinks {n}", "completion": "ok", "chat_template_kwargs": {"enable_thinking": True}} for n in range(8)
]
ENDINGS = {"calm": "assistant\n[calm False]", "thinks": "assistant\n[calm True]"}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.load(tiny.save_model(tmp_path_factory.mktemp("model"), template=TEMPLATE), "float32")


@pytest.fixture
def flags(recipe_file, target, tmp_path):
    given = ["--recipe", recipe_file, "--target.model", target.source.name]
    return [*given, "--data.path", write(tmp_path / "rows.jsonl", ROWS), "--data.max_reply_tokens=4"]


@pytest.fixture
def fit(flags, tmp_path):
    small = ["--train.batch_tokens=128", "--validation.max_tokens=4", "--validation.timed_prompts=1"]
    return ["fit", *flags, *small, "--output", str(tmp_path / "run"), "--resume"]


def assert_rendered_by_row(target, prompts):
    kinds = set()
    for text in map(target.source.tokenizer.decode, prompts):
        kind = text.split()[1]
        assert ENDINGS[kind] in text
        kinds.add(kind)
    assert kinds == ENDINGS.keys()


def test_a_run_renders_resumes_and_records_with_them(fit, target, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "*")
    run = tmp_path / "run"
    with serve(target) as server:
        fit += ["--data.server", server.url, "--validation.prompts=8"]
        stopped_fit([*fit, f"--{KEY}", json.dumps(CALM)], step=2)
        assert_rendered_by_row(target, [body["prompt"] for body in server.requests])
        for other in ([], [f"--{KEY}", json.dumps(CALM | {"enable_thinking": True})]):
            with pytest.raises(InputError, match=f"different recipe: {KEY} was"):
                main.main([*fit, *other])
        main.main([*fit, f"--{KEY}", json.dumps(CALM)])

    held_out = read_questions(run / "validation.jsonl")
    assert_rendered_by_row(target, [question.prompt(target.source) for question in held_out])
    thinking = CALM | {"enable_thinking": True}
    assert SavedHead.load(run / "head").training["chat_template_kwargs"] == [CALM, thinking]
    card = (run / "head" / "README.md").read_text()
    assert f"    {json.dumps(CALM)}\n    {json.dumps(thinking)}" in card
    flag = f"--chat-template-kwargs {shlex.quote(json.dumps(CALM))}"
    assert flag in card and flag in capsys.readouterr().out
    assert load_multi_head_config(str(run / "recipe.yaml")).shared.data.chat_template_kwargs == CALM


def test_a_run_from_before_the_column_was_read_resumes_on_its_own_samples(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(shard_generator, "KEY_PREFIX", "chats-2:")
        earlier.setattr(row_formats, "_take_template_kwargs", lambda row: None)
        stopped_fit(fit, step=2)
    (shard,) = (tmp_path / "run" / "data").iterdir()
    keys = [sample.key for sample in read_shard(shard)]
    main.main(fit)
    assert [sample.key for sample in read_shard(shard)] == keys
    assert SavedHead.load(tmp_path / "run" / "head").training["chat_template_kwargs"] == [{}]


@pytest.mark.parametrize("replies", ["data", "target"])
def test_the_preview_uses_them(replies, flags, target, capsys):
    main.main(["data", *flags, f"--{KEY}", json.dumps(CALM), "--data.replies", replies, "--json"])
    assert_rendered_by_row(target, [json.loads(line)["input_ids"] for line in capsys.readouterr().out.splitlines()])


def test_names_and_types_survive_a_file_a_flag_and_python(recipe_file, tmp_path):
    wanted = {"Budget": 512, "a.b": "7", "deep": {"Off": False}}
    path = tmp_path / "own.yaml"
    path.write_text(f"base: {recipe_file}\n{KEY}: {json.dumps(wanted)}")
    for name, overrides in ((path, []), (recipe_file, [f"--{KEY}", json.dumps(wanted)]), (recipe_file, {KEY: wanted})):
        assert load_multi_head_config(str(name), overrides).shared.data.chat_template_kwargs == wanted
    for reset in ("null", "{}"):
        assert load_multi_head_config(str(path), [f"--{KEY}", reset]).shared.data.chat_template_kwargs is None
    path.write_text(f"base: {recipe_file}\n{KEY}: {{date: 2025-01-01}}")
    with pytest.raises(InputError, match="Put it in quotes"):
        load_multi_head_config(str(path))


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("value", "message"), [("{Mood", "not valid JSON"), ("calm", "a mapping"), ('{"mood": 1}', "does not read")]
)
def test_a_bad_key_is_refused(value, message, dry_run, fit):
    with pytest.raises(InputError, match=message):
        main.main([*fit, f"--{KEY}", value, *dry_run])


@pytest.mark.parametrize(("value", "message"), [([1], "is not an object"), ({"mood": 1}, "does not read")])
def test_a_bad_column_is_a_bad_row(value, message, fit, tmp_path):
    write(tmp_path / "rows.jsonl", [*ROWS, {"prompt": "Hi", "chat_template_kwargs": value}])
    with pytest.raises(InputError, match=f"line 23: .*{message}"):
        main.main(fit)


def test_the_column_is_read_from_tables(tmp_path):
    cells = [{"Mood": "calm"}, {"enable_thinking": False}, None]
    pq.write_table(pa.table({"prompt": ["Hi"] * 3, "chat_template_kwargs": cells}), tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text(
        'prompt,chat_template_kwargs\nHi,"{""Mood"": ""calm""}"\nHi,{\'enable_thinking\': False}\nHi,\n'
    )
    for name in ("rows.parquet", "rows.csv"):
        assert [question.template_kwargs for question in read_questions(tmp_path / name)] == cells


def test_variables_that_differ_in_every_row_are_not_recorded():
    counter = TemplateKwargsCounter()
    for number in range(MAX_RECORDED):
        counter.add({"date": number})
    assert len(counter.most_common()) == MAX_RECORDED
    counter.add({"date": -1})
    assert counter.most_common() == []
