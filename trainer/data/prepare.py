"""Makes a run's training samples and held-out questions. Each rank makes every so-many-th shard."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from decode.chats import Chat
from decode.console import log, progress
from decode.questions import Question
from decode.request import SamplingParams
from heads.errors import require
from trainer import host_memory
from trainer.data import turns
from trainer.data.server import ReplyServer
from trainer.data.shards import Sample, Samples, read_shard, write_shard
from trainer.data.writer import Author, Shard, Writer, own_runtime
from trainer.features import FeatureSource
from trainer.ranks import Ranks
from trainer.recipe import Recipe
from trainer.run_folder import RunFolder

SHARD_CHATS = 64


class Preparation:
    def __init__(
        self, recipe: Recipe, features: FeatureSource, run: RunFolder, ranks: Ranks, server: ReplyServer | None = None
    ) -> None:
        self.recipe, self.data, self.run, self.ranks = recipe, recipe.data, run, ranks
        self.features, self.target, self.source = features, features.target, features.target.source
        self.max_length = min(recipe.data.max_length, self.target.max_positions)
        author: Author = partial(own_runtime, features, self.data.batch_size, self.max_length)
        if server:
            author = partial(server.complete, eos_ids=self.target.eos_ids)
        self.writer = Writer(author, self.target.weights_hash, self.max_length, trained_on=bool(run.checkpoints()))
        self.left_out: Counter[str] = Counter()

    def invent_chats(self) -> list[Chat]:
        """The target writes the user's turn, always at temperature 1: a colder model repeats itself."""
        count, start = self.data.chats or 0, turns.user_turn_start(self.source)
        require(
            len(start) < self.max_length,
            f"The chat template alone takes {len(start)} tokens. Raise data.max_length well above that.",
        )
        shards = (Shard(self._path("prompts", n), [start] * len(own), len(own)) for n, own in self._shares(count))
        params = SamplingParams(self.data.max_prompt_tokens, temperature=1.0, seed=self.recipe.seed)
        paths = self._write("Writing prompts", count, shards, params)
        written = (sample.tokens[sample.supervised] for path in paths for sample in read_shard(path))
        texts = {self.source.tokenizer.decode(ids, skip_special_tokens=True).strip(): None for ids in written}
        chats = [[{"role": "user", "content": text}] for text in texts if text]
        self.left_out["empty or repeated prompts dropped"] += (count - len(chats)) * self.ranks.leads
        return chats

    def hold_out(self, chats: Sequence[Chat], category: Callable[[int], str | None] | None = None) -> list[Question]:
        """`category` gives that of a chat by its index, where the data has one."""
        questions: dict[Question, str] = {}
        for index, question in enumerate(map(turns.opening, chats)):
            if question and len(self.source.chat_ids(question.messages())) < self.max_length:
                questions.setdefault(question, (category and category(index)) or question.category)
            if len(questions) == self.recipe.validation.prompts:
                break
        require(
            len(questions) == self.recipe.validation.prompts,
            f"validation.prompts is {self.recipe.validation.prompts}, but the data has only {len(questions)} "
            f"different prompts under {self.max_length} tokens. Lower it, add data, or raise data.max_length.",
        )
        return [replace(question, category=name) for question, name in questions.items()]

    def samples(self, chats: Sequence[Chat], held_out: list[Question]) -> Samples:
        make = self._own_replies if self.data.replies == "target" else self._given_replies
        samples = make(chats, held_out)
        left_out: Counter[str] = sum(map(Counter, self.ranks.gather(self.left_out)), Counter())
        for what, count in left_out.items():
            log.print(f"{what.capitalize()}: {count}")
        require(
            samples,
            f"No reply is left to train on, within {self.max_length} tokens and beside the held-out prompts. "
            "Add data, raise data.max_length, or lower validation.prompts.",
        )
        return samples

    def _own_replies(self, chats: Sequence[Chat], held_out: list[Question]) -> Samples:
        def shards(left_out: Counter[str]) -> Iterator[Shard]:
            for number, size, group in self._groups(chats, held_out, left_out):
                prompts = [prompt for chat in group for prompt in turns.prompts(self.source, chat)]
                fitting = [prompt for prompt in prompts if len(prompt) < self.max_length]
                left_out["turns past data.max_length dropped"] += len(prompts) - len(fitting)
                yield Shard(self._path("replies", number), fitting, size)

        params = SamplingParams(self.data.max_reply_tokens, self.data.temperature, seed=self.recipe.seed)
        if self.recipe.train.feature_cache_gib:  # the space is checked first, for replies of full length
            own = [self._summary(shard, params) for shard in shards(Counter())]
            summaries = sorted(summary for share in self.ranks.gather(own) for summary in share)
            self._open_cache(_digest(summaries), sum(tokens for _, tokens in summaries))
        paths = self._write("Writing replies", len(chats), shards(self.left_out), params)
        return Samples(paths, self.source.spec.vocab_size)

    def _summary(self, shard: Shard, params: SamplingParams) -> tuple[str, int]:
        """What decides its samples, and the most tokens that they can have."""
        tokens = sum(min(len(prompt) + params.max_tokens, self.max_length) for prompt in shard.prompts)
        return _digest([shard.prompts, params.temperature, params.seed]), tokens

    def _given_replies(self, chats: Sequence[Chat], held_out: list[Question]) -> Samples:
        paths = []
        with progress("Encoding chats", self._own_count(len(chats))) as advance:
            for number, size, group in self._groups(chats, held_out, self.left_out):
                if encoded := [sample for chat in group for sample in self._encode(chat)]:
                    paths.append(self._path("given", number))
                    write_shard(paths[-1], encoded, key="")  # quick to make, so never reused
                advance(size)
        samples = Samples(self._from_all(paths), self.source.spec.vocab_size)
        if self.recipe.train.feature_cache_gib:
            self._open_cache(samples.hash, sum(samples.lengths))
        return samples

    def _encode(self, chat: Chat) -> Iterator[Sample]:
        found = list(turns.transcripts(self.source, chat, self.target.eos_ids))
        self.left_out["chats without a reply dropped"] += not found
        for tokens, supervised in found:
            self.left_out["chats cut at data.max_length"] += len(tokens) > self.max_length
            # The target need not read what follows the last label.
            if end := max((at + 1 for at, flag in enumerate(supervised[: self.max_length]) if flag), default=0):
                yield Sample.of(tokens[:end], supervised[:end])

    def _groups(
        self, chats: Sequence[Chat], held_out: list[Question], left_out: Counter[str]
    ) -> Iterator[tuple[int, int, list[Chat]]]:
        """For each of this rank's shards: its number, how many chats were read, and those of them to train on."""
        asked = {question.turns for question in held_out}
        for number, indices in self._shares(len(chats)):
            group = [chats[index] for index in indices]
            openings = [turns.opening(chat) for chat in group]
            left_out["chats without a user turn dropped"] += openings.count(None)
            yield number, len(group), [c for c, q in zip(group, openings, strict=True) if q and q.turns not in asked]

    def _shares(self, chats: int) -> Sequence[tuple[int, range]]:
        """This rank's shards, each as its number and its chats."""
        return self.ranks.share(
            list(enumerate(range(chats)[at : at + SHARD_CHATS] for at in range(0, chats, SHARD_CHATS)))
        )

    def _own_count(self, chats: int) -> int:
        return sum(len(indices) for _, indices in self._shares(chats))

    def _write(self, title: str, chats: int, shards: Iterable[Shard], params: SamplingParams) -> list[Path]:
        with progress(title, self._own_count(chats)) as advance:
            paths = self.writer.write(shards, params, advance)
        host_memory.release()
        return self._from_all(paths)

    def _from_all(self, paths: list[Path]) -> list[Path]:
        names = [name for share in self.ranks.gather([path.name for path in paths]) for name in share]
        return [self.run.data / name for name in sorted(names)]

    def _open_cache(self, data_hash: str, tokens: int) -> None:
        self.features.keep_in(self.run.features, data_hash, tokens, self.recipe.train.feature_cache_gib, self.ranks)

    def _path(self, kind: str, number: int) -> Path:
        return self.run.data / f"{kind}-{number:06}.safetensors"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
