"""Tests, through `trainer data`, that the same chats give the same tokens and mask, however they were saved."""

import gzip
import json
import re

import pytest

from decode import InputError
from decode.eval.prompts import read_questions, write_questions
from decode.model.checkpoint import ModelCheckpoint
from spec_common.data import readers
from spec_common.data.row_formats import parse_row
from tests.support import tiny
from tests.support.chats import write
from tests.support.data_files import CONTAINERS, PAIRS, SHAPES, turns
from trainer.cli import main

SAVED = {
    "plain": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "unmarked utf-16": lambda text: text.encode("utf-16-be"),
    "gz": lambda text: gzip.compress(text.replace("\n", "\r\n").encode()),
}


@pytest.fixture(scope="module")
def source(llama_folder):
    return ModelCheckpoint(llama_folder)


@pytest.fixture
def seen(recipe_file, source, capsys, monkeypatch):
    def run(path, *flags, model=source):
        monkeypatch.setattr("trainer.cli.show_data.ModelCheckpoint", lambda *_, **__: model)
        roomy = ["--data.max_length=256", "--json"]
        main.main(["data", "--recipe", recipe_file, "--data.path", str(path), *roomy, *flags])
        printed, run.log = capsys.readouterr()
        return [(row["input_ids"], row["loss_mask"]) for row in map(json.loads, printed.splitlines())]

    return run


def learnt(samples, source):
    return [source.tokenizer.decode([x for x, flag in zip(ids, mask, strict=True) if flag]) for ids, mask in samples]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_container_and_variant_gives_the_same_ids_and_mask(shape, seen, source, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK", 40)  # so that rows straddle what is read at once
    rows, encode, expected = list(map(SHAPES[shape], PAIRS)), source.tokenizer.encode, []
    for asked, reply in PAIRS:
        prompt, labels = encode(f"<s>user\n{asked}</s>\n<s>assistant\n"), encode(f"{reply}</s>")
        expected.append((prompt + labels, [0] * len(prompt) + [1] * len(labels)))

    for name, contain in CONTAINERS.items():
        for variant, save in SAVED.items():
            (path := tmp_path / (f"{name}.gz" if variant == "gz" else name)).write_bytes(save(contain(rows)))
            assert seen(path) == expected, (name, variant)

    (folder := tmp_path / "folder").mkdir()
    for name, part in (("2.jsonl", rows[1:]), ("1.jsonl", rows[:1]), ("README.md", ["stray"]), (".hidden.json", [1])):
        write(folder / name, part)
    assert seen(folder / "*.jsonl") == seen(folder) == expected and "README.md" in seen.log
    assert (
        seen(write(tmp_path / "ids.jsonl", [{"input_ids": ids, "loss_mask": mask} for ids, mask in expected]))
        == expected
    )
    assert [question.turns for question in read_questions(folder)] == [pair[:1] for pair in PAIRS]

    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert seen(tmp_path / "a.parquet") == expected


@pytest.mark.parametrize(
    ("name", "content", "asked"),
    [
        ("a.csv", 'id,prompt\n1,a\n2,"b\nquestion,answer\nc,d"\n', [("a",), ("b\nquestion,answer\nc,d",)]),
        ("a.csv", 'prompt\n"b\nquestion,answer\nc,d"\n', [("b\nquestion,answer\nc,d",)]),
        ("a.csv", "prompt\na\nquestion, answer\nb\n", [("a",), ("question, answer",), ("b",)]),
        ("a.csv", "Prompts,\n\nid,prompt\n1,a\n", [("a",)]),
        ("a.csv", 'id, prompt\n1, "a, b"\n', [("a, b",)]),
        ("a.csv", "turns\n['a 1 2' \"b's\"]\n", [("a 1 2", "b's")]),
        ("a.json", '{"prompt": "a",\n "id": 1}\n{"prompt": "b",\n "id": 2}', [("a",), ("b",)]),
        ("a.jsonl", '{"prompt": ["Write it.", "Shorten it."]}', [("Write it.", "Shorten it.")]),
        ("a.jsonl", '{"instruction": "Sum up", "context": "Rain", "input": NaN}', [("Sum up\n\nRain",)]),
    ],
)
def test_look_alikes_are_read_as_they_were_meant(name, content, asked, tmp_path):
    (tmp_path / name).write_text(content)
    assert [question.turns for question in read_questions(tmp_path / name)] == asked


def test_a_question_keeps_its_system_prompt_and_tools(tmp_path):
    tools = [{"type": "function", "function": {"name": "add"}}]
    asked = read_questions(write(tmp_path / "a.jsonl", [{"system_prompt": "Be kind", "query": "?", "tools": tools}]))
    write_questions(tmp_path / "b.jsonl", asked)
    (again,), model = (
        read_questions(tmp_path / "b.jsonl"),
        ModelCheckpoint(tiny.save_model(tmp_path, template=TEMPLATES["chatml"])),
    )
    assert model.tokenizer.decode(again.prompt(model)).startswith("<s>tools\nadd</s><s>system\nBe kind")


def test_a_turn_of_no_weight_is_not_learnt(seen, source, tmp_path):
    asked, reply = turns(["Hi", "Wrong"])
    rows = [{"messages": [asked, reply | {"weight": 0}, *turns(["No", "Right"])]}]
    assert learnt(seen(write(tmp_path / "a.jsonl", rows)), source) == ["Right</s>"]


def test_a_stray_quote_is_one_bad_row_and_unused_fields_are_named(seen, tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\treply\tchosen\n"Hi" in French?\ta\tb\nHo\tc\td\n')
    assert len(seen(tmp_path / "a.tsv", "--data.skip_bad_rows=true")) == 1
    assert "a.tsv: chosen" in seen.log and "a.tsv: 1" in seen.log


def test_invalid_bytes_do_not_matter_in_an_unused_column_or_a_skipped_row(seen, source, tmp_path):
    (tmp_path / "a.csv").write_bytes("prompt,reply,author\nHi,One,René\nHo,café,Al\nHu,Two,Al\n".encode("cp1252"))
    assert learnt(seen(tmp_path / "a.csv", "--data.skip_bad_rows=true"), source) == ["One</s>", "Two</s>"]
    assert "line 3: its byte 0xe9" in seen.log


def test_text_parts_are_joined_as_the_server_joins_them_and_alternative_answers_are_not(seen, source, tmp_path):
    parts = [{"type": "text", "text": text} for text in "ab"]
    rows = [{"prompt": "Hi", "reply": parts}, {"question": "Where?", "answer": ["Oslo", "Norway"]}]
    assert learnt(seen(write(tmp_path / "a.jsonl", rows)), source) == ["a\nb</s>", "Oslo</s>"]
    assert "a.jsonl: answer[1:]" in seen.log


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": {"en": "Hi"}}, "prompt is not text: it is an object"),
        ({"query": "Hi", "answer": {"text": ["a"]}}, "answer is not text"),
        ({"instruction": "Add", "input": [1, 2]}, "input is not text: it is a list"),
        ({"prompt": "Hi", "system_prompt": ["a"]}, "system_prompt is not text"),
        ({"turns": ["Hi", None]}, "turns[1] is not text: it is missing"),
        ({"prompt": "Hi", "history": [["a", {}]]}, "history[0][1] is not text"),
        ({"prompt": "Hi", "tools": "add"}, "tools is not a list of objects"),
        ({"conversation": "Hi"}, "conversation is not a list"),
        ({"conversations": [{"from": "human", "value": {"a": 1}}]}, "conversations[0].value is not text"),
        ({"conversations": [{"from": "function_call", "value": "add"}]}, "conversations[0].value[0] is not an object"),
        ({"messages": [*turns("ab"), "Hi"]}, "messages[2] is not an object"),
        ({"messages": [{"speaker": "user", "content": "Hi"}]}, "messages[0] has no role"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "no text in messages[0].content"),
        ({"messages": [{"role": "user", "content": ["a", {"type": "text"}]}]}, "messages[0].content[1].text is not"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": 1}]}]}, "messages[0].tool_calls[0] has no name"),
    ],
)
def test_an_error_names_its_field(row, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_row(row)


def test_labels_and_padding_give_a_mask(seen, tmp_path):
    row = {"input_ids": [0, 5, 6, 7, 8], "labels": [-100, -100, -100, 7, 8], "attention_mask": [0, 1, 1, 1, 1]}
    assert seen(write(tmp_path / "a.jsonl", [row])) == [([5, 6, 7, 8], [0, 0, 1, 1])]


def test_the_target_answers_a_lone_prompt_in_any_container(seen, tmp_path):
    (tmp_path / "a.csv").write_text('Prompt\nHello, you\n"Say ""no"""\n')
    rows = [{"turns": ["Hello, you"], "category": "qa"}, 'Say "no"']
    (_, mask), _ = found = seen(tmp_path / "a.csv")
    assert found == seen(write(tmp_path / "a.jsonl", rows)) and sum(mask) > 1


def test_a_templated_text_gets_no_second_first_token(seen, tmp_path):
    from tokenizers.processors import TemplateProcessing

    base = ModelCheckpoint(tiny.save_model(tmp_path, template=None))
    base.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    found = seen(write(tmp_path / "a.jsonl", [{"text": "Rain"}, {"text": "<s>Rain"}]), model=base)
    assert learnt(found, base) == ["<s>Rain"] * 2
    chat = seen(write(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "Hey"}]), model=base)
    assert learnt(chat, base) == ["\n\nHey</s>"]


CALL = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TOOLS = "{% for t in tools or [] %}<s>tools\n{{ t.function.name }}</s>{% endfor %}"
THINKS = "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
TEMPLATES = {
    "chatml": TOOLS + tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}" + CALL),
    "llama 3": "<s>"
    + TOOLS
    + "{% for m in messages %}[{{ m.role }}]\n\n{{ m.content | trim }}"
    + CALL
    + "</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n\n{% endif %}",
    "thinking": TOOLS + tiny.CHATML.replace("{{ m.content }}", THINKS + "{{ m.content }}" + CALL),
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_labels_are_the_replies_and_their_end_marks(template, seen, tmp_path):
    model = ModelCheckpoint(tiny.save_model(tmp_path, template=TEMPLATES[template]))
    call, tools = {"name": "add", "arguments": '{"a": 2}'}, [{"type": "function", "function": {"name": "add"}}]
    before = [
        {"role": "developer", "content": "Be kind"},
        {"role": "user", "content": "<s>assistant\n[assistant]\n\n?"},
    ]
    after = [{"role": "assistant", "content": "One", "reasoning_content": "hm"}, *turns(["More", "Two"])]
    calls = (
        [{"role": "assistant", "content": "", "function_call": call}, {"role": "function", "content": "4"}],
        [
            {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "function": call}]},
            {"role": "tool", "content": "4"},
        ],
        [
            {"from": "function_call", "value": json.dumps(call | {"arguments": {"a": 2}})},
            {"from": "observation", "value": "4"},
        ],
    )
    rows = [
        {"messages": before + one + after, "tools": given}
        for one, given in zip(calls, (tools, tools, json.dumps(tools)), strict=True)
    ]
    found = seen(write(tmp_path / "a.jsonl", rows), model=model)
    first = found[: len(found) // 3]
    thought = "<think>hm</think>" if template == "thinking" else ""
    assert found == first * 3 and "".join(learnt(first, model)) == f'add{{"a": 2}}</s>{thought}One</s>Two</s>'
    assert "tools\nadd" in model.tokenizer.decode(first[0][0]) and len(first) == 1 + bool(thought)


def test_what_is_left_out_is_counted(seen, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "add"}]}
    rows = [{"messages": [turns(PAIRS[0])[0], call]}, {"prompt": "Hi", "completion": "long" * 99}, {"prompt": "Hi"}]
    assert len(seen(write(tmp_path / "a.jsonl", rows), "--data.replies=data")) == 2
    for count in (
        "tool calls that the template leaves out: 1",
        "cut at data.max_length: 1",
        "without a reply dropped: 1",
    ):
        assert count in seen.log


def test_samples_are_shown_with_counts_and_lengths_and_stay_text(recipe_file, tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", [{"prompt": "[red]\x1b[2J", "completion": "ok"}] * 5)
    main.main(["data", "--recipe", recipe_file, "--data.path", path])
    shown = capsys.readouterr().out
    assert shown.count("[red]\\x1b[2J</s>\n<s>assistant\n[[ok</s>]]") == 3 and "\x1b" not in shown
    assert "Tokens learnt in 5 samples: 15 in all; min 3, median 3" in shown


def test_held_out_rows_are_not_counted_and_too_few_are_foreseen(recipe_file, tmp_path, capsys):
    for count, expected in ((10, "Tokens in 6 samples"), (3, "`fit` will refuse this: validation.prompts is 4")):
        path = write(tmp_path / "a.jsonl", [{"prompt": f"Q{n}", "completion": "ok"} for n in range(count)])
        main.main(["data", "--recipe", recipe_file, "--data.path", path])
        assert expected in "".join(capsys.readouterr())


def test_without_data_it_shows_what_the_target_generates(recipe_file, capsys):
    main.main(["data", "--recipe", recipe_file, "--json"])
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert len(rows) > 15 and sum(row["held_out"] for row in rows) == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "no rows"),
        ("a.xlsx", "PK", "unsupported file type"),
        ("a.jsonl", '{"prompt": "a"}\n{"messages": [{"role": "robot", "content": "a"}]}', "line 2: the role 'robot'"),
        ("a.jsonl", '{"frage": "Hi"}', r"line 1: it has no chat, prompt or text in its fields \(frage\)"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "of the type image"),
        ("a.jsonl", '{"prompt": "a", "response": "b", "output": "c"}', "both response and output"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "two fields named prompt"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', r"line 1: it has a lone surrogate \(U\+D83D\)"),
        ("a.jsonl", '{"input_ids": [1, 300]}', "from 0 to 299"),
        ("a.jsonl", '{"input_ids": [1, 2], "loss_mask": [1]}', "loss_mask has 1 entries"),
        ("a.jsonl", '{"prompt": "a", "tools": [{"a": ' + "[" * 70 + "]" * 70 + "}]}", "more than 64 levels"),
        ("a.jsonl", '{"prompt": ' + "[" * 5000, "line 1: .*(too deeply|not JSON)"),
        ("a.jsonl", '{"prompt": "' + "a" * 9000 + '"}', "line 1: .*the limit for one row"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "' + "a" * 99000 + '"}]', "line 2: .*the limit for one row"),
        ("a.json", '[{"prompt": "a"},\n{"prompt" "b"}]', "line 2: it is not JSON"),
        ("a.json", '[{"prompt": "a"},\n', "line 2: the array has no end"),
        ("a.csv", "Hello\nworld\n", "line 1: no header"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\n', "line 3: its quotes"),
        ("a.csv", "prompt\nok\ncafé\n".encode("cp1252"), "line 3: its byte 0xe9 is not valid UTF-8"),
        ("a.txt", ("ok\n" * 500 + "café").encode("cp1252"), "line 501: .*UTF-8"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"image": "a.png"}]}]}', "of the type image"),
        ("a.jsonl", '{"prompt": "a", "images": ["a.png"]}', "has an image"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "text", "content": "a"}]}]}', "is not text"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 99, mtime=0)[:-9], "cut short"),
        ("a.jsonl", '{"prompt": "a"}'.encode("utf-16")[:-1], r"a\.jsonl: it is not valid UTF-16"),
        ("a.parquet", "PAR1", r"a\.parquet"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_or_ambiguous_file_is_named_with_its_line(name, content, message, seen, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_CHARACTERS", 8000)
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        seen(tmp_path / name)


def test_a_chat_that_the_template_refuses_is_named(seen, tmp_path):
    picky = "{% if messages[0].role != 'user' %}{{ raise_exception('Users first') }}{% endif %}" + tiny.CHATML
    rows = [{"messages": turns(PAIRS[0])}, {"messages": turns(PAIRS[0])[::-1]}]
    with pytest.raises(InputError, match=r"line 2: The chat template .* Users first"):
        seen(write(tmp_path / "a.jsonl", rows), model=ModelCheckpoint(tiny.save_model(tmp_path, template=picky)))
