"""Each kind of constraint shapes a reply, and a bad one is refused with its cause."""

import json
import re
from itertools import count

import pydantic
import pytest

from decode import LLM, GuidedDecodingParams, InputError, NGramDecodingConfig, SamplingParams
from decode.grammar import matcher
from decode.grammar.value_lookup import ValueLookup
from tests.support import schemas, tiny


class Point(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    x: int = pydantic.Field(ge=0, le=9)
    shown: bool


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = schemas.save_model(tmp_path_factory.mktemp("model"))
    with LLM(folder, dtype="float64", speculative_config=NGramDecodingConfig(), adaptive_draft=False) as llm:
        yield llm


def replies(llm, constraint, favoured=None, **options):
    """Samples six replies. `favoured` gives some tokens a bias, by their text."""
    bias = {llm.tokenizer.convert_tokens_to_ids(token): value for token, value in (favoured or {}).items()}
    guided = GuidedDecodingParams(**constraint)
    params = SamplingParams(200, temperature=1, seed=0, n=6, guided_decoding=guided, logit_bias=bias, **options)
    outputs = llm.generate([5, 9], params).outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return outputs


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-c]{2}/[0-9]é"}, r"[a-c]{2}/[0-9]é"),
        ({"choice": ["yes", "a.*|b", 'say "no"\n', "🙂"]}, r'yes|a\.\*\|b|say "no"\n|🙂'),
        ({"grammar": 'root ::= "<" [0-9] ("+" [0-9])? ">"'}, r"<\d(\+\d)?>"),
        ({"grammar": 'start: "(" WORD ")"\nWORD: /[x-z]{1,3}/'}, r"\([x-z]{1,3}\)"),
        ({"json": Point}, r'\{"x": \d, "shown": (true|false)\}'),
        ({"json": json.dumps(Point.model_json_schema())}, r'\{"x": \d, "shown": (true|false)\}'),
    ],
)
def test_replies_match_and_differ(llm, constraint, pattern):
    texts = [output.text for output in replies(llm, constraint)]
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert len(set(texts)) > 1


def test_json_object_gives_an_object(llm):
    for output in replies(llm, {"json_object": True}, {'"': 4, '":': 4, "}": 6, "]": 6}):
        assert isinstance(json.loads(output.text), dict)


def test_a_stop_token_ends_only_a_complete_reply(llm):
    outputs = replies(llm, {"regex": "a{3,9}"}, {"</s>": 100, "<s>": 50}, end_id=0)
    assert {(output.text, output.token_ids[-1]) for output in outputs} == {("aaa", 0)}


@pytest.mark.parametrize("mark", ["</think>", "[END]", "</think>ab", "ab</think>"])
def test_the_constraint_starts_after_the_thinking(llm, mark):
    favoured = {"</think>": 4, "[END]": 4, "ab": 4, "</s>": 100}
    outputs = replies(llm, {"choice": ["yes", "no"], "thinking_end": mark}, favoured)
    parts = [output.text.partition(mark) for output in outputs]
    assert all(answer.strip() in ("yes", "no") for *_, answer in parts)
    assert any(thinking for thinking, *_ in parts)


@pytest.mark.parametrize(("bias", "pattern"), [(100, "(?s)<think>.*</think>\\s*(true|false)"), (-100, "true|false")])
def test_thinking_with_a_start_mark_is_optional(llm, bias, pattern):
    constraint = {"json": {"type": "boolean"}, "thinking_start": "<think>", "thinking_end": "</think>"}
    for output in replies(llm, constraint, {"<think>": bias, "</think>": 4}):
        assert re.fullmatch(pattern, output.text)


def test_the_parts_of_a_lark_grammar_take_special_tokens_and_schemas(llm):
    grammars = llm.engine_thread.engine.target.grammars
    grammar = f"start: {grammars.literal('a<think>b')} {grammars.json_value(Point)}"
    for output in replies(llm, {"grammar": grammar}):
        assert re.fullmatch(r'a<think>b\{"x": \d, "shown": \w+\}', output.text)
        assert output.token_ids[1] == llm.tokenizer.convert_tokens_to_ids("<think>")


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({}, "has no constraint"),
        ({"regex": "a", "json_object": True}, "has regex and json_object"),
        ({"choice": []}, "choice is empty"),
        ({"choice": "ab"}, "choice is 'ab'"),
        ({"regex": "a", "thinking_start": "<think>"}, "thinking_end is not"),
        ({"regex": "(a"}, "regex cannot be enforced.*invalid regex"),
        ({"regex": "\ud800"}, "regex"),
        ({"grammar": "root ::= missing"}, "grammar cannot be read"),
        ({"json": "{"}, "schema cannot be read"),
        ({"json": 3}, "Give a dict"),
        ({"json": {"const": {1, 2}}}, "cannot be written as JSON"),
        ({"json": {"type": "text"}}, "schema cannot be enforced"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no text can meet it"),
        ({"json": {"description": "x" * 200_000}}, "Shorten it to 200,000"),
        ({"json": {"properties": {f"p{n}": {} for n in range(2001)}}}, "Cut it down to 2,000"),
    ],
)
def test_a_bad_constraint_is_refused_before_it_is_queued(llm, constraint, message):
    with pytest.raises(InputError, match=message) as caught:
        llm.engine_thread.prepare([5], SamplingParams(guided_decoding=GuidedDecodingParams(**constraint)))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"min_tokens": 2}])
def test_options_that_forbid_the_end_are_refused(options):
    with pytest.raises(InputError, match="must be able to end"):
        SamplingParams(guided_decoding=GuidedDecodingParams(regex="a"), **options)


def test_a_mask_does_not_depend_on_the_drafts_before_it(llm):
    """Both branches end inside a string, after as many parts of JSON. Only in the first is it the last value."""
    text = {"type": "string"}
    objects = [
        {"properties": keys, "required": list(keys), "additionalProperties": False}
        for keys in ({"a": text}, {"b": text, "c": text})
    ]
    grammar = llm.engine_thread.engine.target.grammars.compile(
        GuidedDecodingParams(json={"type": "object", "anyOf": objects})
    )
    state = matcher.GrammarMatcher(grammar, {tiny.EOS})
    closing = llm.tokenizer.convert_tokens_to_ids('"}')
    assert state.after(tuple(llm.tokenizer.encode('{"a": "x'))).allows(closing)
    assert not state.after(tuple(llm.tokenizer.encode('{"b": "x'))).allows(closing)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"a": "Ne', 'w Malmö",'),
        ('{"a": ["x", "8:1', '5",'),
        ('{"a": 2', "0.5,"),
        ('{"a": "ew', ""),
        ('{"a": "New", ', ""),
        ('{"Ne', ""),
    ],
)
def test_a_value_that_begins_like_a_phrase_of_the_prompt_is_completed(llm, reply, expected):
    tokenizer = llm.tokenizer
    grammar = llm.engine_thread.engine.target.grammars.compile(GuidedDecodingParams(json_object=True))
    lookup = ValueLookup(grammar.vocabulary, [0, *tokenizer.encode("Go to New Malmö, at 8:15, for 20.5. Hurry"), 299])
    state = matcher.GrammarMatcher(grammar, {tiny.EOS})
    state.advance(tokenizer.encode(reply))
    assert tokenizer.decode([token for token, _ in lookup.draft(tokenizer.encode(reply), state)]) == expected


def test_a_long_chain_of_rules_does_not_overflow_the_stack(llm):
    rules = "".join(f'r{n}: "a" r{n + 1} | "b"\n' for n in range(7000))
    outputs = replies(llm, {"grammar": f'start: r0\n{rules}r7000: "b"'})
    assert all(re.fullmatch("a*b", output.text) for output in outputs)


def test_a_grammar_that_reaches_a_dead_end_fails_only_its_own_request(llm):
    dead_end = GuidedDecodingParams(grammar='start: "xy" endless\nendless: endless "z"')
    failed, other = llm.generate(
        [[5], [9]], [SamplingParams(guided_decoding=dead_end), SamplingParams(ignore_eos=True)]
    )
    assert "grammar failed at token 3" in str(failed.error)
    assert failed.outputs[0].text == "xy"
    assert other.error is None and other.outputs[0].length == 32


def test_a_slow_grammar_ends_its_request(llm, monkeypatch):
    monkeypatch.setattr(matcher, "thread_time", count(step=0.1).__next__)
    with pytest.raises(InputError, match="takes too long"):
        llm.generate(tiny.PROMPTS[0], SamplingParams(guided_decoding=GuidedDecodingParams(regex="[a-z]{30}")))
