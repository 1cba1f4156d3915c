"""Recognises a row's format by its fields, and parses it into a chat, a text or tokens.

The errors here are clauses about the row. The caller puts the row's place before them, and advice after them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from spec_common.data.anthropic_blocks import anthropic_tools
from spec_common.data.logs import REQUESTS, Unwrapped, unwrap
from spec_common.data.messages import Message, content_text, parse_messages, parse_turns
from spec_common.data.values import (
    as_list,
    as_text,
    as_texts,
    check_value,
    fields_of,
    is_json,
    is_list_of_texts,
    parse_cell,
    take_field,
)
from spec_common.errors import InputError, require

MAX_UNUSED_FIELDS = 20  # No more names of unused fields are collected once there are this many.
IGNORED_LABEL = -100  # transformers marks a token without a loss in this way.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "prompts", "instruction", "question", "query")
REPLIES = ("completion", "response", "output", "answer", "reply")
TOKENS = ("input_ids", "loss_mask", "labels", "attention_mask")
INPUTS = ("context", "input")  # what an instruction is about
SYSTEMS = ("system", "system_prompt")
CONTENTS = {*CHATS, *PROMPTS, "input_ids", "turns", "text"}
COLUMNS = {*CONTENTS, *REPLIES, *INPUTS, *SYSTEMS, *TOKENS, *REQUESTS, "category"}
EXAMPLE = (
    'Write rows like {"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": "Hi"} or {"text": "Rain fell."}'
)


@dataclass(frozen=True)
class Chat:
    """Holds a conversation in OpenAI's message format."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] | None = None
    follow_ups: Sequence[str] = ()  # the user's later turns, where the data has no replies to stand between them
    template_kwargs: dict[str, Any] | None = None  # the chat template's variables, such as enable_thinking
    is_request: bool = False  # whether it is one logged call of an API, which asked only for the last reply
    notes: Sequence[str] = ()  # what reading it left out, as things to count


@dataclass(frozen=True)
class Text:
    """Holds a plain text, all of which is learnt."""

    text: str


@dataclass(frozen=True)
class Tokens:
    """Holds a row that is already tokenized, and its loss mask."""

    ids: Sequence[int]
    supervised: Sequence[bool]

    def check(self, vocab_size: int, model: str) -> None:
        require(
            self.ids and min(self.ids) >= 0 and max(self.ids) < vocab_size,
            f"input_ids are not all from 0 to {vocab_size - 1}, the tokens of {model}",
        )


Content = Chat | Text | Tokens


def parse_row(value: Any, unused_fields: set[str] | None = None) -> tuple[Content, str | None]:
    """Returns a row's content and category. The names of its other fields are added to `unused_fields`.

    It raises `SkippedRowError` for a log's row that holds no chat, such as a failed request.
    """
    if isinstance(value, list):
        value = {"messages": value}
    elif isinstance(value, str):
        value = {"prompt": value}
    # A blank cell counts as a missing field, except for `text`, since corpora do have blank texts.
    row = {name: item for name, item in fields_of(value).items() if name == "text" or not _is_blank(item)}
    log = unwrap(row, is_plain=bool(row.keys() & CONTENTS))
    require(not {"image", "images"} & {*row, *log.row}, "it has an image, and heads learn only text")
    row = log.row
    content = _take_content(row, log)
    category = row.pop("category" if "category" in row else "source", None)
    if unused_fields is not None and len(unused_fields) < MAX_UNUSED_FIELDS:
        unused_fields.update(map(str, row), log.unused)
    return content, None if category is None else as_text(str(category), "category")


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _take_content(row: dict[str, Any], log: Unwrapped) -> Content:
    """Returns the row's content. Like every `_take` function, it removes the fields that it reads from `row`."""
    if "input_ids" in row:
        return _tokens({column: row.pop(column) for column in TOKENS if column in row})
    if row.keys() & {*CHATS, "turns", "input", *PROMPTS}:
        return _take_chat(row, log)
    if "text" in row:
        return Text(as_text(row.pop("text"), "text"))
    raise InputError(f"it has no chat, prompt or text in its fields ({', '.join(row)[:200] or 'none'}). {EXAMPLE}")


def _take_chat(row: dict[str, Any], log: Unwrapped) -> Chat:
    notes = log.notes
    messages, follow_ups = _take_messages(row, notes)
    require(messages, "it has no messages")
    if log.reply:
        messages = _with_response(messages, parse_messages(log.reply, "response", notes))
    if messages[-1]["role"] != "assistant" and not follow_ups and row.keys() & REPLIES:
        messages += _take_reply(row, notes)
    if messages[0]["role"] != "system" and row.keys() & SYSTEMS:
        field, system = take_field(row, SYSTEMS)
        # Anthropic gives a list of parts. A list of texts may hold alternatives, so `as_text` refuses it.
        text = as_text(system, field) if is_list_of_texts(system) else content_text(system, field)
        messages.insert(0, {"role": "system", "content": text})
    tools = anthropic_tools(_take_tools(row) or [], notes) or None
    check_value([messages, tools])
    return Chat(messages, tools, follow_ups, _take_template_kwargs(row), log.is_request, tuple(dict.fromkeys(notes)))


def _take_messages(row: dict[str, Any], notes: list[str]) -> tuple[list[Message], list[str]]:
    """Returns the chat and the user's later turns, without a reply or a system prompt that has its own column."""
    if row.keys() & CHATS:
        field, chat = take_field(row, CHATS)
        return parse_messages(as_list(chat, field), field, notes), []
    if "turns" not in row:
        return _take_prompt(row, notes)
    turns = as_list(row.pop("turns"), "turns")
    if isinstance(turns[0], dict):
        return parse_messages(turns, "turns", notes), []
    first, *follow_ups = as_texts(turns, "turns")
    return [{"role": "user", "content": first}], follow_ups


def _with_response(messages: list[Message], response: list[Message]) -> list[Message]:
    """Appends a response. If the request ends with the beginning of a reply, the response continues that."""
    last = messages[-1]
    if not response or last["role"] != "assistant" or "tool_calls" in last:
        return messages + response
    first, *others = response
    return [*messages[:-1], first | {"content": last["content"] + first["content"]}, *others]


def _take_prompt(row: dict[str, Any], notes: list[str]) -> tuple[list[Message], list[str]]:
    """Reads a prompt, or Alpaca's history, instruction and input. It returns the chat and the user's later turns."""
    asked = [take_field(row, PROMPTS)] if row.keys() & PROMPTS else []
    asked += [(column, row.pop(column)) for column in INPUTS if column in row]
    field, prompt = asked[0]
    follow_ups: list[str] = []
    if len(asked) > 1:
        prompt = "\n\n".join(as_text(value, column) for column, value in asked)
    elif is_list_of_texts(prompt):
        prompt, *follow_ups = as_texts(prompt, field)
    return _take_history(row) + parse_turns(prompt, "user", field, notes), follow_ups


def _take_history(row: dict[str, Any]) -> list[Message]:
    given = row.pop("history", "[]")
    messages = []
    pairs = [] if given == "[]" else as_list(given, "history")
    for index, pair in enumerate(pairs):
        require(isinstance(pair, list) and len(pair) == 2, f"history[{index}] is not a pair of a prompt and a reply")
        for side, role in enumerate(("user", "assistant")):
            messages.append({"role": role, "content": content_text(pair[side], f"history[{index}][{side}]")})
    return messages


def _take_reply(row: dict[str, Any], notes: list[str]) -> list[Message]:
    """Reads the last reply. A list of texts holds alternatives, so all but the first stay in the row, unused."""
    field, reply = take_field(row, REPLIES)
    if is_list_of_texts(reply):
        reply, *alternatives = reply
        if alternatives:
            row[f"{field}[1:]"] = alternatives
    return parse_turns(reply, "assistant", field, notes)


def _take_tools(row: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = parse_cell(row.pop("tools", None))
    if not tools:
        return None
    is_list_of_objects = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    require(is_list_of_objects, "tools is not a list of objects")
    return tools


def _take_template_kwargs(row: dict[str, Any]) -> dict[str, Any] | None:
    given = parse_cell(row.pop("chat_template_kwargs", {}))
    require(isinstance(given, dict), "chat_template_kwargs is not an object")
    check_value(given)
    require(is_json(given), "chat_template_kwargs has a name or a value that JSON cannot hold")
    # Parquet gives a null for each variable that only other rows set.
    return {name: value for name, value in given.items() if value is not None} or None


def _tokens(row: dict[str, Any]) -> Tokens:
    """Reads `input_ids` without their padding. The mask is `loss_mask`, or else `labels`, or else every token."""

    def numbers(column: str) -> list[int]:
        values = as_list(row[column], column)
        require(all(isinstance(value, int) for value in values), f"{column} has a non-integer value")
        return values

    ids = numbers("input_ids")
    masks = {}
    if "loss_mask" in row:
        require({*numbers("loss_mask")} <= {0, 1}, "loss_mask has values other than 0 and 1")
        masks["loss_mask"] = list(map(bool, numbers("loss_mask")))
    if "labels" in row:
        labels = numbers("labels")
        match_ids = all(label in (IGNORED_LABEL, token) for label, token in zip(labels, ids, strict=False))
        require(match_ids, f"each of its labels must equal the token in input_ids, or be {IGNORED_LABEL}")
        masks["labels"] = [label != IGNORED_LABEL for label in labels]
    attended = list(map(bool, numbers("attention_mask"))) if "attention_mask" in row else [True] * len(ids)
    for column, mask in (masks | {"attention_mask": attended}).items():
        require(len(mask) == len(ids), f"{column} has {len(mask)} entries, but input_ids has {len(ids)}")
    supervised = next(iter(masks.values()), attended)
    return Tokens(list(compress(ids, attended)), list(compress(supervised, attended)))
