"""Tests that a large request costs the server little, and holds up no other client."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

from benchmarks import large_bodies, serve_load
from benchmarks.serve_load import KEY, MODEL, read_metrics
from decode import InputError
from decode.server.app import LARGE_BODY_THREADS, Service
from decode.server.config import Settings
from decode.server.errors import ApiError
from decode.server.preprocess import LARGE_BODY_BYTES, Preprocessor
from decode.server.protocol.chat import ChatBody
from decode.server.protocol.completions import CompletionBody
from decode.server.protocol.limits import MAX_NESTED_VALUES
from tests.support import tiny
from tests.support.gate import PATIENCE, until
from tests.support.serving import BATCH, CHAT, LOGPROB_TOKENS, QUEUE, connect, disconnecting_client, serving

pytestmark = [
    pytest.mark.usefixtures("nothing_is_left"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # The client calls /v1/completions deprecated.
]


def test_tokenizing_does_not_hold_up_other_clients(http, llm, monkeypatch):
    entered = Event()
    done = Event()
    monkeypatch.setattr(
        llm.engine_thread.engine.target.source.chat, "encode", lambda _: entered.set() or (done.wait(PATIENCE) and [5])
    )
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(http.post, "/v1/chat/completions", json={"messages": CHAT, "max_tokens": 1})
        assert (
            entered.wait(PATIENCE) and http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).is_success
        )
        done.set()
        assert slow.result().is_success


def test_a_chat_of_countless_empty_messages_is_refused_before_it_is_tokenized(http, llm, monkeypatch):
    monkeypatch.delattr(type(llm.engine_thread.engine.target.source.chat), "encode")
    messages = [{"role": "user", "content": ""}] * (llm.engine_thread.engine.max_seq_len + 1)
    assert http.post("/v1/chat/completions", json={"messages": messages}).json()["error"]["code"] == (
        "context_length_exceeded"
    )


@pytest.fixture(scope="module")
def preprocessor(llm):
    return Preprocessor(llm.engine_thread, Settings(MODEL, max_logprob_tokens=LOGPROB_TOKENS), BATCH + QUEUE)


def prepare(preprocessor, body):
    kind = ChatBody if "messages" in body else CompletionBody
    return preprocessor.prepare(kind, json.dumps(body).encode(), lambda replies: None)[1]


def test_any_large_field_is_taken_or_refused_briefly_and_is_never_tokenized(preprocessor, llm, monkeypatch):
    encode = llm.tokenizer.encode

    def encode_short(text, **options):
        assert len(text) < 1000
        return encode(text, **options)

    monkeypatch.setattr(llm.tokenizer, "encode", encode_short)
    fillings = large_bodies.fillings(6000)
    taken = set()
    for field in large_bodies.fields():
        kind = ChatBody if "chat" in field.route else CompletionBody
        for name, filling in fillings.items():
            try:
                preprocessor.prepare(kind, field.filled(filling), lambda replies: None)
                taken.add((field.name, name))
            except (ApiError, InputError) as error:
                assert len(json.dumps(ApiError.of(error).body)) < serve_load.MAX_REFUSAL_BYTES
    assert {("user", "prose"), ("top_p", "a long fraction")} <= taken
    assert not any(field == "prompt" for field, _ in taken)


def test_countless_lists_are_refused_unparsed_unless_they_are_text_or_may_be_ignored(preprocessor):
    lists = [[]] * LARGE_BODY_BYTES
    with pytest.raises(ApiError, match=f"has {LARGE_BODY_BYTES + 2} lists and objects"):
        prepare(preprocessor, {"prompt": '\\"[\\', "n": lists})
    assert prepare(preprocessor, {"prompt": "Hi\\", "user": '"' + "[{" * LARGE_BODY_BYTES})
    part = {"type": "text", "text": "Hi", "other": lists}
    assert prepare(preprocessor, {"messages": [{"role": "user", "content": [part]}]})


def test_a_schema_with_countless_values_is_refused_from_their_number(preprocessor):
    schema = {"properties": {"a": {"enum": [0] * MAX_NESTED_VALUES}}}
    with pytest.raises(ApiError, match="guided_json holds more than"):
        prepare(preprocessor, {"prompt": "Hi", "guided_json": schema})


def test_a_chat_fits_if_its_template_leaves_the_bulk_out(preprocessor, llm, monkeypatch):
    monkeypatch.setattr(llm.tokenizer, "chat_template", tiny.CHATML.replace("m.content", "m.content | trim"))
    (padded,) = prepare(preprocessor, {"messages": [{"role": "user", "content": "Hi" + " " * 30_000}]})
    assert padded.prompt_token_ids == prepare(preprocessor, {"messages": CHAT})[0].prompt_token_ids


def test_logprobs_are_taken_up_to_the_limit_and_for_any_single_reply(preprocessor):
    for options in ({"n": 2, "max_tokens": 50, "logprobs": 20}, {"max_tokens": 300, "logprobs": 20}, {"n": 6}):
        (output,) = prepare(preprocessor, {"prompt": "Hi", "max_tokens": 300} | options)
        assert len(output.requests) == options.get("n", 1)


def test_checks_are_not_repeated_for_each_reply(preprocessor, monkeypatch):
    calls = []

    def record_check(condition, message):
        """Notes each validation of the biases. pydantic holds the validator itself, so that cannot be patched."""
        if message.startswith("logit_bias is"):
            calls.append("biases")

    monkeypatch.setattr(preprocessor.source, "check_prompt", lambda *_: calls.append("prompt"))
    monkeypatch.setattr("decode.core.sampling_params.require", record_check)

    def calls_for(**options):
        calls.clear()
        prepare(preprocessor, {"prompt": "Hi", "logit_bias": {"5": 1}} | options)
        return list(calls)

    assert "biases" in calls_for()
    assert calls_for(n=6) == calls_for()
    assert calls_for(prompt=["Hi"] * 6).count("biases") == calls_for().count("biases")


def test_large_bodies_hold_up_no_small_one_and_their_work_ends_when_their_clients_disconnect(llm, monkeypatch):
    service = Service(llm.engine_thread, Settings(MODEL, KEY))
    monkeypatch.setattr("decode.server.launch.Service", lambda *_: service)
    encode = llm.engine_thread.encode
    seen = []
    resume = Event()

    def held(text, add_special_tokens):
        if text != "Hi":
            seen.append(text)
            assert resume.wait(PATIENCE)
        return encode(text, add_special_tokens)

    monkeypatch.setattr(llm.engine_thread, "encode", held)
    large = {"prompt": ["the first", "second"], "user": "a" * LARGE_BODY_BYTES}
    with serving(llm) as (url, _), connect(url) as client:
        with ExitStack() as clients:
            for _ in range(40):  # more than the threads of asyncio's own pool
                clients.enter_context(disconnecting_client(url, large))
            until(lambda: service.num_preparing == 40 and len(seen) == LARGE_BODY_THREADS)
            assert client.completions.create(model=MODEL, prompt="Hi", max_tokens=1).choices
        until(lambda: not service.num_preparing)
        resume.set()
        service.large_body_threads.shutdown()
        assert seen == ["the first"] * LARGE_BODY_THREADS
        assert not any(name.startswith("errors") for name in read_metrics(url))
