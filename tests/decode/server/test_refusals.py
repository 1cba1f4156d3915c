"""Tests that the server refuses a bad request in OpenAI's format, and never fails on one."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.serve_load import KEY, MODEL
from decode.server.protocol.chat import ChatBody
from decode.server.protocol.completions import CompletionBody
from decode.server.protocol.responses import ResponsesBody
from decode.server.protocol.tokenize import TokenizeBody
from tests.support.serving import BATCH, BODY_BYTES, CHAT, QUEUE, connect

pytestmark = [
    pytest.mark.usefixtures("nothing_is_left"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # The client calls /v1/completions deprecated.
]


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


def test_health_answers_head_and_a_wrong_method_names_the_right_one(http):
    assert http.head("/health").is_success
    assert "Use POST" in http.get("/v1/completions").json()["error"]["message"]
