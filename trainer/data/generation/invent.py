"""Draws the outlines of the prompts that the target invents when a run has no data, from `seed_tasks.yaml`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import yaml

from decode.model.checkpoint import ModelCheckpoint
from spec_common.data.row_formats import Chat
from trainer.data import chat_samples

SEED_TASKS = Path(__file__).with_name("seed_tasks.yaml")
SLOT = re.compile(r"\{(?!others\})(\w+)\}")
TARGET_WRITES = re.compile(r"\{target:(\d+)\}")
OTHERS = "{others}"
NUM_OTHERS = 3
MIN_PASSAGE_TOKENS = 100  # A continuation that may be this long is a passage, which other prompts can quote.
LAST_SENTENCE_END = re.compile(r".*[.?!](?=\s|$)", re.DOTALL)
MAX_NUMBERS = (9, 30, 100, 500)  # A number is drawn up to one of these, so that small ones are the most common.
MAX_PROMPT_SHARE = 0.85  # of a sample's length; the rest is kept for the reply


@dataclass(frozen=True)
class Outline:
    """Describes a user's turn: an opening, up to `max_tokens` tokens that the target writes, and a closing."""

    max_tokens: int
    category: str = "held-out"
    opening: str = ""
    closing: str = ""
    follow_ups: tuple[str, ...] = ()


class PromptInventor:
    """Turns outlines into prompts for the target to continue, and its continuations into chats."""

    def __init__(self, source: ModelCheckpoint, uses_tasks: bool, max_prompt_tokens: int, max_length: int) -> None:
        self.tokenizer = source.tokenizer
        self.start = chat_samples.user_turn_start(source)
        self.uses_tasks = uses_tasks
        self.blank = Outline(max_prompt_tokens)
        self.room = int(MAX_PROMPT_SHARE * max_length) - len(self.start)

    def outlines(self, seed: int, shard: int, count: int) -> list[Outline]:
        """Returns a shard's outlines. They do not depend on how many shards the run has."""
        if not self.uses_tasks:
            return [self.blank] * count
        random = Random(f"{seed} {shard}")
        drawn = (_draw(random, self.blank.max_tokens) for _ in range(count))
        return [outline if self._fits(outline) else self.blank for outline in drawn]

    def prompt(self, outline: Outline) -> list[int]:
        """Returns the tokens from which the target continues the user's turn."""
        return self.start + self._encode(outline.opening)

    def chats(self, outlines: Sequence[Outline], written: Iterator[list[int]]) -> list[Chat]:
        """Completes a shard's outlines. `written` has the prompt and the continuation of each that asks for one."""
        texts = [self._text(outline, next(written)) if outline.max_tokens else outline.opening for outline in outlines]
        passages = {
            index: text[outline.opening.rfind("\n") + 1 :]
            for index, (outline, text) in enumerate(zip(outlines, texts, strict=True))
            if outline.max_tokens >= MIN_PASSAGE_TOKENS
        }
        chats = []
        for index, (outline, text) in enumerate(zip(outlines, texts, strict=True)):
            others = [passage for other, passage in passages.items() if other != index]
            Random(index).shuffle(others)
            content = self._closed(text, outline.closing, others[:NUM_OTHERS])
            chats.append(Chat([{"role": "user", "content": content}], follow_ups=outline.follow_ups))
        return chats

    def _closed(self, text: str, closing: str, others: Sequence[str]) -> str:
        """Appends the closing, with as many of the other passages as fit."""
        content = text + closing.replace(OTHERS, "\n".join(others))
        if others and OTHERS in closing and len(self._encode(content)) > self.room:
            return self._closed(text, closing, others[:-1])
        return content.strip()

    def _text(self, outline: Outline, ids: Sequence[int]) -> str:
        """Returns the opening with its continuation. A task's text that was cut off ends with a whole sentence."""
        text: str = self.tokenizer.decode(ids[len(self.start) :], skip_special_tokens=True).strip()
        was_cut_off = len(ids) == len(self.prompt(outline)) + outline.max_tokens
        whole_sentences = LAST_SENTENCE_END.match(text)
        if self.uses_tasks and was_cut_off and whole_sentences and whole_sentences.end() > len(outline.opening):
            return whole_sentences[0]
        return text

    def _fits(self, outline: Outline) -> bool:
        return len(self._encode(outline.opening + outline.closing)) + outline.max_tokens <= self.room

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def follow_up_share() -> float:
    """Returns the expected share of invented tasks that have a second turn."""
    tasks = _seeds()["tasks"].values()
    return fmean([task.get("follow_up_share", 0) for task in tasks], [task["share"] for task in tasks])


@cache
def _seeds() -> dict[str, Any]:
    return yaml.safe_load(SEED_TASKS.read_text(encoding="utf-8"))


def _draw(random: Random, max_prompt_tokens: int) -> Outline:
    tasks = _seeds()["tasks"]
    (category,) = random.choices(list(tasks), [task["share"] for task in tasks.values()])
    task = tasks[category]
    prompt = _fill_slots(random.choice(task["prompts"]), random)
    has_follow_up = random.random() < task.get("follow_up_share", 0)
    follow_ups = (_fill_slots(random.choice(task["follow_ups"]), random),) if has_follow_up else ()
    written = TARGET_WRITES.search(prompt)
    if written is None:
        return Outline(0, category, prompt, "", follow_ups)
    max_tokens = min(int(written[1]), max_prompt_tokens)
    return Outline(max_tokens, category, prompt[: written.start()], prompt[written.end() :], follow_ups)


def _fill_slots(template: str, random: Random) -> str:
    def entry(slot: re.Match[str]) -> str:
        if slot[1] == "number":
            return str(random.randint(2, random.choice(MAX_NUMBERS)))
        return _fill_slots(random.choice(_seeds()["slots"][slot[1]]), random)

    return SLOT.sub(entry, template)
