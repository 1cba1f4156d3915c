"""Reads the prompts for a measurement from any supported data format, and writes them in Spec-Bench's."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from decode.grammar.params import GuidedDecodingParams
from decode.model.checkpoint import ModelCheckpoint
from spec_common.atomic_io import write_text
from spec_common.console import log, log_counts
from spec_common.data.bad_rows import error_context
from spec_common.data.messages import Arguments, Message
from spec_common.data.readers import TEXT, Row, SkippedRowError, find_files, suffix
from spec_common.data.row_formats import Chat, Content, Text, parse_row
from spec_common.data.rows import rows_by_file
from spec_common.errors import InputError, require

# Spec-Bench has six tasks. Its file labels the questions of the first with MT-Bench's own categories.
MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
OTHER_TASKS = {"translation", "summarization", "qa", "math_reasoning", "rag"}


@dataclass(frozen=True)
class Question:
    """Holds the user's turns of one chat, or one text to continue."""

    category: str
    turns: tuple[str, ...]
    system: str | None = None
    is_raw: bool = False  # If true, the only turn is a text to continue, with no chat template.
    tools: Sequence[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] | None = None  # They override the variables that every chat gets.
    # Only `bench` uses these two.
    guided_decoding: GuidedDecodingParams | None = None
    prediction: str | None = None
    # If set, these messages are the prompt, after `system`. The only turn is then the last that the user wrote in them.
    history: Sequence[Message] = ()

    @classmethod
    def of(cls, content: Content, category: str) -> "Question | None":
        """Makes a question of a row. Returns None for token ids, blank text or a chat with no user message.

        A logged request asks only for its last reply. So does a chat with tool results, which answer the data's calls.
        """
        if isinstance(content, Text):
            return cls(category, (content.text,), is_raw=True) if content.text.strip() else None
        if not isinstance(content, Chat):
            return None
        user_turns = [message["content"] for message in content.messages if message["role"] == "user"]
        if not user_turns:
            return None
        if content.is_request or any(message["role"] == "tool" for message in content.messages):
            asked = [end for end, message in enumerate(content.messages, start=1) if message["role"] != "assistant"]
            return cls.before(content, asked[-1], category)
        return cls._with_settings_of(content, category, (*user_turns, *content.follow_ups))

    @classmethod
    def before(cls, chat: Chat, end: int, category: str) -> "Question | None":
        """Asks for the reply that follows a chat's first `end` messages. Returns None if none is the user's."""
        start = int(chat.messages[0]["role"] == "system")
        messages = chat.messages[start:end]
        user_turns = [message["content"] for message in messages if message["role"] == "user"]
        if not user_turns:
            return None
        question = cls._with_settings_of(chat, category, (user_turns[-1],))
        return replace(question, history=messages) if len(messages) > 1 else question

    @classmethod
    def _with_settings_of(cls, chat: Chat, category: str, turns: tuple[str, ...]) -> "Question":
        first = chat.messages[0]
        system = first["content"] if first["role"] == "system" else None
        return cls(category, turns, system, tools=chat.tools, template_kwargs=chat.template_kwargs)

    @property
    def user_turns(self) -> Sequence[str]:
        """Returns all that the user writes in the chat, its history included."""
        return [message["content"] for message in self.history if message["role"] == "user"] or self.turns

    def prompt(self, source: ModelCheckpoint, replies: Sequence[str] = ()) -> list[int]:
        """Returns the token ids of the prompt that follows `replies`."""
        if self.is_raw:
            return source.chat.plain_text_ids(self.turns[0])
        return source.chat.with_template_kwargs(self.template_kwargs).ids(self.messages(replies), self.tools)

    def messages(self, replies: Sequence[str] = ()) -> list[Message]:
        """Returns the chat up to the first turn that has no reply yet."""
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        if self.history:
            return [*messages, *self.history]
        for turn, reply in zip(self.turns, replies, strict=False):
            messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": reply}]
        return [*messages, {"role": "user", "content": self.turns[len(replies)]}]


def read_questions(name: str | Path) -> list[Question]:
    left_out: Counter[str] = Counter()
    files = rows_by_file(find_files(name, log.print), log.print)
    questions = [question for path, rows in files for question in _read(path, rows, left_out)]
    log_counts(left_out)
    require(questions, f"{name} has no questions. Put one in each row, or leave out --questions.")
    return questions


def write_questions(path: Path, questions: Sequence[Question]) -> None:
    lines = []
    for number, question in enumerate(questions, start=1):
        row: dict[str, Any] = {"question_id": number, "category": question.category}
        row |= {"request": _chat_fields(question)} if question.history else _chat_fields(question)
        if question.guided_decoding:
            row["guided_decoding"] = asdict(question.guided_decoding)
        if question.prediction:
            row["prediction"] = question.prediction
        lines.append(json.dumps(row, default=str) + "\n")
    write_text(path, "".join(lines))


def _chat_fields(question: Question) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if question.is_raw:
        row["text"] = question.turns[0]
    elif question.history:
        row["messages"] = list(map(_as_sent, question.messages()))
    else:
        row["turns"] = question.turns
    if question.system is not None and not question.history:
        row["system"] = question.system
    if question.tools:
        row["tools"] = question.tools
    if question.template_kwargs:
        row["chat_template_kwargs"] = question.template_kwargs
    return row


def _as_sent(message: Message) -> Message:
    """Gives tool calls their arguments as the text that they came as, since some templates render that."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = arguments.given_as if isinstance(arguments, Arguments) else arguments
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message


def by_task(questions: Sequence[Question]) -> list[Question]:
    """Interleaves MT-Bench's categories into one, if these are Spec-Bench's questions. Others are left unchanged."""
    if {question.category for question in questions} - MT_BENCH != OTHER_TASKS:
        return list(questions)
    chats = take_evenly([question for question in questions if question.category in MT_BENCH], None)
    others = [question for question in questions if question.category in OTHER_TASKS]
    return [*(replace(question, category="mt_bench") for question in chats), *others]


def take_evenly(questions: Sequence[Question], limit: int | None) -> list[Question]:
    """Returns up to `limit` questions: the first of each category, then the second of each, and so on."""
    categories: dict[str, list[Question]] = {}
    for question in questions:
        categories.setdefault(question.category, []).append(question)
    return [question for question in chain(*zip_longest(*categories.values())) if question][:limit]


def batches_by_turn(questions: Sequence[Question], size: int) -> Iterator[tuple[int, list[int]]]:
    """Yields a chat turn and the indices of a batch of questions. Going turn by turn keeps the batches full."""
    for turn in range(max(len(question.turns) for question in questions)):
        indices = [index for index, question in enumerate(questions) if turn < len(question.turns)]
        for start in range(0, len(indices), size):
            yield turn, indices[start : start + size]


def _read(path: Path, rows: Iterable[Row], left_out: Counter[str]) -> Iterator[Question]:
    for row in rows:
        try:
            with error_context(row.place):
                question = _question(row.read(), left_out)
        except SkippedRowError as reason:
            left_out[f"skipped {reason}"] += 1
            continue
        if suffix(path) == TEXT:  # A text file has one question on each line.
            yield from (Question("all", (line.strip(),)) for line in question.turns[0].split("\n") if line.strip())
        else:
            yield question


def _question(value: Any, left_out: Counter[str]) -> Question:
    content, category = parse_row(value)
    question = Question.of(content, category or "all")
    if question is None:
        raise InputError("it has no turn of a user")
    if isinstance(content, Chat):
        left_out.update(content.notes)
    return _with_request_fields(question, value) if isinstance(value, dict) else question


def _with_request_fields(question: Question, row: dict[str, Any]) -> Question:
    if isinstance(row.get("prediction"), str):
        question = replace(question, prediction=row["prediction"])
    if constraint := row.get("guided_decoding"):
        names = [field.name for field in fields(GuidedDecodingParams)]
        require(
            isinstance(constraint, dict) and constraint.keys() <= set(names),
            f"its guided_decoding is not an object with keys among {', '.join(names)}",
        )
        question = replace(question, guided_decoding=GuidedDecodingParams(**constraint))
    return question
