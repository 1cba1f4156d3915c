"""Chooses the prompts that are held out for validation, and finds the rows that training must therefore leave out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b

from decode.eval.prompts import Question
from decode.model.checkpoint import ModelCheckpoint
from spec_common.data.messages import Message
from spec_common.data.row_formats import Chat, Content, Text, Tokens
from spec_common.errors import InputError
from trainer.config.schema import Recipe
from trainer.data.chat_samples import PLACEHOLDER, reply_positions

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
            question = Question.of(replace(content, messages=_up_to_first_prompt(content), follow_ups=()), category)
            return question and replace(question, history=())
        text = self._text(content)
        if self._user_turns(text):
            before, after = self._user_turn_delimiters
            turn_start = text.index(before) + len(before)
            text = text[: text.index(after, turn_start) + len(after)]
        else:
            text = self._beginning(content)
        return Question(category, (text,), is_raw=True) if text.strip() else None

    def as_served(self, content: Tokens, category: str, max_length: int) -> Iterator[Question]:
        """Yields the whole prompt of a recorded request, with any earlier turns, unless it is too long."""
        prompt = content.ids[: content.supervised.index(True)]
        if len(prompt) < max_length:
            yield Question(category, (self.source.tokenizer.decode(prompt),), is_raw=True)

    def normalised_prompts(self, questions: Iterable[Question | None]) -> set[str]:
        """Returns the normalised text of every user turn in `questions`. Of a raw one, it is only the first."""
        keys: set[str] = set()
        for question in filter(None, questions):
            for turn in question.user_turns:
                templated_turns = self._user_turns(turn)[:1] if question.is_raw else []
                keys.update(map(normalise_prompt, templated_turns or [turn]))
        return keys

    def exclusion_reason(self, content: Content, held_out: set[str]) -> str | None:
        """Returns why a row must not be trained on, or None. `held_out` has the normalised held-out prompts."""
        keys = self.keys(content)
        if not keys:
            return NO_PROMPT
        return HELD_OUT if keys & held_out else None

    def keys(self, content: Content) -> set[str]:
        """Returns the normalised prompts of a row."""
        if isinstance(content, Chat):
            turns = [message["content"] for message in content.messages if message["role"] == "user"]
            return set(map(normalise_prompt, [*turns, *content.follow_ups]))
        keys = set(map(normalise_prompt, self._user_turns(self._text(content))))
        return keys or self.normalised_prompts([self.opening(content)])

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


def _up_to_first_prompt(chat: Chat) -> Sequence[Message]:
    roles = [message["role"] for message in chat.messages]
    return chat.messages[: roles.index("user") + 1] if "user" in roles else chat.messages


def questions_in(content: Content, category: str) -> Iterator[Question]:
    """Yields a question for each reply of a chat that would be learnt, with the data's own turns as its history."""
    if isinstance(content, Chat):
        yield from filter(None, (Question.before(content, end, category) for end in reply_positions(content)))


class QuestionSampler:
    """Keeps one question from each of the `size` chats whose first turns have the lowest seeded hashes.

    That is a uniform sample in which duplicates count once. A new row can push a chat out of it, but cannot bring an
    old one in. Of a chat's turns, in whichever rows they are, it keeps the one with the lowest hash too.
    """

    def __init__(self, seed: int, size: int) -> None:
        self.seed = seed
        self.size = size
        self._by_hash: dict[bytes, Question] = {}
        self._threshold = b"\xff" * (HASH_BYTES + 1)  # It starts above every hash.

    def add(self, opening: Question, turns: Iterable[Question] = ()) -> None:
        """Offers a row. Its `turns` are read only if its chat is in the sample, and stand in for its `opening`."""
        digest = _hash(f"{self.seed} {normalise_prompt(opening.turns[0])}")
        if digest < self._threshold:
            known = [self._by_hash[digest]] if digest in self._by_hash else []
            candidates = known + (list(turns) or [opening])
            self._by_hash[digest] = min(candidates, key=lambda turn: _hash(f"{digest.hex()} {_place_in_chat(turn)}"))
        if len(self._by_hash) > self.size:
            self._threshold = max(self._by_hash)
            del self._by_hash[self._threshold]

    def questions(self) -> list[Question]:
        """Returns the sample, lowest hash first."""
        return [self._by_hash[digest] for digest in sorted(self._by_hash)]


def _place_in_chat(question: Question) -> int:
    """Returns a number that differs between the turns of one chat. A raw question has its history in its text."""
    return len(normalise_prompt(question.turns[0])) if question.is_raw else len(question.history)


def _hash(text: str) -> bytes:
    return blake2b(text.encode(), digest_size=HASH_BYTES).digest()


def before_shared_turns(questions: Sequence[Question], rows: Iterable[set[str]]) -> list[Question]:
    """Ends each question before the first of its later turns that another chat has too, such as "Go on".

    Holding that turn out would take all those chats from training. `rows` has the normalised prompts of each row.
    """
    openings: dict[str, set[str]] = {}  # for each later turn, the first turns of the questions that have it
    for question in questions:
        first, *later = map(normalise_prompt, question.user_turns)
        for turn in later:
            openings.setdefault(turn, set()).add(first)
    if not openings:  # This saves reading the rows.
        return list(questions)
    shared = {turn for keys in rows for turn in openings.keys() & keys if not openings[turn] <= keys}
    result = []
    for question in questions:
        unshared = (
            each for each in _back_in_time(question) if shared.isdisjoint(map(normalise_prompt, each.user_turns[1:]))
        )
        result.append(next(unshared, replace(question, turns=(question.user_turns[0],), history=())))
    return result


def _back_in_time(question: Question) -> Iterator[Question]:
    """Yields the question, and then the earlier ones of its chat, latest first."""
    yield question
    if question.history:
        chat = Chat(question.messages(), question.tools, template_kwargs=question.template_kwargs)
        earlier = [each for each in questions_in(chat, question.category) if len(each.history) < len(question.history)]
        yield from reversed(earlier)


def hold_out(candidates: Iterable[Question | None], source: ModelCheckpoint, recipe: Recipe) -> list[Question]:
    """Returns the first `validation.prompts` candidates that differ from each other and fit `data.max_length`.

    Each gets the recipe's template variables too, so that `bench` renders the saved prompts as validation does.
    """
    questions: dict[str, Question] = {}
    prompts = Prompts(source)
    num_wanted = recipe.validation.prompts
    max_length = min(recipe.data.max_length, source.max_positions)
    for question in filter(None, candidates):
        if not question.is_raw:
            template_kwargs = source.chat.with_template_kwargs(question.template_kwargs).template_kwargs
            question = replace(question, template_kwargs=template_kwargs or None)
        fitting = next((each for each in _back_in_time(question) if len(each.prompt(source)) < max_length), None)
        if fitting:
            questions.setdefault(min(prompts.normalised_prompts([fitting])), fitting)
        if len(questions) == num_wanted:
            return list(questions.values())
    raise InputError(
        f"validation.prompts is {num_wanted}, but the data has only {len(questions)} different prompts that fit "
        "data.max_length. Chats with the same first turn count as one. Lower it, add data, or raise data.max_length."
    )
