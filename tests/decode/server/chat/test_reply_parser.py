"""Each family's replies are split into reasoning, content and calls, however their text is cut into pieces."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decode import InputError
from decode.constants import NO_PARSING, RESPONSE_TEMPLATES
from decode.model.tokenizer import ChatFormat
from decode.server.chat.formats import CALL_FORMATS
from decode.server.chat.reply_format import ReplyFormat, choose_reply_format
from decode.server.chat.reply_parser import Call, ParserOptions, TemplateParser, Text
from tests.support import tiny, tool_models
from tests.support.tool_models import TEMPLATES, WEATHER

TOKENIZER = tool_models.tokenizer()
FORMATS = {name: choose_reply_format(ChatFormat(name, TOKENIZER, text), None) for name, text in TEMPLATES.items()}
OSLO = {"city": "Oslo", "days": 2}
ARGUMENTS = json.dumps(OSLO)
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
REPLIES = [
    ("hermes", "  Plain <b> text. ", "", "  Plain <b> text. ", []),
    ("hermes", "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes.", []),
    ("hermes", "<think>\n\n</think>\n\nYes.", "", "Yes.", []),
    ("hermes", "<think>Cut sh", "Cut sh", "", []),
    ("hermes", "Write <think> and </think>.", "", "Write <think> and </think>.", []),
    ("hermes", f"<think><tool_call>{CALL}</tool_call></think>No.", f"<tool_call>{CALL}</tool_call>", "No.", []),
    ("hermes", "Wait." + f"\n<tool_call>\n{CALL}\n</tool_call>" * 2, "", "Wait.", [OSLO, OSLO]),
    ("hermes", "<tool_call>\n{broken}\n</tool_call>", "", "<tool_call>\n{broken}\n</tool_call>", []),
    ("hermes", '<tool_call>\n{"name": "wea', "", '<tool_call>\n{"name": "wea', []),
    (
        "hermes",
        '<tool_call>{"name": "weather", "arguments": {"city": "a </tool_call> \\ud800"}}</tool_call>',
        "",
        "",
        [{"city": "a </tool_call> \ud800"}],
    ),
    ("hermes_list", f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", "", [OSLO, OSLO]),
    ("hermes_list", "<tool_call>[]</tool_call>", "", "", []),
    ("qwen_xml", f"Hm.\n</think>\n\n{XML_CALL}\n{XML_CALL}", "Hm.", "", [OSLO, OSLO]),
    ("llama3", f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}', "", "", [OSLO]),
    ("llama3", f'{{"name": "weather", "parameters": {ARGUMENTS}}}', "", "", [OSLO]),
    ("llama3", f'<think>Hm.</think>\n{{"name": "weather", "parameters": {ARGUMENTS}}}', "Hm.", "", [OSLO]),
    ("llama3", '{"name": "Ada", "born": 1815}', "", '{"name": "Ada", "born": 1815}', []),
    ("mistral", "Wait." + f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}" * 2, "", "Wait.", [OSLO, OSLO]),
    ("mistral_list", f"[TOOL_CALLS][{CALL}, {CALL}]", "", "", [OSLO, OSLO]),
    ("gpt_oss", f"{ANALYSIS}<|channel|>final<|message|>Yes.", "Hm.", "Yes.", []),
    ("gpt_oss", f"{ANALYSIS}<|channel|>commentary to=functions.weather json<|message|>{ARGUMENTS}", "Hm.", "", [OSLO]),
    ("gpt_oss", f"{ANALYSIS} to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}", "Hm.", "", [OSLO]),
]


def parse(family, pieces, **options):
    """Returns the reasoning, the content and the arguments of each call."""
    prompt_end = "assistant: <think>\n" if family == "qwen_xml" else "assistant: "
    parser = TemplateParser(ParserOptions(FORMATS[family].template, None, prompt_end, [WEATHER], **options))
    parts = [part for piece in pieces for part in parser.feed(piece, False)] + parser.feed("", True)
    texts = [part for part in parts if isinstance(part, Text)]
    reasoning, content = ("".join(t.text for t in texts if t.kind == kind) for kind in ("reasoning", "content"))
    return reasoning, content, [json.loads(part.arguments.encode()) for part in parts if isinstance(part, Call)]


def test_each_format_is_found_from_its_chat_template():
    assert [found.name for found in FORMATS.values()] == list(TEMPLATES)
    assert {*TEMPLATES, NO_PARSING} == {*CALL_FORMATS, NO_PARSING} == set(RESPONSE_TEMPLATES)
    unnamed_end = ChatFormat("llama3", TOKENIZER, TEMPLATES["llama3"].replace("</s>", "<|end|>"))
    assert choose_reply_format(unnamed_end, None).name == "llama3"
    plain = choose_reply_format(ChatFormat("plain", tiny.tokenizer()), None)
    assert not plain.reads_calls and not plain.reads_reasoning


@pytest.mark.parametrize(("family", "reply", "reasoning", "content", "calls"), REPLIES, ids=lambda v: ascii(v)[:20])
def test_a_reply_is_split_alike_whole_and_by_characters(family, reply, reasoning, content, calls):
    assert parse(family, [reply]) == parse(family, reply) == (reasoning, content, calls)


FRAGMENTS = [*tool_models.SPECIAL_MARKS, *tool_models.PLAIN_MARKS, CALL, XML_CALL, ARGUMENTS, ANALYSIS]
FRAGMENTS += ["weather", "to=functions.", "final", " ", "\n", "[", "]", "a"]


@settings(max_examples=200)
@given(st.sampled_from(list(FORMATS)), st.lists(st.sampled_from(FRAGMENTS), max_size=7))
def test_no_reply_raises_or_depends_on_its_pieces(family, fragments):
    reply = "".join(fragments)
    assert parse(family, [reply]) == parse(family, fragments) == parse(family, reply)


def test_only_the_first_call_is_kept_without_parallel_calls():
    second = CALL.replace("2", "3")
    for family, reply in (
        ("hermes", f"<tool_call>{CALL}</tool_call><tool_call>{second}</tool_call>"),
        ("hermes_list", f"<tool_call>[{CALL}, {second}]</tool_call>"),
    ):
        assert parse(family, [reply], allows_several_calls=False) == ("", "", [OSLO])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ({"fields": {"content": {}}}, "not a response template"),
        ({"start_anchor": "a", "fields": {"content": {}, "mood": {"open": "("}}}, "lacks .mood"),
        ({"start_anchor": "a", "fields": {"thinking": {"open": "("}}}, "no field named content"),
    ],
)
def test_a_users_template_is_checked(template, message):
    with pytest.raises(InputError, match=message):
        ReplyFormat.of_template("the file", template)
