"""Question files in Spec-Bench's format: a JSON object a line, with a `category` and the user's `turns`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from decode.source import Message
from heads.errors import InputError, first_line, require
from heads.files import write_text

BUILT_IN = Path(__file__).with_name("questions.jsonl")
# Spec-Bench's six tasks. Its file names the first by MT-Bench's own categories.
MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
OTHER_TASKS = {"translation", "summarization", "qa", "math_reasoning", "rag"}


@dataclass(frozen=True)
class Question:
    category: str
    turns: tuple[str, ...]
    system: str | None = None

    def messages(self, replies: Sequence[str] = ()) -> list[Message]:
        """The chat up to the first turn that has no reply yet."""
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        for turn, reply in zip(self.turns, replies, strict=False):
            messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": reply}]
        return [*messages, {"role": "user", "content": self.turns[len(replies)]}]


def read_questions(path: Path) -> list[Question]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Name a UTF-8 file of questions.") from error
    questions = [_parse(line, f"{path}, line {n}") for n, line in enumerate(lines, start=1) if line.strip()]
    require(questions, f"{path} has no questions. Write one a line, or leave out --questions.")
    return questions


def write_questions(path: Path, questions: Sequence[Question]) -> None:
    rows = (
        {"question_id": n, "category": q.category, "turns": q.turns}
        | ({} if q.system is None else {"system": q.system})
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


def _parse(line: str, place: str) -> Question:
    advice = 'Write each line like {"category": "qa", "turns": ["Name a fish"]}.'
    try:
        row = json.loads(line)
    except ValueError as error:
        raise InputError(f"{place} is not JSON. {advice}") from error
    turns = row.get("turns") if isinstance(row, dict) else None
    if not (isinstance(turns, list) and turns and all(isinstance(turn, str) for turn in turns)):
        raise InputError(f"{place} has no list of texts under `turns`. {advice}")
    require(isinstance(row.get("system"), str | None), f"{place} has a `system` that is not text. Mend it.")
    return Question(str(row.get("category", "all")), tuple(turns), row.get("system"))
