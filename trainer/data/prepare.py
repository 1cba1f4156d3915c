"""Makes a run's training samples and held-out questions."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from decode.cache import KvCacheConfig
from decode.console import log, progress
from decode.drafters.base import Drafter
from decode.engine import Engine
from decode.questions import Question
from decode.request import SamplingParams
from decode.target import Target
from heads.errors import require
from trainer.data import turns
from trainer.data.chats import Chat
from trainer.data.shards import Sample, read_shard
from trainer.data.writer import Shard, write_continuations
from trainer.features import FeatureRecorder, FeatureSource
from trainer.recipe import Recipe

SHARD_CHATS = 256


class Preparation:
    def __init__(self, recipe: Recipe, target: Target, folder: Path) -> None:
        self.recipe, self.data, self.target, self.folder = recipe, recipe.data, target, folder
        self.max_length = min(recipe.data.max_length, target.max_positions)
        self.left_out: Counter[str] = Counter()

    def invent_chats(self) -> list[Chat]:
        """The target writes the user's turn, always at temperature 1: a colder model repeats itself."""
        count = self.data.chats or 0
        start, tokenizer = turns.user_turn_start(self.target.source), self.target.source.tokenizer
        sizes = [min(SHARD_CHATS, count - done) for done in range(0, count, SHARD_CHATS)]
        shards = (Shard(self._path("prompts", n), [start] * size, size) for n, size in enumerate(sizes))
        params = SamplingParams(self.data.max_prompt_tokens, temperature=1.0, seed=self.recipe.seed)
        with progress("Writing prompts", count) as advance:
            paths = write_continuations(self._engine(Drafter()), shards, params, advance)
        written = (sample.tokens[sample.supervised] for path in paths for sample in read_shard(path))
        texts = {tokenizer.decode(ids, skip_special_tokens=True).strip(): None for ids in written}
        chats = [[{"role": "user", "content": text}] for text in texts if text]
        self.left_out["empty or repeated prompts dropped"] += count - len(chats)
        return chats

    def hold_out(self, chats: Sequence[Chat], category: Callable[[int], str | None] | None = None) -> list[Question]:
        """`category` gives that of a chat by its index, where the data has one."""
        questions: dict[Question, str] = {}
        for index, question in enumerate(map(turns.opening, chats)):
            if question and len(self.target.source.chat_ids(question.messages())) < self.max_length:
                questions.setdefault(question, (category and category(index)) or question.category)
            if len(questions) == self.recipe.validation.prompts:
                break
        require(
            len(questions) == self.recipe.validation.prompts,
            f"validation.prompts is {self.recipe.validation.prompts}, but the data has only {len(questions)} "
            f"different prompts under {self.max_length} tokens. Lower it, add data, or raise data.max_length.",
        )
        return [replace(question, category=name) for question, name in questions.items()]

    def samples(self, chats: Sequence[Chat], held_out: list[Question], features: FeatureSource) -> list[Sample]:
        if self.data.replies == "target":
            samples = self._own_replies(chats, held_out, features)
        else:
            samples = self._given_replies(chats, held_out)
        for what, count in (+self.left_out).items():
            log.print(f"{what.capitalize()}: {count}")
        # The first token that a head can be asked for is the third.
        samples = [sample for sample in samples if sample.supervised[2:].any()]
        require(
            samples,
            f"No reply is left to train on, within {self.max_length} tokens and beside the held-out prompts. "
            "Add data, raise data.max_length, or lower validation.prompts.",
        )
        return samples

    def _own_replies(self, chats: Sequence[Chat], held_out: list[Question], features: FeatureSource) -> list[Sample]:
        def shards() -> Iterator[Shard]:
            for number, (size, group) in enumerate(self._groups(chats, held_out)):
                prompts = [prompt for chat in group for prompt in turns.prompts(self.target.source, chat)]
                fitting = [prompt for prompt in prompts if len(prompt) < self.max_length]
                self.left_out["turns past data.max_length dropped"] += len(prompts) - len(fitting)
                yield Shard(self._path("replies", number), fitting, size)

        recorder = FeatureRecorder(features)
        params = SamplingParams(self.data.max_reply_tokens, self.data.temperature, seed=self.recipe.seed)
        with progress("Writing replies", len(chats)) as advance:
            paths = write_continuations(self._engine(recorder), shards(), params, advance, recorder.keep)
        return [sample for path in paths for sample in read_shard(path)]

    def _given_replies(self, chats: Sequence[Chat], held_out: list[Question]) -> list[Sample]:
        samples = []
        with progress("Encoding chats", len(chats)) as advance:
            for size, group in self._groups(chats, held_out):
                for chat in group:
                    found = list(turns.transcripts(self.target.source, chat, self.target.eos_ids))
                    self.left_out["chats without a reply dropped"] += not found
                    for tokens, supervised in found:
                        self.left_out["chats cut at data.max_length"] += len(tokens) > self.max_length
                        samples.append(Sample.of(tokens[: self.max_length], supervised[: self.max_length]))
                advance(size)
        return samples

    def _groups(self, chats: Sequence[Chat], held_out: list[Question]) -> Iterator[tuple[int, list[Chat]]]:
        """A shard's worth of chats at a time: how many were read, and those of them to train on."""
        asked = {question.turns for question in held_out}
        for start in range(0, len(chats), SHARD_CHATS):
            group = [chats[index] for index in range(start, min(start + SHARD_CHATS, len(chats)))]
            openings = [turns.opening(chat) for chat in group]
            self.left_out["chats without a user turn dropped"] += openings.count(None)
            yield len(group), [c for c, q in zip(group, openings, strict=True) if q and q.turns not in asked]

    def _engine(self, drafter: Drafter) -> Engine:
        # The rest of the memory is for a full batch's logits.
        cache = KvCacheConfig(free_gpu_memory_fraction=0.8)
        return Engine(self.target, drafter, cache, self.data.batch_size, self.max_length)

    def _path(self, kind: str, number: int) -> Path:
        return self.folder / f"{kind}-{number:05}.safetensors"
