"""Chooses the prompts that are held out for validation, and finds the rows that training must therefore leave out."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b

from decode.eval.prompts import Question
from decode.model.checkpoint import ModelCheckpoint
from spec_common.data.row_formats import Chat, Content, Text, Tokens
from spec_common.errors import InputError
from trainer.config.schema import Recipe
from trainer.data.chat_samples import PLACEHOLDER

OPENING_TOKENS = 64  # Validation continues a plain text from at most this many tokens.
MAX_CHARACTERS_PER_TOKEN = 16  # This bounds how much of a long text is tokenized to find them.
HASH_BYTES = 8
NO_PROMPT = "rows without a prompt dropped"
HELD_OUT = "rows with a held-out prompt"


def normalise_prompt(text: str) -> str:
    """Returns a key that is the same for prompts that differ only in case and spacing."""
    return " ".join(text.casefold().split())


class Prompts:
    """Finds the prompts in chats, and in texts and tokens, which may have been through the target's template."""

    def __init__(self, source: ModelCheckpoint) -> None:
        self.source = source

    def opening(self, content: Content, category: str = "held-out") -> Question | None:
        """Returns a row's validation prompt: all that precedes its first reply, or the beginning of a plain text."""
        if isinstance(content, Chat):
            question = Question.of(content, category)
            return question and replace(question, turns=question.turns[:1])
        text = self._text(content)
        if self._user_turns(text):
            before, after = self._user_turn_delimiters
            turn_start = text.index(before) + len(before)
            text = text[: text.index(after, turn_start) + len(after)]
        else:
            text = self._beginning(content)
        return Question(category, (text,), is_raw=True) if text.strip() else None

    def normalised_prompts(self, questions: Iterable[Question | None]) -> set[str]:
        """Returns the normalised text of every user turn in `questions`."""
        keys: set[str] = set()
        for question in filter(None, questions):
            for turn in question.turns:
                templated_turns = self._user_turns(turn) if question.is_raw else []
                keys.update(map(normalise_prompt, templated_turns or [turn]))
        return keys

    def exclusion_reason(self, content: Content, held_out: set[str]) -> str | None:
        """Returns why a row must not be trained on, or None. `held_out` has the normalised held-out prompts."""
        if isinstance(content, Chat):
            keys = self.normalised_prompts([Question.of(content, "")])
        else:
            keys = set(map(normalise_prompt, self._user_turns(self._text(content))))
            keys = keys or self.normalised_prompts([self.opening(content)])
        if not keys:
            return NO_PROMPT
        return HELD_OUT if keys & held_out else None

    def _text(self, content: Text | Tokens) -> str:
        return content.text if isinstance(content, Text) else self.source.tokenizer.decode(content.ids)

    def _beginning(self, content: Text | Tokens) -> str:
        """Returns what precedes the first supervised token, or else the first half, up to `OPENING_TOKENS`."""
        tokenizer = self.source.tokenizer
        if isinstance(content, Text):
            text = content.text[: MAX_CHARACTERS_PER_TOKEN * OPENING_TOKENS]
            ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            length = 0
        else:
            ids = content.ids
            length = next((index for index, flag in enumerate(content.supervised) if flag), 0)
        if length <= 1:
            length = min(OPENING_TOKENS, (len(ids) + 1) // 2)
        return tokenizer.decode(ids[:length])

    def _user_turns(self, text: str) -> list[str]:
        """Returns the user's turns in a text that has been through the template."""
        before, after = self._user_turn_delimiters
        if not before.strip() or not after.strip():
            return []
        return [piece.partition(after)[0] for piece in text.split(before)[1:] if after in piece]

    @cached_property
    def _user_turn_delimiters(self) -> tuple[str, str]:
        """Returns what the template renders before a user's text, and between that text and the reply."""
        if not self.source.chat.has_template:
            return "", ""
        chat = [{"role": role, "content": PLACEHOLDER} for role in ("user", "assistant", "user")]
        try:
            before_first, after, before_second, _ = self.source.chat.text(chat).split(PLACEHOLDER)
        except ValueError:  # The template rejects such a chat, or does not render each turn once.
            return "", ""
        # The delimiter is the longest ending that both turns have before them.
        endings = (before_second[cut:] for cut in range(len(before_second) + 1))
        return next(ending for ending in endings if before_first.endswith(ending)), after


class QuestionSampler:
    """Keeps the `size` questions with the lowest seeded hashes, a uniform sample in which duplicates count once."""

    def __init__(self, seed: int, size: int) -> None:
        self.seed = seed
        self.size = size
        self._by_hash: dict[bytes, Question] = {}
        self._threshold = b"\xff" * (HASH_BYTES + 1)  # It starts above every hash.

    def add(self, question: Question) -> None:
        key = f"{self.seed} {normalise_prompt(question.turns[0])}"
        digest = blake2b(key.encode(), digest_size=HASH_BYTES).digest()
        if digest < self._threshold:
            self._by_hash.setdefault(digest, question)
        if len(self._by_hash) > self.size:
            self._threshold = max(self._by_hash)
            del self._by_hash[self._threshold]

    def questions(self) -> list[Question]:
        """Returns the sample, lowest hash first."""
        return [self._by_hash[digest] for digest in sorted(self._by_hash)]


def hold_out(candidates: Iterable[Question | None], source: ModelCheckpoint, recipe: Recipe) -> list[Question]:
    """Returns the first `validation.prompts` candidates that differ from each other and fit `data.max_length`.

    Each gets the recipe's template variables too, so that `bench` renders the saved prompts as validation does.
    """
    questions: dict[str, Question] = {}
    prompts = Prompts(source)
    num_wanted = recipe.validation.prompts
    for question in filter(None, candidates):
        if not question.is_raw:
            template_kwargs = source.chat.with_template_kwargs(question.template_kwargs).template_kwargs
            question = replace(question, template_kwargs=template_kwargs or None)
        if len(question.prompt(source)) < min(recipe.data.max_length, source.max_positions):
            questions.setdefault(min(prompts.normalised_prompts([question])), question)
        if len(questions) == num_wanted:
            return list(questions.values())
    raise InputError(
        f"validation.prompts is {num_wanted}, but the data has only {len(questions)} different prompts that fit "
        "data.max_length. Lower it, add data, or raise data.max_length."
    )
