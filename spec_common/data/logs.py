"""Unwraps a logged request and its response into the fields of a plain chat row.

It knows the bodies of OpenAI's Chat Completions and Responses and of Anthropic's Messages, and their batch lines.
"""

from dataclasses import dataclass, field
from typing import Any

from spec_common.data.readers import SkippedRowError, parsed
from spec_common.data.response_items import are_items, items_as_messages, responses_tools, with_instructions
from spec_common.errors import require

Fields = dict[str, Any]
REQUESTS = ("request", "request_body", "body", "params", "input")
RESPONSES = ("response", "response_body", "result", "output")
STATUSES = ("status", "status_code")
FAILED_STATES = ("failed", "error", "errored", "cancelled", "canceled", "expired")
FIRST_ERROR_CODE = 400
CHAT_ENDPOINTS = ("/chat/completions", "/responses", "/messages")
OTHER_ENDPOINTS = ("/completions", "/embeddings", "/moderations", "/generations", "/edits", "/count_tokens")
SERVER_STATE = ("previous_response_id", "conversation", "prompt")  # Responses takes a part of the chat from these.
OTHER_PROMPTS = ("messages", "conversations", "turns", "instruction", "prompts", "question", "query")
REPLY_FIELDS = ("content", "tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning", "thinking")
FAILED = "failed requests"
NOT_A_CHAT = "requests to other endpoints than a chat's"


@dataclass
class Unwrapped:
    """Holds a row's fields with any log's wrapping taken off."""

    row: Fields
    reply: list[Any] = field(default_factory=list)  # the response's messages
    is_request: bool = False  # whether the row is one call of an API, which asked only for the last reply
    notes: list[str] = field(default_factory=list)  # what was left out, as things to count
    unused: list[str] = field(default_factory=list)  # the wrapping's other fields


def unwrap(row: Fields, is_plain: bool) -> Unwrapped:
    """`is_plain` tells that the row has a chat, a prompt or a text of its own, so that it wraps no request."""
    name = None if is_plain else next((name for name in REQUESTS if _is_request(row.get(name), name)), None)
    if name:
        result = _unwrap_pair(dict(row), name)
    else:
        result = Unwrapped(dict(row))
        _take_response_beside(result)
    _convert_responses_request(result)
    return result


def _is_request(value: Any, name: str) -> bool:
    body = _body(value)
    if not isinstance(body, dict):
        return False
    return "messages" in body if name == "input" else bool(body.keys() & {"messages", "input", "prompt", "model"})


def _body(value: Any) -> Any:
    """Returns a request or response without the URL, status and headers that may be saved around it."""
    value = parsed(value)
    if not isinstance(value, dict):
        return value
    if value.get("type") == "succeeded":  # a result of Anthropic's batches
        return value.get("message")
    return parsed(value.get("body", value))


def _unwrap_pair(row: Fields, name: str) -> Unwrapped:
    request = parsed(row.pop(name))
    response = next((parsed(row.pop(name)) for name in RESPONSES if name in row), None)
    if any(map(has_failed, (row, response, _body(response)))):
        raise SkippedRowError(FAILED)
    url = str(row.get("url", request.get("url", ""))).partition("?")[0]
    if url.endswith(OTHER_ENDPOINTS) and not url.endswith(CHAT_ENDPOINTS):
        raise SkippedRowError(NOT_A_CHAT)
    body = dict(_body(request))
    if isinstance(body.get("extra_body"), dict):  # OpenAI's SDK sends these as fields of the body.
        body |= body.pop("extra_body")
    labels = {name: row.pop(name) for name in ("category", "source") if name in row}
    fields = {name: value for name, value in (labels | body).items() if value not in (None, [], "")}
    if "functions" in fields and "tools" not in fields and isinstance(fields["functions"], list):
        fields["tools"] = [{"type": "function", "function": function} for function in fields.pop("functions")]
    result = Unwrapped(fields, is_request=True, unused=list(row))
    _read_response(_body(response), result)
    return result


def has_failed(value: Any) -> bool:
    """Tells whether a row, a response or its body reports an error, or a request that was never run."""
    if not isinstance(value, dict):
        return False
    states = [str(value.get(name)).lower() for name in (*STATUSES, "type", "object")]
    codes = [int(state) for state in states if state.isdecimal() and len(state) == 3]
    has_error_code = any(code >= FIRST_ERROR_CODE for code in codes)
    return bool(value.get("error")) or has_error_code or any(state in FAILED_STATES for state in states)


def _take_response_beside(result: Unwrapped) -> None:
    """Reads the response of a row that is the request itself. A reply that is plain text or messages stays in it."""
    row = result.row
    for name in RESPONSES:
        body = _body(row.get(name))
        # An error that is saved as a string could as well be the text of a reply.
        is_error = isinstance(row.get(name), dict) and (has_failed(row[name]) or has_failed(body))
        if is_error or (_is_response(body) and has_failed(body)):
            raise SkippedRowError(FAILED)
        if _is_response(body) or (are_items(body) and isinstance(row[name], list)):
            del row[name]
            result.is_request = True
            _read_response(body, result)
            return
    if "messages" in row and _has_chat_choices(row):
        result.is_request = True
        _read_response({"choices": row.pop("choices")}, result)


def _is_response(body: Any) -> bool:
    if not isinstance(body, dict):
        return False
    is_message = body.get("type") == "message" and body.get("role") == "assistant"
    return is_message or body.get("object") in ("response", "text_completion") or _has_chat_choices(body)


def _has_chat_choices(body: Fields) -> bool:
    return isinstance(_first_choice(body).get("message"), dict)


def _first_choice(body: Fields) -> Fields:
    choices = parsed(body.get("choices"))
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}


def _read_response(body: Any, result: Unwrapped) -> None:
    """Sets the reply. A request whose response cannot be read is still a prompt for the target to answer."""
    if body is None:
        return
    if isinstance(body, str) and not body.lstrip().startswith(("{", "data:", "event:")):
        result.reply = [{"role": "assistant", "content": body}]
    elif are_items(body):
        result.reply = items_as_messages(body, "output", result.notes)
    elif isinstance(body, dict) and _is_whole_response(body):
        _read_whole_response(body, result)
    elif isinstance(body, dict) and ("text" in _first_choice(body) or body.get("object") == "list"):
        raise SkippedRowError(NOT_A_CHAT)
    else:
        result.notes.append("responses that are streamed, cut short or of an unknown shape, read as prompts only")


def _is_whole_response(body: Fields) -> bool:
    return _has_chat_choices(body) or isinstance(body.get("output"), list) or body.get("role") == "assistant"


def _read_whole_response(body: Fields, result: Unwrapped) -> None:
    choice = _first_choice(body)
    if choice:
        messages: list[Any] = [choice.get("message")]
        if len(parsed(body["choices"])) > 1:
            result.notes.append("responses with several choices, of which the first is read")
    elif isinstance(body.get("output"), list):
        messages = items_as_messages(body["output"], "response.output", result.notes)
    else:
        messages = [body]
    for message in messages:
        require(isinstance(message, dict), "its response has a choice without a message")
        reply = {name: value for name, value in message.items() if name in REPLY_FIELDS and value}
        if message.get("refusal"):
            reply.setdefault("content", message["refusal"])
        if reply:
            result.reply.append({"role": message.get("role") or "assistant", "content": "", **reply})
    stop_reason = choice.get("finish_reason", body.get("stop_reason"))
    if not result.reply:
        result.notes.append("empty responses, read as prompts only")
    elif stop_reason in ("length", "max_tokens") or body.get("incomplete_details"):
        result.notes.append("logged replies that were cut off")


def _convert_responses_request(result: Unwrapped) -> None:
    """Replaces the `instructions` and `input` of a request to Responses by messages."""
    row = result.row
    given = parsed(row.get("input"))
    is_responses = result.is_request or are_items(given) or row.keys() & {"instructions", "previous_response_id"}
    has_other_prompt = row.keys() & OTHER_PROMPTS or isinstance(row.get("prompt"), str | list)
    if given is None or has_other_prompt or not is_responses:
        return
    for name in SERVER_STATE:
        if name in row:
            raise SkippedRowError(f"requests whose chat is partly stored on the server ({name})")
    messages = [{"role": "user", "content": row.pop("input")}]
    if isinstance(given, list) and any(isinstance(item, dict) and "text" not in item for item in given):
        messages = items_as_messages(given, "input", result.notes)
    row["messages"] = with_instructions(messages, row.pop("instructions", ""))
    if "tools" in row:
        row["tools"] = responses_tools(parsed(row["tools"]), result.notes)
