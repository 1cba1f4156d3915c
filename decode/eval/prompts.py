"""Prompts to measure with. They are written in Spec-Bench's format, and read from data of any shape."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from decode.model.checkpoint import ModelCheckpoint
from spec_common.atomic_io import write_text
from spec_common.console import log
from spec_common.data.readers import TEXT, find_files, read_rows, suffix
from spec_common.data.row_formats import COLUMNS, Chat, Content, Message, Text, at, parse_row
from spec_common.errors import InputError, require

# Spec-Bench's six tasks. Its file names the first by MT-Bench's own categories.
MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
OTHER_TASKS = {"translation", "summarization", "qa", "math_reasoning", "rag"}


@dataclass(frozen=True)
class Question:
    category: str
    turns: tuple[str, ...]
    system: str | None = None
    is_raw: bool = False  # its one turn is a text to go on with, and no chat
    tools: Sequence[dict[str, Any]] | None = None

    @classmethod
    def of(cls, content: Content, category: str) -> "Question | None":
        """The user's turns of a chat. Tokens, and a chat without a user, hold no question."""
        if isinstance(content, Text):
            return cls(category, (content.text,), is_raw=True) if content.text.strip() else None
        if not isinstance(content, Chat):
            return None
        first, asked = content.messages[0], [one["content"] for one in content.messages if one["role"] == "user"]
        system = first["content"] if first["role"] == "system" else None
        return cls(category, (*asked, *content.follow_ups), system, tools=content.tools) if asked else None

    def prompt(self, source: ModelCheckpoint, replies: Sequence[str] = ()) -> list[int]:
        if self.is_raw:
            return source.chat.plain_text_ids(self.turns[0])
        return source.chat.ids(self.messages(replies), self.tools)

    def messages(self, replies: Sequence[str] = ()) -> list[Message]:
        """The chat up to the first turn that has no reply yet."""
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        for turn, reply in zip(self.turns, replies, strict=False):
            messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": reply}]
        return [*messages, {"role": "user", "content": self.turns[len(replies)]}]


def read_questions(name: str | Path) -> list[Question]:
    questions = [question for path in find_files(name, log.print) for question in _read(path)]
    require(questions, f"{name} has no questions. Write one a row, or leave out --questions.")
    return questions


def write_questions(path: Path, questions: Sequence[Question]) -> None:
    rows = (
        {"question_id": n, "category": q.category}
        | ({"text": q.turns[0]} if q.is_raw else {"turns": q.turns})
        | ({} if q.system is None else {"system": q.system})
        | ({"tools": q.tools} if q.tools else {})
        for n, q in enumerate(questions, start=1)
    )
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def by_task(questions: Sequence[Question]) -> list[Question]:
    """In Spec-Bench's file, MT-Bench's categories become one, in which they take turns. Any other stays as it is."""
    if {question.category for question in questions} - MT_BENCH != OTHER_TASKS:
        return list(questions)
    chats = take_evenly([question for question in questions if question.category in MT_BENCH], None)
    others = [question for question in questions if question.category in OTHER_TASKS]
    return [*(replace(question, category="mt_bench") for question in chats), *others]


def take_evenly(questions: Sequence[Question], limit: int | None) -> list[Question]:
    """The first of each category, then the second of each, and so on."""
    categories: dict[str, list[Question]] = {}
    for question in questions:
        categories.setdefault(question.category, []).append(question)
    return [question for question in chain(*zip_longest(*categories.values())) if question][:limit]


def _read(path: Path) -> Iterator[Question]:
    for row in read_rows(path, COLUMNS, log.print):
        with at(row.place):
            content, category = parse_row(row.read())
            if not (question := Question.of(content, category or "all")):
                raise InputError("it has no turn of a user")
        if suffix(path) == TEXT:  # a question on each line
            yield from (Question("all", (line.strip(),)) for line in question.turns[0].split("\n") if line.strip())
        else:
            yield question
