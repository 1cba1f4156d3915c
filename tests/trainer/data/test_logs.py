"""Tests that logs are read as people save them, and that validation asks for their later turns."""

import csv
import json
import random
from contextlib import suppress
from copy import deepcopy

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from decode import InputError
from decode.eval.prompts import read_questions, write_questions
from spec_common.data.row_formats import parse_row
from tests.support.chats import user, write
from trainer.config.first_rows import check_first_rows
from trainer.config.loader import load_multi_head_config
from trainer.data.chat_samples import reply_positions
from trainer.data.sources import UserData
from trainer.data.split import Prompts, hold_out

SCHEMA = {"type": "object", "properties": {"pier": {"type": "integer"}}}
FUNCTION = {"name": "tide", "description": "Reads a gauge", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"pier":3}'}}
CHAT_REQUEST = {
    "model": "m",
    "messages": [
        {"role": "system", "content": "Be brief"},
        *user("Tide?"),
        {"role": "assistant", "content": "Looking", "reasoning_content": "hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "2 m"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
RESPONSES_REQUEST = {
    "model": "m",
    "instructions": "Be brief",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking"}]},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "2 m"},
    ],
    "tools": [{"type": "function", "strict": True, **FUNCTION}],
    "text": {"format": {"type": "text"}},
}
ANTHROPIC_REQUEST = {
    "model": "m",
    "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        *user("Tide?"),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "hm", "signature": "s"},
                {"type": "text", "text": "Looking"},
                {"type": "tool_use", "id": "c1", "name": "tide", "input": {"pier": 3}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "2 m"}]},
    ],
    "tools": [{"name": "tide", "description": "Reads a gauge", "input_schema": SCHEMA}],
}


def completion(text, finish_reason="stop"):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text}}
    return ChatCompletion(id="a", created=1, model="m", object="chat.completion", choices=[choice]).model_dump()


TEXT_PART = {"type": "output_text", "text": "High", "annotations": []}
RESPONSE = Response(
    id="a",
    created_at=1,
    model="m",
    object="response",
    status="completed",
    output=[{"type": "message", "id": "b", "role": "assistant", "status": "completed", "content": [TEXT_PART]}],
    parallel_tool_calls=True,
    tool_choice="auto",
    tools=[],
).model_dump()
ANTHROPIC_MESSAGE = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "High"}]}
CALLS = {
    "chat": (CHAT_REQUEST, completion("High")),
    "responses": (RESPONSES_REQUEST, RESPONSE),
    "anthropic": (ANTHROPIC_REQUEST, ANTHROPIC_MESSAGE),
}
EXPECTED, _ = parse_row(CHAT_REQUEST | {"completion": "High"})


def saved_forms(request, response):
    return [
        {"request": request, "response": response, "status": 200, "error": None},
        {"Request Body": json.dumps(request), "response_body": json.dumps(response)},
        {"request": {"url": "/v1/x", "body": json.dumps(request)}, "response": {"status_code": 200, "body": response}},
        {"params": request, "result": {"type": "succeeded", "message": response}},
        request | {"response": response},
    ]


@pytest.fixture
def read(recipe_file, llama):
    def read(path, **data):
        keys = {"data": {"max_length": 256, **({"path": str(path)} if path else {}), **data}}
        read.recipe = load_multi_head_config(recipe_file, keys).shared
        check_first_rows(read.recipe.data)
        return UserData(read.recipe, llama.source)

    return read


@pytest.mark.parametrize("api", CALLS)
def test_every_api_in_every_form_gives_the_same_chat_and_question(api, tmp_path):
    rows = saved_forms(*CALLS[api])
    for row in rows:
        untouched = deepcopy(row)
        chat, _ = parse_row(row)
        assert (chat.messages, chat.tools, chat.notes) == (EXPECTED.messages, EXPECTED.tools, ())
        assert row == untouched
    for question in read_questions(write(tmp_path / "log.jsonl", rows)):
        assert (question.messages(), question.tools) == (EXPECTED.messages[:-1], EXPECTED.tools)


def turns_of(row):
    return [(message["role"], message["content"]) for message in parse_row(row)[0].messages]


def test_instructions_a_prefill_and_words_beside_a_tool_result_stay():
    expected = [("system", "A"), ("user", "B"), ("assistant", "High")]
    assert turns_of({"instructions": "A", "input": "B", "output": RESPONSE["output"]}) == expected
    assert turns_of({"instructions": "A", "input": "B", "output": "High"}) == expected
    assert turns_of({"instructions": "A", "input": [{"role": "developer", "content": "B"}]}) == [("system", "A\nB")]
    prefilled = {"messages": [*user("B"), {"role": "assistant", "content": "Very "}]}
    assert turns_of({"request": prefilled, "response": ANTHROPIC_MESSAGE})[1:] == [("assistant", "Very High")]
    blocks = [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "2"}]}, "And?"]
    assert turns_of([{"role": "user", "content": blocks}]) == [("tool", "2"), ("user", "And?")]


def test_what_cannot_be_used_is_counted_by_name(read, tmp_path, capsys):
    asked = {"messages": user("Hi")}
    hidden = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
    rows = [
        {"request": asked, "response": {"error": {"message": "Slow down"}}},
        {"request": asked, "status_code": "503", "response": "Bad gateway"},
        {"request": asked, "response": json.dumps({"type": "error", "error": {"type": "overloaded_error"}})},
        {"input": "Hi", "response": RESPONSE | {"status": "failed"}},
        {"url": "/v1/embeddings", "body": {"input": "Hi"}},
        {"request": {"prompt": "Hi"}, "response": {"choices": [{"text": "Ho"}]}},
        {"input": "Hi", "previous_response_id": "a"},
        {"request": asked, "response": 'data: {"choices": []}'},
        {"request": asked, "response": completion("Ho", "length")},
        {"input": [*user("Hi"), hidden], "tools": [{"type": "web_search"}]},
    ]
    path = write(tmp_path / "log.jsonl", rows)
    for reader in (read, read_questions):
        assert len(reader(path)) == 3
        log = " ".join(capsys.readouterr().err.split())
        for count in ("failed requests: 4", "than a chat's: 2", "(previous_response_id): 1", "prompts only: 1"):
            assert count in log
        assert "cut off: 1" in log and "summarised, and is left out: 1" in log and "'web_search', which" in log
    with pytest.raises(InputError, match=r"Skipped failed requests: 2\. .* no rows"):
        read(write(tmp_path / "failed.jsonl", rows[:2]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}], "instructions": "A"}, "type input_image"),
        ([{"role": "user", "content": [{"type": "tool_result", "content": [{"type": "image"}]}]}], "type image"),
        ({"body": {"input": [*user("Hi"), {"type": "item_reference"}]}}, r"input\[1\] is an item of the type item_ref"),
        ({"body": {"input": [{"type": "item_reference", "id": "a"}]}}, "type item_reference"),
    ],
)
def test_what_is_not_text_is_refused_by_name(row, message):
    with pytest.raises(InputError, match=message):
        parse_row(row)


def test_a_mangled_log_row_is_read_or_refused_without_a_traceback():
    generator = random.Random(0)
    rows = [json.dumps(row) for call in CALLS.values() for row in saved_forms(*call)]

    def slots(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from slots(value[key])

    num_read = 0
    for _ in range(2000):
        row = json.loads(generator.choice(rows))
        for container, key in generator.sample(list(slots(row)), 2):
            container[key] = deepcopy(generator.choice([None, 7, "", "x", [], {}, [7], [{}], {"a": 1}, [[]], True]))
        with suppress(InputError):
            chat, _ = parse_row(row)
            assert all(isinstance(message["content"], str) for message in chat.messages)
            num_read += 1
    assert 0 < num_read < 2000


def test_a_batch_is_paired_by_its_ids(read, tmp_path, capsys):
    (folder := tmp_path / "batch").mkdir()
    lines = [{"custom_id": name, "url": "/v1/chat/completions", "body": {"messages": user(name)}} for name in "abcd"]
    outputs = [{"custom_id": name, "response": {"body": completion(name * 2)}, "error": None} for name in "ba"]
    outputs += [{"custom_id": name, "response": None, "error": {"code": "batch_expired"}} for name in "ac"]
    with pytest.raises(InputError, match=r"line 1: it is a batch's output line.*input file"):
        read(write(folder / "output.jsonl", outputs))
    write(folder / "requests.jsonl", lines)
    texts = [[message["content"] for message in chat.messages] for chat in read(folder)]
    assert texts == [["a", "aa"], ["b", "bb"], ["d"]] and "failed requests: 1" in capsys.readouterr().err
    assert [question.turns for question in read_questions(folder)] == [("a",), ("b",), ("d",)]
    write(folder / "second.jsonl", lines)
    with pytest.raises(InputError, match="2 input lines have its custom_id 'a'"):
        read(folder)


def test_a_whole_row_with_a_custom_id_is_no_output_line(tmp_path):
    asked = {"messages": user("Hi")}
    prompts = [{"request_body": asked}, {"Request": asked}, {"Body": asked}, {"Prompt": "Hi"}]
    rows = [{"custom_id": "a", "response": "Ho", **prompt} for prompt in prompts]
    assert [question.turns for question in read_questions(write(tmp_path / "log.jsonl", rows))] == [("Hi",)] * 4


def test_a_field_is_found_through_lists_json_strings_and_dotted_names(read, tmp_path):
    nested = write(tmp_path / "a.jsonl", [{"text": "x", "Spans": [{"llm.call": json.dumps({"chat": user("A")})}]}])
    with (tmp_path / "b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["when", "payload"], [1, json.dumps({"request": {"messages": user("B")}})]])
    mix = [{"path": nested, "field": "spans.0.llm.call.chat"}, {"path": file.name, "field": "payload"}]
    assert [chat.messages for chat in read(None, mix=mix)] == [user("A"), user("B")]
    with pytest.raises(InputError, match=r"line 1: it has nothing at spans\.0\.x, .*\(the fields are llm\.call\)"):
        read(nested, field="spans.0.x")
    with pytest.raises(InputError, match="empty name"):
        read(nested, field="spans..x")


def log_of_chat(number):
    """Returns the three requests of one chat, in which the second follows a tool's result."""
    call = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": "c1", "content": f"{number} m"}
    chat = [
        *user(f"Tide {number}?"),
        call,
        result,
        {"role": "assistant", "content": "High"},
        *user("Thanks" if number % 2 else f"Bye {number}"),
    ]
    chat.append({"role": "assistant", "content": "Bye"})
    return [
        {"request": {"messages": chat[:end]}, "response": {"choices": [{"message": chat[end]}]}} for end in (1, 3, 5)
    ]


def test_a_turn_that_later_requests_repeat_is_learnt_once(read, tmp_path, capsys):
    rows = log_of_chat(0)[::-1] + log_of_chat(1)[2:]
    learnt = [list(reply_positions(chat)) for chat in read(write(tmp_path / "log.jsonl", rows))]
    assert learnt == [[5], [3], [1], [1, 3, 5]] and "learnt once: 3" in capsys.readouterr().err


def test_later_turns_are_validated_and_no_request_of_their_chats_is_trained_on(read, llama, tmp_path):
    source = llama.source
    data = read(write(tmp_path / "log.jsonl", [row for number in range(30) for row in log_of_chat(number)]))
    read.recipe.validation.prompts = 24
    held_out = hold_out(data.questions, source, read.recipe)
    assert {len(question.messages()) for question in held_out} == {1, 3, 5}
    assert not any("Thanks" in question.user_turns for question in held_out)

    write_questions(tmp_path / "validation.jsonl", held_out)
    again = read_questions(tmp_path / "validation.jsonl")
    assert again == held_out
    longest = max(again, key=lambda question: len(question.history))
    assert longest.history[1]["tool_calls"][0]["function"]["arguments"].given_as == '{"pier":3}'

    prompts = Prompts(source)
    keys = prompts.normalised_prompts(again)
    trained = [chat.messages[0]["content"] for chat in data if not prompts.exclusion_reason(chat, keys)]
    assert len(trained) == 3 * 6 and not {question.messages()[0]["content"] for question in again} & set(trained)

    read.recipe.data.max_length = len(longest.prompt(source))
    shortened = hold_out(data.questions, source, read.recipe)
    assert [question.user_turns[0] for question in shortened] == [question.user_turns[0] for question in held_out]
    assert all(len(question.prompt(source)) < read.recipe.data.max_length for question in shortened)


def test_more_rows_never_hold_out_a_chat_that_was_trained_on(read, llama, tmp_path):
    trained = set()
    for size in (8, 12, 30):
        data = read(write(tmp_path / "log.jsonl", [row for number in range(size) for row in log_of_chat(number)]))
        held_out = {question.user_turns[0] for question in hold_out(data.questions, llama.source, read.recipe)}
        assert not held_out & trained
        trained |= {f"Tide {number}?" for number in range(size)} - held_out
