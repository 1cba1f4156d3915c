"""Tools and reasoning reach the template, and come back through the `openai` package in both of its APIs."""

import json
import runpy
from pathlib import Path

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from benchmarks.serve_load import KEY, MODEL
from decode.constants import KEY_VARIABLE
from tests.support import tool_models
from tests.support.tool_models import TEMPLATES, WEATHER, client_for, replying

QUESTION = {"role": "user", "content": "Rain?"}
OSLO = '{"city": "Oslo"}'
TROMSO = '{"city": "Tromsø"}'
TWO_CALLS = "<think>\nHm.\n</think>\n\nWait.\n" + "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>' for arguments in (OSLO, TROMSO)
)
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return tool_models.load(tmp_path_factory.mktemp("tools"))


@pytest.fixture
def client(llm):
    with client_for(llm, TEMPLATES["hermes"]) as made:
        yield made


def chat(client, stream=False, **fields):
    """Returns a whole completion, which the package puts together if it is streamed."""
    fields = {"model": MODEL, "messages": [QUESTION]} | fields
    if not stream:
        return client.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        type(chunk).model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_takes_two_steps(stream, client, llm):
    with replying(llm, TWO_CALLS) as prompts:
        first = chat(client, stream, tools=[WEATHER], n=2)
    assert json.dumps(WEATHER, ensure_ascii=False) in prompts[0]
    for choice in first.choices:
        message = choice.message
        assert (choice.finish_reason, message.content) == ("tool_calls", "Wait.")
        assert message.reasoning == message.reasoning_content == "Hm."
        assert [call.function.arguments for call in message.tool_calls] == [OSLO, TROMSO]
    assert len({call.id for choice in first.choices for call in choice.message.tool_calls}) == 4
    thinking_tokens = len(llm.tokenizer.encode("<think>\nHm.\n</think>"))
    assert first.usage.completion_tokens_details.reasoning_tokens == 2 * thinking_tokens

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sleet"} for call in message.tool_calls]
    with replying(llm, "No.") as prompts:
        (second,) = chat(client, stream, tools=[WEATHER], messages=[QUESTION, message, *results]).choices
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", "No.", None)
    assert "<think>Hm.</think>Wait.<tool_call>" in prompts[0] and TROMSO in prompts[0]
    assert prompts[0].count("tool: Sleet") == 2


def test_tool_choice_none_hides_the_tools_and_finds_no_call(client, llm):
    with replying(llm, TWO_CALLS) as prompts:
        (choice,) = chat(client, tools=[WEATHER], tool_choice="none").choices
    assert "forecast" not in prompts[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None) and OSLO in choice.message.content


def test_a_call_that_is_cut_short_is_content(client, llm):
    with replying(llm, TWO_CALLS):
        (choice,) = chat(client, tools=[WEATHER], max_tokens=25).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith("Wait.\n<tool_call>")


def test_marks_that_are_special_tokens_are_parsed_and_other_special_tokens_stay_hidden(llm):
    with client_for(llm, TEMPLATES["mistral"]) as client, replying(llm, f"A<s>B[TOOL_CALLS]weather[ARGS]{OSLO}"):
        message = chat(client, tools=[WEATHER]).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("AB", OSLO)


def test_a_template_that_takes_one_call_at_a_time_gets_each_with_its_result(llm):
    calls = [{"id": city, "type": "function", "function": {"name": "weather", "arguments": OSLO}} for city in "ab"]
    results = [{"role": "tool", "tool_call_id": city, "content": f"Sleet {city}"} for city in "ba"]
    messages = [QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    with client_for(llm, TEMPLATES["llama3"]) as client, replying(llm, "No.") as prompts:
        chat(client, messages=messages)
        with pytest.raises(openai.BadRequestError, match="one result for each"):
            chat(client, messages=messages[:-1])
    turn = f'<s>assistant: {{"name": "weather", "parameters": {OSLO}}}</s><s>tool: Sleet '
    assert f"{turn}a</s>{turn}b</s>" in prompts[0]


def test_the_reasoning_effort_and_the_variables_reach_the_template(llm):
    with client_for(llm, TEMPLATES["hermes"]) as client, replying(llm, "") as prompts:
        chat(client, reasoning_effort="high")
        chat(client, reasoning_effort="none")
        chat(client, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert [prompt.endswith("<think></think>") for prompt in prompts] == [False, True, True]
    with client_for(llm, TEMPLATES["gpt_oss"]) as client, replying(llm, "") as prompts:
        chat(client, reasoning_effort="low")
    assert prompts[0].startswith("Reasoning: low")


def test_the_flag_turns_parsing_off_or_gives_a_template_of_the_users_own(llm):
    with client_for(llm, TEMPLATES["hermes"], response_template="none") as client, replying(llm, TWO_CALLS):
        assert chat(client).choices[0].message.content == TWO_CALLS
        with pytest.raises(openai.BadRequestError, match="--response-template"):
            chat(client, tools=[WEATHER])
    fields = {"content": {}, "thinking": {"open": "((", "close": "))"}}
    fields["tool_calls"] = {"open": "CALL", "close": "END", "content": "json"}
    own = {"start_anchor": "assistant: ", "fields": fields}
    reply = f'((Hm.)) CALL{{"name": "weather", "arguments": {OSLO}}}END'
    with client_for(llm, TEMPLATES["hermes"], response_template=own) as client, replying(llm, reply):
        message = chat(client, tools=[WEATHER]).choices[0].message
    assert (message.reasoning, message.content, message.tool_calls[0].function.arguments) == ("Hm.", None, OSLO)


def test_bad_tools_and_histories_are_refused(client):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "[1"}}
    for fields, message in (
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "not in tools"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}]}, "not a JSON object"),
        ({"messages": [QUESTION | {"reasoning": "Hm."}]}, "Only the assistant"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            chat(client, **fields)


def respond(client, stream, **fields):
    if not stream:
        return client.responses.create(model=MODEL, **fields)
    events = list(client.responses.create(model=MODEL, stream=True, **fields))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_through_responses_gives_the_prompts_of_a_chat(stream, client, llm):
    with replying(llm, TWO_CALLS):
        first = respond(client, stream, input="Rain?", tools=[FLAT_WEATHER], metadata={"team": "a"})
        message = chat(client, tools=[WEATHER]).choices[0].message
    Response.model_validate(first.to_dict())
    reasoning, _, *calls = first.output
    assert (first.status, first.output_text, reasoning.content[0].text) == ("completed", "Wait.", "Hm.")
    assert [(call.name, call.arguments) for call in calls] == [("weather", OSLO), ("weather", TROMSO)]
    assert first.usage.output_tokens == len(llm.tokenizer.encode(TWO_CALLS)) + 1

    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"} for call in calls]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sleet"} for call in message.tool_calls]
    with replying(llm, "No, none.") as prompts:
        items = [QUESTION, *first.output, *outputs]
        second = respond(client, stream, instructions="Be brief.", input=items, max_output_tokens=3)
        chat(client, messages=[{"role": "system", "content": "Be brief."}, QUESTION, message, *results])
    assert prompts[0] == prompts[1]
    assert (second.output_text, second.incomplete_details.reason) == ("No,", "max_output_tokens")


def test_the_packages_stream_helper_follows_the_events(client, llm):
    with replying(llm, TWO_CALLS), client.responses.stream(model=MODEL, input="Rain?", tools=[FLAT_WEATHER]) as stream:
        assert len(stream.get_final_response().output) == 4


def test_responses_refuses_what_needs_state_and_reports_a_failure_in_its_stream(client, llm, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        client.responses.create(model=MODEL, input="Hi", previous_response_id="resp_1")
    monkeypatch.setattr(llm.engine_thread.engine, "step", lambda: 1 / 0)
    with pytest.raises(openai.APIError, match="failed with ZeroDivisionError"):
        list(client.responses.create(model=MODEL, input="Hi", stream=True))


def test_the_example_calls_its_tool_and_sends_the_result(llm, monkeypatch, capsys):
    script = Path(__file__).parents[3] / "examples" / "tool_loop.py"
    reply = '<tool_call>[{"name": "count_in_stock", "arguments": {"product": "ladder"}}]</tool_call>'
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    monkeypatch.setenv("no_proxy", "*")
    with client_for(llm, TEMPLATES["hermes_list"]) as client, replying(llm, reply) as prompts:
        monkeypatch.setattr("sys.argv", [str(script), "--url", str(client.base_url)])
        runpy.run_path(str(script), run_name="__main__")
    result = '{"product": "ladder", "in_stock": 3}'
    assert result in capsys.readouterr().out
    assert reply in prompts[1] and f"The function returned: {result}" in prompts[1]
