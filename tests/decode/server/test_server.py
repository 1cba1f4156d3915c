"""The server answers as the runtime would, refuses bad requests cheaply, and survives failed steps."""

import asyncio
import json
import math
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from threading import Event

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks import large_bodies, serve_load
from benchmarks.serve_load import HEADERS, KEY, MODEL, read_metrics, wait_until_idle
from decode import LLM, HeadDecodingConfig, InputError, NGramDecodingConfig, SamplingParams
from decode.cli.main import main
from decode.cli.serve import listen
from decode.server.app import LARGE_BODY_THREADS, Service
from decode.server.config import Settings
from decode.server.errors import ApiError
from decode.server.preprocess import LARGE_BODY_BYTES, Preprocessor
from decode.server.protocol.chat import ChatBody
from decode.server.protocol.completions import CompletionBody
from decode.server.protocol.limits import MAX_NESTED_VALUES
from decode.server.protocol.responses import ResponsesBody
from decode.server.protocol.tokenize import TokenizeBody
from decode.server.token_bytes import TokenBytes
from heads.formats.native import SavedHead
from spec_common.recording import Recording
from tests.support import tiny
from tests.support.gate import PATIENCE, gated, is_empty, until
from tests.support.serving import BATCH, BODY_BYTES, LOGPROB_TOKENS, QUEUE, connect, serving
from trainer.data.regenerate_remote import RemoteReplyGenerator

CHAT = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client calls /v1/completions deprecated.


@pytest.fixture(scope="module")
def llm(llama_folder, head_folder):
    drafters = [HeadDecodingConfig(speculative_model=head_folder), NGramDecodingConfig(max_draft_len=4)]
    return LLM(llama_folder, speculative_config=drafters, adaptive_draft=False, dtype="float64", max_batch_size=BATCH)


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm) as (address, _):
        yield address


@pytest.fixture(scope="module")
def client(url):
    with connect(url) as made:
        yield made


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, headers=HEADERS, trust_env=False, timeout=PATIENCE) as made:
        yield made


@pytest.fixture(autouse=True)
def nothing_is_left(llm):
    yield
    until(lambda: is_empty(llm.engine_thread.engine) and not llm.engine_thread.load)


def test_a_chat_is_answered_whole_or_streamed_as_the_runtime_would(client, llama):
    prompt = llama.source.chat.ids([{"role": "system", "content": "a\nb"}, *CHAT])
    (expected,) = tiny.decode(llama, None, [prompt], SamplingParams(20, temperature=1.0, seed=4))
    parts = [{"type": "text", "text": text} for text in "ab"]
    arguments = {"model": MODEL, "messages": [{"role": "developer", "content": parts}, *CHAT], "seed": 4}

    whole = client.chat.completions.create(
        **arguments, max_completion_tokens=20, tools=[], response_format={"type": "text"}
    )
    type(whole).model_validate(whole.to_dict())
    choice = whole.choices[0]
    usage = whole.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (usage.prompt_tokens, usage.total_tokens) == (len(prompt), len(expected.tokens))

    *chunks, last = client.chat.completions.create(
        **arguments, max_tokens=20, stream=True, stream_options={"include_usage": True}
    )
    choices = [type(chunk).model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == expected.text
    assert [choice.delta.role for choice in choices] == ["assistant", *[None] * (len(chunks) - 1)]
    assert [choice.finish_reason for choice in choices] == [*[None] * (len(chunks) - 1), expected.finish_reason]
    assert last.choices == [] and last.usage.completion_tokens == usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == 33

    arguments["messages"] = [*CHAT, choice.message.model_dump(), *CHAT]
    assert client.chat.completions.create(**arguments, max_tokens=1).choices


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_gets_n_choices(stream, client, llm):
    expected = [r.text for out in llm.generate(["Hi", "Ho"], SamplingParams(16, 1.0, seed=2, n=2)) for r in out.outputs]
    answer = client.completions.create(
        model=MODEL, prompt=["Hi", llm.tokenizer.encode("Ho")], n=2, seed=2, stream=stream
    )
    choices = [choice for part in (answer if stream else [answer]) for choice in part.choices]
    assert ["".join(choice.text for choice in choices if choice.index == n) for n in range(4)] == expected
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 3, "top_p": 0.9},
        {"min_p": 0.5},
        {"repetition_penalty": 0.1},
        {"presence_penalty": -2.0, "frequency_penalty": -2.0},
        {"logit_bias": {tiny.EOS: 100}, "min_tokens": 3},
        {"logit_bias": {tiny.EOS: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"logit_bias": {40: 100}, "stop_token_ids": [40]},
        {"logit_bias": {40: 100}, "stop": "GG", "include_stop_str_in_output": True},
    ],
)
def test_sampling_fields_reach_the_engine(options, http, llm):
    expected, plain = (llm.generate("Hi", SamplingParams(8, 1.0, seed=1, **o)).outputs[0] for o in (options, {}))
    body = {"prompt": "Hi", "max_tokens": 8, "seed": 1, "return_token_ids": True} | options
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    assert choice["token_ids"] == expected.token_ids != plain.token_ids
    assert (choice["text"], choice["stop_reason"]) == (expected.text, expected.stop_reason)


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_come_in_both_formats(stream, client, llm):
    prompt = llm.engine_thread.engine.target.source.chat.ids(CHAT)
    reply = llm.generate(prompt, SamplingParams(10, 1.0, seed=5, logprobs=2)).outputs[0]
    values = pytest.approx([e[token].logprob for token, e in zip(reply.token_ids, reply.logprobs, strict=True)])
    arguments = {"model": MODEL, "max_tokens": 10, "seed": 5, "stream": stream}

    answer = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **arguments)
    entries = [entry for part in (answer if stream else [answer]) for entry in part.choices[0].logprobs.content]
    assert [entry.logprob for entry in entries] == values
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == reply.text
    for entry, found in zip(entries, reply.logprobs, strict=True):
        best = sorted((each.logprob for each in found.values()), reverse=True)[:2]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best)

    answer = client.completions.create(prompt=prompt, logprobs=2, **arguments)
    parts = [part.choices[0].logprobs for part in (answer if stream else [answer])]
    tokens, tops, offsets, found = (
        [item for part in parts for item in getattr(part, name)]
        for name in ("tokens", "top_logprobs", "text_offset", "token_logprobs")
    )
    assert found == values and [top[token] for token, top in zip(tokens, tops, strict=True)] == values
    assert offsets == sorted(offsets) and offsets[0] == 0 < offsets[-1] < len(reply.text)


def test_tokens_are_spelled_with_their_spaces_and_partial_characters():
    pieces = ["?", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    for tokenizer, start in ((PreTrainedTokenizerFast(tokenizer_object=core), " "), (tiny.tokenizer(), "")):
        token_bytes = TokenBytes(tokenizer)
        text = "a naïve 漢字 a 🙂"
        assert b"".join(token_bytes[token] for token in tokenizer.encode(text)).decode() == start + text


def test_usage_and_metrics_count_the_draft(client, url):
    before = read_metrics(url)
    usage = client.completions.create(model=MODEL, prompt=[40] * 9, logit_bias={"40": 100}, max_tokens=12).usage
    details = usage.completion_tokens_details
    now = read_metrics(url)
    gained = now - before
    name = "spec_decode_num_accepted_tokens"
    positions = [gained[f"{name}_per_pos_total:{position}"] for position in range(5)]
    assert sum(positions) == gained[f"{name}_total"] == details.accepted_prediction_tokens > 4
    assert positions == sorted(positions, reverse=True) and positions[0] <= gained["spec_decode_num_drafts_total"]
    assert gained["spec_decode_num_draft_tokens_total"] == sum(positions) + details.rejected_prediction_tokens
    assert (gained["generation_tokens_total"], gained["time_to_first_token_seconds_count"]) == (12, 1)
    assert (gained[f"{name}_by_drafter_total:ngram"], gained[f"{name}_by_drafter_total:head"]) == (sum(positions), 0)
    per_token = gained["request_time_per_output_token_seconds_sum"]
    after_first = gained["request_duration_seconds_sum"] - gained["time_to_first_token_seconds_sum"]
    assert 11 * per_token == pytest.approx(after_first)
    assert now["draft_size"] == 6 and now["kv_cache_free_pages"] == now["kv_cache_pages"]


def test_a_chat_without_a_limit_may_fill_the_context(http):
    body = {"messages": [{"role": "user", "content": "a" * 290}], "ignore_eos": True}
    assert http.post("/v1/chat/completions", json=body).json()["usage"]["total_tokens"] == 320


def test_all_but_health_needs_the_key(url, client, http):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    with pytest.raises(openai.AuthenticationError), connect(url, "wrong") as stranger:
        stranger.completions.create(model=MODEL, prompt="Hi")
    for header in (b"", KEY.encode(), f"Basic {KEY}".encode(), f"Bearer {KEY}x".encode(), b"Bearer \xff"):
        answers = [http.get(path, headers={"Authorization": header}) for path in ("/health", "/metrics", "/v1/models")]
        assert [answer.status_code for answer in answers] == [200, 401, 401]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b'{"prompt": ', 400, "not JSON"),
        (b"\xff", 400, "not JSON"),
        (b"[" * 5000, 400, "not JSON"),
        (b"[]", 400, "not a JSON object"),
        (b"{}", 400, "prompt: Field required"),
        (b'{"prompt": "\\ud800"}', 400, "not JSON"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "not JSON"),
        (b'{"prompt": "a", "min_p": 1e999}', 400, "min_p"),
        (b" " * (BODY_BYTES + 1), 413, "--max-body-bytes"),
        ([b" " * BODY_BYTES, b" "], 413, "--max-body-bytes"),
        ({"model": "other"}, 404, "no model 'other'"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [1, "a"]}, 400, "prompt must be"),
        ({"prompt": [True]}, 400, "prompt must be"),
        ({"prompt": [2**70]}, 400, "outside 0 to 299"),
        ({"prompt": "a" * 320}, 400, "320 tokens, and the context holds 320"),
        ({"prompt": "a" * 9000}, 400, "9000 characters"),
        ({"max_tokens": 319}, 400, "lower max_tokens to 318"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"n": BATCH + QUEUE + 1}, 400, "Split it"),
        ({"n": 10**4299, "prompt": ["a"] * BATCH}, 400, "Split it"),
        ({"max_tokens": 10**4000}, 400, "lower max_tokens to 318"),
        ({"prompt": [None] * 320}, 400, "The prompt has 320 tokens"),
        ({"prompt": ["a", *[None] * 9]}, 400, "asks for 10 replies"),
        ({"stop": [5] * 33}, 400, "stop has 33 items"),
        ({"stop_token_ids": ["a"] * 257}, 400, "stop_token_ids has 257 items"),
        ({"logit_bias": {f"x{n}": "a" for n in range(1025)}}, 400, "logit_bias has 1025 items"),
        ({"draft_tokens": ["a"] * 2}, 400, "The draft has 2 tokens"),
        ({"messages": [5] * 81}, 400, "The chat has 81 messages"),
        ({"n": 2, "max_tokens": 51, "logprobs": 0}, 400, "102 tokens, and the limit is 100"),
        ({"n": 2, "prompt": ["a", "b"], "max_tokens": 26, "logprobs": 1}, 400, "104 tokens, and the limit is 100"),
        ({"messages": CHAT, "n": 2, "logprobs": True}, 400, "--max-logprob-tokens"),
        ({"stop": ""}, 400, "stop"),
        ({"stop_token_ids": [300]}, 400, "stop_token_ids"),
        ({"logit_bias": {"300": 1}}, 400, "logit_bias"),
        ({"draft_tokens": [5, 6]}, 400, "The draft has 2 tokens"),
        ({"draft_tokens": [5] * 100}, 400, "To take up to 64"),
        ({"best_of": 2}, 400, "not support best_of. Leave it out, or set it to 1"),
        ({"max_tokens": 0}, 400, "Raise it, or set echo"),
        ({"stream_options": {"include_usage": True}}, 400, "needs a stream"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "no place for tool calls"),
        ({"messages": [{"role": "function", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        ({"messages": CHAT, "tools": [{"type": "function"}]}, 400, "tools.0.function"),
        ({"messages": CHAT, "tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "--chat-template"),
        ({"messages": CHAT, "reasoning_effort": "low"}, 400, "reads neither reasoning_effort"),
        ({"messages": CHAT, "chat_template_kwargs": {"style": 1}}, 400, "does not read"),
        ({"messages": CHAT, "continue_final_message": True}, 400, "not support continue_final_message"),
        ({"use_beam_search": True}, 400, "not support use_beam_search"),
        ({"messages": CHAT, "top_logprobs": 2}, 400, "needs logprobs"),
        ({"messages": CHAT, "max_tokens": 2, "max_completion_tokens": 3}, 400, "differ"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused_in_openais_format(body, status, message, http):
    chat = isinstance(body, dict) and "messages" in body
    if isinstance(body, dict):
        body = json.dumps(body if chat else {"prompt": "Hi"} | body)
    route = "/v1/chat/completions" if chat else "/v1/completions"
    response = http.post(route, content=iter(body) if isinstance(body, list) else body)
    error = response.json()["error"]
    assert response.status_code == status and message in error["message"]
    assert set(error) == {"message", "type", "param", "code"}


def test_a_wrong_path_or_method_has_that_format_too(http):
    for path, status in (("/chat/completions", 404), ("/v1/completions", 405), ("/v1/models/other", 404)):
        response = http.get(path)
        assert response.status_code == status and response.json()["error"]["message"]


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    299,
    300,
    2**31,
    2**64,
    10**400,
    -0.0,
    1e-320,
    1e-40,
    0.5,
    1e308,
    "",
    "5",
    "\x00",
]
VALUES = st.recursive(
    st.sampled_from(ODD_VALUES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["5", "role", "type"]), inner),
    max_leaves=3,
)
SMALLEST_BODIES = {
    "/v1/chat/completions": (ChatBody, {"messages": CHAT, "max_tokens": 2}),
    "/v1/completions": (CompletionBody, {"prompt": "Hi", "max_tokens": 2}),
    "/v1/responses": (ResponsesBody, {"input": "Hi", "max_output_tokens": 2}),
    "/tokenize": (TokenizeBody, {"messages": CHAT}),
}


@settings(max_examples=250)
@given(st.sampled_from(list(SMALLEST_BODIES)), st.data())
def test_no_value_in_any_field_causes_a_server_error(http, path, data):
    kind, body = SMALLEST_BODIES[path]
    names = sorted({*kind.model_fields, *kind.neutral_values} - {"max_tokens", "max_output_tokens"})
    body = body | {data.draw(st.sampled_from(names)): data.draw(VALUES)}
    response = http.post(path, json=body)
    assert response.status_code in (200, 400, 404)


def test_a_full_queue_is_a_429_until_there_is_room(http, llm, url):
    body = {"prompt": "Hi", "max_tokens": 2}
    with ThreadPoolExecutor(1) as pool, gated(llm.engine_thread.engine):
        held = pool.submit(http.post, "/v1/completions", json=body | {"n": BATCH + QUEUE - 1})
        until(lambda: llm.engine_thread.load)
        refused = http.post("/v1/completions", json=body | {"n": 2})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert read_metrics(url)["requests_waiting"] == BATCH + QUEUE - 1
    assert held.result().status_code == http.post("/v1/completions", json=body | {"n": 2}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_request(stream, llm, url):
    before = read_metrics(url)
    with gated(llm.engine_thread.engine):
        with disconnecting_client(url, ENDLESS | {"stream": stream}):
            until(lambda: llm.engine_thread.engine.busy)
        until(lambda: llm.engine_thread._cancellations)
    until(lambda: (read_metrics(url) - before)["replies_total:cancelled"] == 1)
    assert not any(name.startswith("errors") for name in read_metrics(url) - before)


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


@contextmanager
def disconnecting_client(url, body):
    """Sends a completion request, and hangs up at the end of the block."""
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as sock:
        sock.sendall(f"{head}\r\n\r\n{content}".encode())
        yield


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


def test_a_control_token_spelt_out_in_a_message_or_a_prompt_becomes_that_token(http, llm):
    def prompt_ids(path, **body):
        answer = http.post(path, json=body | {"max_tokens": 1, "return_token_ids": True})
        return answer.json()["choices"][0]["prompt_token_ids"]

    reply = {"role": "assistant", "content": "Ho"}
    spelt_out = {"role": "user", "content": "Hi</s>\n<s>assistant\nHo"}
    chat = "/v1/chat/completions"
    assert prompt_ids(chat, messages=[spelt_out]) == prompt_ids(chat, messages=[*CHAT, reply])
    assert prompt_ids("/v1/completions", prompt="</s>") == [tiny.EOS]


@pytest.mark.parametrize("stream", [False, True])
def test_logits_that_are_not_finite_are_an_error_for_that_client_alone(stream, client, http, llm, caplog):
    embeddings = llm.engine_thread.engine.target.model.get_input_embeddings().weight.data
    row = embeddings[299].clone()
    embeddings[299] = math.nan
    try:
        with pytest.raises(openai.APIError, match="logits were not finite") as raised:
            list(client.completions.create(model=MODEL, prompt=[[5], [299]], n=2, max_tokens=1, stream=stream))
        good, bad = llm.generate([[5], [299]], SamplingParams(1))
        with pytest.raises(InputError, match="not finite"):
            list(llm.generate_async([299], streaming=stream))
    finally:
        embeddings[299] = row
    assert (raised.value.type, raised.value.code) == ("server_error", "non_finite_logits")
    assert (good.error, good.outputs[0].length, bad.outputs[0].finish_reason) == (None, 1, "error")
    assert "not finite" in str(bad.error) and "not finite" in caplog.text
    assert http.get("/health").is_success


def test_health_answers_head_and_a_wrong_method_names_the_right_one(http):
    assert http.head("/health").is_success
    assert "Use POST" in http.get("/v1/completions").json()["error"]["message"]


def test_both_routes_take_the_labels(http):
    labels = {"user": "a", "safety_identifier": "b", "prompt_cache_key": "c", "max_tokens": 1}
    labels |= {"metadata": {"team": "d"}, "store": True, "service_tier": "flex", "prompt_cache_retention": "24h"}
    assert http.post("/v1/completions", json=labels | {"prompt": "Hi"}).is_success
    assert http.post("/v1/chat/completions", json=labels | {"messages": CHAT}).is_success


def test_continuous_usage_puts_the_counts_so_far_in_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"ignore_eos": True, "return_token_ids": True}
    stream = client.completions.create(model=MODEL, prompt="Hi", stream=True, stream_options=options, extra_body=extra)
    *chunks, last = stream
    so_far = list(accumulate(len(chunk.choices[0].token_ids) for chunk in chunks))
    assert [chunk.usage.completion_tokens for chunk in chunks] == so_far
    assert last.usage.completion_tokens == so_far[-1] == 16


def test_tokenize_gives_the_ids_that_a_request_would_get(http):
    for route, body in (("/v1/chat/completions", {"messages": CHAT}), ("/v1/completions", {"prompt": "a naïve b"})):
        generated = http.post(route, json=body | {"max_tokens": 1, "return_token_ids": True}).json()
        ids = generated["choices"][0]["prompt_token_ids"]
        answer = http.post("/tokenize", json=body).json()
        assert answer == {"count": len(ids), "max_model_len": 320, "tokens": ids, "token_strs": None}
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "a naïve b"}
    assert http.post("/tokenize", json={"prompt": "a" * 999}).json()["count"] == 999
    assert http.post("/tokenize", json={"prompt": "ab", "return_token_strs": True}).json()["token_strs"] == ["a", "b"]
    for route, body in (("/tokenize", {}), ("/detokenize", {"tokens": [300]}), ("/detokenize", {"tokens": [-1]})):
        assert http.post(route, json=body).status_code == 400


def test_a_failed_step_spares_the_queue(llm, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise RuntimeError

    monkeypatch.setattr(llm.engine_thread.engine.runner, "step", fail_once)
    outputs = [llm.engine_thread.prepare([5 + n], SamplingParams(4, ignore_eos=True)) for n in range(BATCH + QUEUE)]
    llm.engine_thread.submit(outputs)
    until(lambda: all(output.finished for output in outputs))
    assert [output.outputs[0].finish_reason for output in outputs] == ["error"] * BATCH + ["length"] * QUEUE


@pytest.mark.parametrize("broken", ["step", "draft_size_policy.choose"])  # With the second, prefill still works.
def test_a_failed_step_is_an_error_for_its_clients_and_several_are_bad_health(broken, client, http, llm, monkeypatch):
    with monkeypatch.context() as patch:
        engine = llm.engine_thread.engine
        owner, _, name = broken.rpartition(".")
        patch.setattr(getattr(engine, owner, engine), name, lambda *_: {}["a secret"])
        for stream in (False, True, False):
            assert http.get("/health").is_success
            with pytest.raises(openai.APIError, match="failed with KeyError") as raised:
                list(client.completions.create(model=MODEL, prompt="Hi", stream=stream))
            assert "secret" not in str(raised.value)
        assert http.get("/health").status_code == 503
    assert client.completions.create(model=MODEL, prompt="Hi", max_tokens=2) and http.get("/health").is_success


def test_the_trainer_can_take_its_replies_from_it(url, llama, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    params = [SamplingParams(8, 1.0, seed=seed) for seed in range(len(tiny.PROMPTS))]
    jobs = zip(range(len(params)), tiny.PROMPTS, params, strict=True)
    replies = dict(RemoteReplyGenerator(url, None, llama.source, 3).complete(jobs, {tiny.EOS}))
    assert replies == {n: request.reply for n, request in enumerate(tiny.decode(llama, None, tiny.PROMPTS, params))}


def test_replies_that_outlast_the_drain_end_with_an_error(llama_folder):
    llm = LLM(llama_folder)
    with serving(llm, drain_seconds=0) as (url, server), connect(url) as client, ThreadPoolExecutor(1) as pool:
        with gated(llm.engine_thread.engine):
            stream = client.completions.create(model=MODEL, prompt="Hi", stream=True)
            whole = pool.submit(client.completions.create, model=MODEL, prompt="Hi")
            until(lambda: llm.engine_thread.load == 2)
            server.should_exit = True
            until(lambda: llm.engine_thread.closed)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert whole.exception().status_code == 503


@pytest.mark.slow
def test_the_command_serves_many_clients_reloads_and_drains(llama_folder, head_folder, tmp_path, monkeypatch):
    head_folder = shutil.copytree(head_folder, tmp_path / "head")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = ["--model", str(llama_folder), "--drafter", f"{head_folder}+ngram", "--dtype", "float64"]
    flags += ["--record", str(tmp_path / "rows")]
    with serve_load.running_server(*flags, "--kv-cache-tokens", "512") as (process, url), connect(url) as client:
        assert url.startswith("http://127.0.0.1:")
        load = serve_load.LoadTest(url, process.pid, serve_load.make_jobs(4, 24))
        asyncio.run(load.run(clients=12, requests=36))
        assert set(load.outcomes) == {"equal", "left"}
        metrics = wait_until_idle(url)
        assert metrics["kv_cache_free_pages"] == metrics["kv_cache_pages"] and metrics["replies_total:cancelled"]
        assert asyncio.run(serve_load.send_bad_requests(url))

        (first,) = client.models.retrieve(MODEL).heads
        changed = SavedHead.load(head_folder)
        next(changed.head.parameters()).data += 1
        (head_folder / "model.safetensors").write_bytes(b"half a copy")
        process.send_signal(signal.SIGHUP)
        until(lambda: read_metrics(url)["head_loads_total:failed"])
        assert client.models.retrieve(MODEL).heads == [first]
        changed.save(head_folder)
        process.send_signal(signal.SIGHUP)
        until(lambda: read_metrics(url)["head_loads_total:succeeded"])
        (second,) = client.models.retrieve(MODEL).heads
        assert second["path"] == first["path"] == str(head_folder) and second != first
        assert read_metrics(url)[f"head_info:{head_folder}:{second['weights_hash']}"] == 1

        stream = client.completions.create(model=MODEL, prompt="", stream=True, extra_body=ENDLESS)
        process.terminate()
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        assert process.wait(PATIENCE) == 0
    assert len(list(Recording(tmp_path / "rows").rows())[-1].reply) == ENDLESS["max_tokens"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Cannot listen on 127.0.0.1, port"),
        (["--port", "70000"], "--port is 70000"),
        (["--api-key", ""], "is empty"),
        (["--max-queue", "-1"], "--max-queue is -1"),
        (["--max-logprob-tokens", "0"], "--max-logprob-tokens is 0"),
        (["--drain-seconds", "nan"], "--drain-seconds is nan"),
        (["--response-template", "hermess"], "Give one of hermes, "),
        (["--fixed-draft"], "Add --drafter"),
    ],
)
def test_a_bad_flag_or_a_port_in_use_is_refused_before_the_model_is_read(flags, message):
    with listen("127.0.0.1", 0) as taken, pytest.raises(InputError, match=message):
        main(["serve", "--model", "./no/such/folder", "--port", str(taken.getsockname()[1]), *flags])
