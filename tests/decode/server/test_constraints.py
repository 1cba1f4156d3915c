"""Constraints, forced tool calls, predictions and echo reach the engine, from each of the fields that ask for them."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM

from benchmarks.serve_load import MODEL
from decode import GuidedDecodingParams, NGramDecodingConfig
from decode.grammar.compiler import GrammarCompiler
from decode.grammar.matcher import GrammarMatcher
from decode.server.chat.call_grammar import call_grammar
from decode.server.chat.formats import HERMES_LIST
from decode.server.protocol.chat import ChatBody
from tests.support import tiny, tool_models
from tests.support.tool_models import TEMPLATES, WEATHER, client_for

QUESTION = [{"role": "user", "content": "Rain?"}]
SCHEMA = WEATHER["function"]["parameters"]
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": NO_ARGUMENTS}}
SCHEMAS = {"weather": SCHEMA, "clock": NO_ARGUMENTS}
STRICT_WEATHER = WEATHER | {"function": WEATHER["function"] | {"strict": True}}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client calls /v1/completions deprecated.


class Forecast(BaseModel):
    sky: Literal["rain", "sun"]
    windy: bool


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return tool_models.load(
        tmp_path_factory.mktemp("constraints"), speculative_config=NGramDecodingConfig(), adaptive_draft=False
    )


@pytest.fixture
def client(llm):
    """The prompt closes the thinking, in which a random model would stay."""
    with client_for(llm, TEMPLATES["hermes"] + "<think></think>", response_template="hermes") as made:
        yield made


def favouring(llm, *marks):
    """Returns biases with which the random model writes these tokens wherever it may, the earlier ones first."""
    return {str(llm.tokenizer.convert_tokens_to_ids(mark)): 100 - 20 * index for index, mark in enumerate(marks)}


def chat(client, **fields):
    return client.chat.completions.create(
        **{"model": MODEL, "messages": QUESTION, "max_tokens": 190, "seed": 1} | fields
    )


def assert_calls_obey(choice):
    assert choice.finish_reason == "tool_calls"
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_required_or_named_call_obeys_its_schema_in_every_format(family, llm):
    ends_thinking = favouring(llm, "</think>", "<|end|>")
    with client_for(llm, TEMPLATES[family]) as client:
        fields = {"tools": [WEATHER, CLOCK], "logit_bias": ends_thinking, "n": 2}
        required = chat(client, tool_choice="required", **fields).choices
        named = chat(client, tool_choice={"type": "function", "function": {"name": "weather"}}, **fields).choices
    for choice in [*required, *named]:
        if choice.finish_reason != "length":  # The random model may go on calling.
            assert_calls_obey(choice)
    assert all(choice.message.tool_calls and not choice.message.content for choice in named)
    assert [[call.function.name for call in choice.message.tool_calls] for choice in named] == [["weather"]] * 2


def test_a_required_reply_has_several_calls_only_if_they_are_allowed(llm):
    fields = {
        "tools": [CLOCK],
        "tool_choice": "required",
        "logit_bias": {str(tiny.EOS): -100},
        "reasoning_effort": "none",
    }
    with client_for(llm, TEMPLATES["hermes"]) as client:
        assert len(chat(client, **fields).choices[0].message.tool_calls) > 2
        (single,) = chat(client, parallel_tool_calls=False, **fields).choices
    assert (single.finish_reason, len(single.message.tool_calls)) == ("tool_calls", 1)


def test_a_model_of_an_unknown_format_can_still_be_made_to_call(llm):
    with client_for(llm, TEMPLATES["llama3"], response_template="none") as client:
        fields = {"tool_choice": "required", "parallel_tool_calls": False}
        assert_calls_obey(chat(client, tools=[WEATHER], **fields).choices[0])


@pytest.mark.parametrize(
    ("family", "opening"), [("hermes", "<tool_call>"), ("mistral", "[TOOL_CALLS]"), ("llama3", "{")]
)
def test_a_strict_tool_leaves_the_choice_to_the_model_and_holds_it_to_the_schema(family, opening, llm):
    fields = {"tools": [STRICT_WEATHER], "parallel_tool_calls": False}
    with client_for(llm, TEMPLATES[family]) as client:
        assert_calls_obey(chat(client, logit_bias=favouring(llm, opening), **fields).choices[0])
        text = chat(client, logit_bias=favouring(llm, "a"), max_tokens=3, **fields).choices[0].message
    assert (text.content, text.tool_calls) == ("aaa", None)


def test_a_trigger_of_ordinary_tokens_also_starts_the_schema():
    tokenizer = tiny.tokenizer()
    compiler = GrammarCompiler(tokenizer, tiny.VOCAB_SIZE, [tiny.EOS])
    body = ChatBody.from_fields({"messages": QUESTION, "tools": [STRICT_WEATHER]})
    grammar = compiler.compile(GuidedDecodingParams(grammar=call_grammar(body, HERMES_LIST, None, compiler)))

    def is_allowed(text):
        tokens = (*tokenizer.encode(text), tiny.EOS)
        matcher = GrammarMatcher(grammar, [tiny.EOS])
        return all(matcher.after(tokens[:index]).allows(token) for index, token in enumerate(tokens))

    call = 'Wait. <tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>'
    assert is_allowed(call) and is_allowed("A <tool> is not a call.") and is_allowed("")
    assert not is_allowed(call.replace("Oslo", "Bern")) and not is_allowed("<tool_call>")


def test_with_tools_and_a_schema_the_reply_is_a_call_or_that_json(llm):
    fields = {"tools": [STRICT_WEATHER], "parallel_tool_calls": False, "response_format": Forecast}
    with client_for(llm, TEMPLATES["hermes"]) as client:

        def parse(mark):
            bias = favouring(llm, mark)
            return client.chat.completions.parse(model=MODEL, messages=QUESTION, logit_bias=bias, **fields).choices[0]

        assert_calls_obey(parse("<tool_call>"))
        assert isinstance(parse("{").message.parsed, Forecast)


@pytest.mark.parametrize(
    ("family", "marks"),
    [("hermes", ["<think>", "</think>"]), ("qwen_xml", ["</think>"]), ("gpt_oss", ["<|channel|>", "<|end|>"])],
)
def test_a_constraint_starts_after_the_thinking(family, marks, llm):
    # The model thinks "a" until the penalty has made the closing mark likelier.
    bias = favouring(llm, marks[0], "a") | dict.fromkeys(favouring(llm, marks[-1]), 70)
    with client_for(llm, TEMPLATES[family]) as client:
        fields = {"logit_bias": bias, "frequency_penalty": 2, "temperature": 0}
        message = chat(client, extra_body={"guided_regex": "[0-9]{3}"}, **fields).choices[0].message
    assert re.fullmatch("a+", message.reasoning) and re.fullmatch("[0-9]{3}", message.content)


def test_the_package_parses_a_pydantic_model_in_both_apis(client):
    answer = client.chat.completions.parse(model=MODEL, messages=QUESTION, response_format=Forecast)
    assert isinstance(answer.choices[0].message.parsed, Forecast)
    assert isinstance(client.responses.parse(model=MODEL, input="Rain?", text_format=Forecast).output_parsed, Forecast)
    tool = {"type": "function", **WEATHER["function"]}
    forced = client.responses.create(
        model=MODEL, input="Hi", tools=[tool], tool_choice={"type": "function", "name": "weather"}
    )
    jsonschema.validate(json.loads(forced.output[-1].arguments), SCHEMA)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", {"const": [1]}, r"\[1\]"),
        ("json", '{"type": "boolean"}', "true|false"),
        ("regex", "[a-c]{4}", "[a-c]{4}"),
        ("choice", ["yes", "no"], "yes|no"),
        ("grammar", 'root ::= "x" [0-9]', "x[0-9]"),
    ],
)
def test_vllms_fields_constrain_both_routes(kind, value, pattern, client):
    for extra in ({f"guided_{kind}": value}, {"structured_outputs": {kind: value}}):
        assert re.fullmatch(pattern, chat(client, extra_body=extra).choices[0].message.content)
        assert re.fullmatch(
            pattern, client.completions.create(model=MODEL, prompt="Hi", extra_body=extra).choices[0].text
        )


def test_json_object_gives_an_object(client, llm):
    answer = chat(client, response_format={"type": "json_object"}, logit_bias=favouring(llm, "}"))
    assert answer.choices[0].message.content == "{}"


def test_a_constraint_that_cannot_be_met_is_refused(client):
    broken = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/none"}}}}}
    for fields, message in (
        ({"guided_regex": "("}, "regex"),
        ({"guided_json": {"type": "nothing"}}, "JSON schema"),
        ({"guided_json": "{"}, "JSON schema"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "2 constraints"),
        ({"response_format": {"type": "json_schema"}}, "Give both"),
        ({"structured_outputs": {"structural_tag": "a"}}, "not support structural_tag"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"guided_regex": "a", "tools": [WEATHER]}, "only JSON"),
        ({"tools": [broken], "tool_choice": "required"}, "none"),
        ({"prediction": {"type": "content", "content": "a" * 5000}}, "The prediction has at least"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            chat(client, extra_body=fields)


def test_a_prediction_is_accepted_where_it_is_right_and_changes_no_text(client, llm):
    letters = favouring(llm, *"abcdefghijklmnopqrstuvwxyz").keys()
    fields = {"logit_bias": dict.fromkeys(letters, 50), "max_tokens": 80}
    plain = chat(client, **fields)
    text = plain.choices[0].message.content
    predicted = chat(client, prediction={"type": "content", "content": text[:30] + "EDIT" + text[33:]}, **fields)
    assert predicted.choices[0].message.content == text
    accepted = [answer.usage.completion_tokens_details.accepted_prediction_tokens for answer in (plain, predicted)]
    assert accepted[0] < 20 and accepted[1] > 55


@pytest.mark.parametrize("stream", [False, True])
def test_echo_gives_the_prompt_with_the_logprobs_of_transformers(stream, client, llm):
    model = AutoModelForCausalLM.from_pretrained(llm.engine_thread.engine.target.source.name, dtype=torch.float64)
    prompts = ["A longer prompt, which fills more than one page.", "Hi"]
    fields = {"model": MODEL, "prompt": prompts, "echo": True, "logprobs": 1, "stream": stream, "temperature": 0}
    for max_tokens in (3, 0):  # The second time, the prompt is in the prefix cache.
        answer = client.completions.create(max_tokens=max_tokens, extra_body={"return_token_ids": True}, **fields)
        choices = [choice for part in (answer if stream else [answer]) for choice in part.choices]
        for index, prompt in enumerate(prompts):
            own = [choice for choice in choices if choice.index == index]
            ids = torch.tensor(llm.tokenizer.encode(prompt) + [token for choice in own for token in choice.token_ids])
            expected = model(ids[None]).logits[0, :-1].log_softmax(-1)
            first, *values = (value for choice in own for value in choice.logprobs.token_logprobs)
            tops = [max(top.values()) for choice in own for top in choice.logprobs.top_logprobs if top]
            assert own[0].text.startswith(prompt) and first is None and len(ids) == len(prompt) + max_tokens
            assert values == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-4)
            assert tops == pytest.approx(expected.amax(1).tolist(), abs=1e-4)


def test_echo_counts_the_prompts_in_the_limit_on_logprobs(client):
    assert client.completions.create(model=MODEL, prompt=[[40, 41]], echo=True, max_tokens=0).choices[0].text == "GH"
    with pytest.raises(openai.BadRequestError, match="and of their prompts, which is 102 tokens"):
        client.completions.create(model=MODEL, prompt=["a" * 50] * 2, echo=True, logprobs=0, max_tokens=1)
