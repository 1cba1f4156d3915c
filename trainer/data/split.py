"""Which prompts validation asks, and which rows training must therefore leave out."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b

from decode.eval.prompts import Question
from decode.model.checkpoint import ModelCheckpoint
from spec_common.data.row_formats import Chat, Content, Text, Tokens
from spec_common.errors import InputError
from trainer.config.schema import Recipe

OPENING_TOKENS = 64  # of a text, for validation to go on from
NO_PROMPT, HELD_OUT = "rows without a prompt dropped", "rows with a held-out prompt"


def gist(text: str) -> str:
    """The same for prompts that differ only in case and spacing."""
    return " ".join(text.casefold().split())


class Prompts:
    """Finds them in chats, and in texts and tokens, which may have been through the target's template."""

    def __init__(self, source: ModelCheckpoint) -> None:
        self.source = source

    def opening(self, content: Content, category: str = "held-out") -> Question | None:
        """What validation would ask: all that comes before the first reply, or the beginning of a plain text."""
        if isinstance(content, Chat):
            question = Question.of(content, category)
            return question and replace(question, turns=question.turns[:1])
        text, tokenizer = self._text(content), self.source.tokenizer
        if self._asked_in(text):
            before, after = self._around_a_turn
            text = text[: text.index(after, text.index(before) + len(before)) + len(after)]
        else:
            if isinstance(content, Text):
                ids, given = tokenizer.encode(text[: 16 * OPENING_TOKENS], add_special_tokens=False, verbose=False), 0
            else:
                ids, given = content.ids, next((at for at, flag in enumerate(content.supervised) if flag), 0)
            text = tokenizer.decode(ids[: given if given > 1 else min(OPENING_TOKENS, (len(ids) + 1) // 2)])
        return Question(category, (text,), is_raw=True) if text.strip() else None

    def gists(self, questions: Iterable[Question | None]) -> set[str]:
        turns = [(turn, question.is_raw) for question in questions if question for turn in question.turns]
        return {gist(words) for turn, is_raw in turns for words in (is_raw and self._asked_in(turn)) or [turn]}

    def objection(self, content: Content, held_out: set[str]) -> str | None:
        """Why it must not be trained on, given the `gists` of the held-out questions."""
        if isinstance(content, Chat):
            own = self.gists([Question.of(content, "")])
        else:
            own = set(map(gist, self._asked_in(self._text(content)))) or self.gists([self.opening(content)])
        return NO_PROMPT if not own else HELD_OUT if own & held_out else None

    def _text(self, content: Text | Tokens) -> str:
        return content.text if isinstance(content, Text) else self.source.tokenizer.decode(content.ids)

    def _asked_in(self, text: str) -> list[str]:
        before, after = self._around_a_turn
        pieces = text.split(before)[1:] if before.strip() and after.strip() else []
        return [piece.partition(after)[0] for piece in pieces if after in piece]

    @cached_property
    def _around_a_turn(self) -> tuple[str, str]:
        """What the template writes before a user's words, and from their end to the reply."""
        if not self.source.chat.has_template:
            return "", ""
        mark = "\ue000"
        chat = [{"role": role, "content": mark} for role in ("user", "assistant", "user")]
        try:
            first, after, later, _ = self.source.chat.text(chat).split(mark)
        except ValueError:  # it takes no such chat, or does not write each turn once
            return "", ""
        return next(later[cut:] for cut in range(len(later) + 1) if first.endswith(later[cut:])), after


@dataclass
class Lottery:
    """Keeps the few different questions with the lowest seeded hashes: a fair draw, in which repeats count once."""

    seed: int
    size: int
    drawn: dict[bytes, Question] = field(default_factory=dict)
    highest: bytes = b"\xff" * 9

    def enter(self, question: Question) -> None:
        ticket = blake2b(f"{self.seed} {gist(question.turns[0])}".encode(), digest_size=8).digest()
        if ticket < self.highest:
            self.drawn.setdefault(ticket, question)
        if len(self.drawn) > self.size:
            self.highest = max(self.drawn)
            del self.drawn[self.highest]


def hold_out(candidates: Iterable[Question | None], source: ModelCheckpoint, recipe: Recipe) -> list[Question]:
    """The first that differ and fit."""
    questions: dict[str, Question] = {}
    prompts, wanted = Prompts(source), recipe.validation.prompts
    for question in filter(None, candidates):
        if len(question.prompt(source)) < min(recipe.data.max_length, source.max_positions):
            questions.setdefault(min(prompts.gists([question])), question)
        if len(questions) == wanted:
            return list(questions.values())
    raise InputError(
        f"validation.prompts is {wanted}, but the data has only {len(questions)} different prompts that fit "
        "data.max_length. Lower it, add data, or raise data.max_length."
    )
