"""Makes a run's training samples and held-out questions. Each rank makes every so-many-th shard."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from decode.core.sampling_params import SamplingParams
from decode.eval.prompts import Question
from spec_common.console import log, progress
from spec_common.data.row_formats import Chat, Content
from spec_common.errors import require
from trainer import host_memory
from trainer.config.schema import Recipe
from trainer.data import chat_samples
from trainer.data.earlier_release import samples_of_earlier_release
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.regenerate import KEY_PREFIX, ReplyGenerator, Shard, Writer, own_runtime
from trainer.data.regenerate_remote import ReplyServer
from trainer.data.shards import Samples, read_shard, write_shard
from trainer.data.sources import UserData
from trainer.data.split import Prompts
from trainer.data.tokenize import encoded, log_counts
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

SHARD_CHATS = 64
Contents = Sequence[Content] | UserData


class Preparation:
    def __init__(
        self,
        recipe: Recipe,
        hidden_states: HiddenStateSource,
        run: RunDir,
        ranks: Ranks,
        server: ReplyServer | None = None,
    ) -> None:
        self.recipe, self.data, self.run, self.ranks = recipe, recipe.data, run, ranks
        self.hidden_states, self.target, self.source = hidden_states, hidden_states.target, hidden_states.target.source
        self.max_length = min(recipe.data.max_length, self.target.max_positions)
        author: ReplyGenerator = partial(own_runtime, hidden_states, self.data.batch_size, self.max_length)
        if server:
            author = partial(server.complete, eos_ids=self.target.eos_ids)
        self.writer = Writer(author, self.target.weights_hash, self.max_length, trained_on=bool(run.checkpoints()))
        self.reply_params = SamplingParams(self.data.max_reply_tokens, self.data.temperature, seed=recipe.seed)
        self.left_out: Counter[str] = Counter()
        self.resumes_earlier_release = False  # whether `samples` gave those that an earlier release stored

    def invent_chats(self, count: int | None = None) -> list[Chat]:
        """The target writes the user's turn, always at temperature 1: a colder model repeats itself."""
        count, start = count or self.data.chats or 0, chat_samples.user_turn_start(self.source)
        require(
            len(start) < self.max_length,
            f"The chat template alone takes {len(start)} tokens. Raise data.max_length well above that.",
        )
        shards = (Shard(self._path("prompts", n), [start] * len(own), len(own)) for n, own in self._shares(count))
        params = SamplingParams(self.data.max_prompt_tokens, temperature=1.0, seed=self.recipe.seed)
        paths = self._write("Writing prompts", count, shards, params)
        written = (sample.tokens[sample.supervised] for path in paths for sample in read_shard(path))
        texts = {self.source.tokenizer.decode(ids, skip_special_tokens=True).strip(): None for ids in written}
        chats = [Chat([{"role": "user", "content": text}]) for text in texts if text]
        self.left_out["empty or repeated prompts dropped"] += (count - len(chats)) * self.ranks.leads
        return chats

    def samples(self, contents: Contents, held_out: list[Question]) -> Samples:
        """Only chats have replies to write. Texts and tokens are learnt as they are."""
        rewrites = self.data.replies == "target" and (not isinstance(contents, UserData) or contents.has_chats)
        as_given = self.data.replies == "data" or (isinstance(contents, UserData) and contents.has_others)
        if (samples := self._samples_of_earlier_release()) is not None:
            self.resumes_earlier_release = True
            log.print(f"An earlier release began this run, so it goes on with the samples in {self.run.data}.")
            self._open_cache_for_stored(samples, contents, held_out, rewrites)
            return samples
        paths = self._given(contents, held_out) if as_given else []
        samples = Samples(paths, self.source.spec.vocab_size)
        if rewrites:
            paths += self._own_replies(contents, held_out, sum(samples.lengths))
            samples = Samples(paths, self.source.spec.vocab_size)
        elif self.recipe.train.feature_cache_gib:
            self._open_cache(samples.hash, sum(samples.lengths))
        left_out: Counter[str] = sum(map(Counter, self.ranks.gather(self.left_out)), Counter())
        log_counts(left_out)
        require(
            samples,
            f"No reply is left to train on, within {self.max_length} tokens and beside the held-out prompts. "
            "Add data, raise data.max_length, or lower validation.prompts.",
        )
        return samples

    def _samples_of_earlier_release(self) -> Samples | None:
        if not self.writer.trained_on:
            return None
        samples = samples_of_earlier_release(self.run, self.target.weights_hash, self.source.spec.vocab_size)
        return samples if all(self.ranks.gather(samples is not None)) else None

    def _open_cache_for_stored(
        self, samples: Samples, contents: Contents, held_out: list[Question], rewrites: bool
    ) -> None:
        """Opens the feature cache under the key that it had, as long as the prompts are rendered as before."""
        if self.recipe.train.feature_cache_gib:
            data_hash = _digest(self._summaries(contents, held_out)) if rewrites else samples.hash
            self._open_cache(data_hash, sum(samples.lengths))

    def _own_replies(self, contents: Contents, held_out: list[Question], other_tokens: int) -> list[Path]:
        """A chat's follow-ups wait for the reply before them, so they are written in rounds."""
        if self.recipe.train.feature_cache_gib:  # the space is checked first, for replies of full length
            summaries = self._summaries(contents, held_out)
            later = contents.follow_ups * self.max_length if isinstance(contents, UserData) else 0
            self._open_cache(_digest(summaries), sum(tokens for _, tokens in summaries) + later + other_tokens)
        rounds = 1 + (contents.most_follow_ups if isinstance(contents, UserData) else 0)
        paths = []
        for round_ in range(rounds):
            title = f"Writing turn {round_ + 1}" if round_ else "Writing replies"
            shards = self._reply_shards(contents, held_out, round_, self.left_out)
            paths += self._write(title, len(contents), shards, self.reply_params)
        return paths

    def _reply_shards(
        self, contents: Contents, held_out: list[Question], round_: int, left_out: Counter[str]
    ) -> Iterator[Shard]:
        for number, size, group in self._groups(contents, held_out, Counter() if round_ else left_out):
            chats = [chat for chat in group if isinstance(chat, Chat)]
            for earlier in range(round_):
                chats = self._followed_up(chats, self._replies_path(earlier, number))
            prompts = [
                p for chat in chats for p in list(chat_samples.prompts(self.source, chat))[-1 if round_ else 0 :]
            ]
            fitting = [prompt for prompt in prompts if len(prompt) < self.max_length]
            left_out["turns past data.max_length dropped"] += len(prompts) - len(fitting)
            yield Shard(self._replies_path(round_, number), fitting, size)

    def _summaries(self, contents: Contents, held_out: list[Question]) -> list[tuple[str, int]]:
        """Summarises the first round's shards of all ranks."""
        shards = self._reply_shards(contents, held_out, 0, Counter())
        own = [self._summary(shard, self.reply_params) for shard in shards]
        return sorted(summary for share in self.ranks.gather(own) for summary in share)

    def _followed_up(self, chats: list[Chat], path: Path) -> list[Chat]:
        """Those with more to ask, each with its reply from the shard at `path`."""
        replies = {}
        for sample in read_shard(path) if path.exists() else ():
            replies[*sample.tokens[~sample.supervised].tolist(),] = sample.tokens[sample.supervised]
        asking = ((chat, tuple(self.source.chat.ids(chat.messages, chat.tools))) for chat in chats if chat.follow_ups)
        decode = partial(self.source.tokenizer.decode, skip_special_tokens=True)
        return [chat_samples.followed_up(chat, decode(replies[prompt])) for chat, prompt in asking if prompt in replies]

    def _replies_path(self, round_: int, number: int) -> Path:
        return self._path(f"replies{round_ + 1}" if round_ else "replies", number)

    def _summary(self, shard: Shard, params: SamplingParams) -> tuple[str, int]:
        """What decides its samples, and the most tokens that they can have."""
        tokens = sum(min(len(prompt) + params.max_tokens, self.max_length) for prompt in shard.prompts)
        return _digest([shard.prompts, params.temperature, params.seed]), tokens

    def _given(self, contents: Contents, held_out: list[Question]) -> list[Path]:
        paths, keeps_replies = [], self.data.replies == "data"
        encode = partial(encoded, self.source, self.target.eos_ids, self.max_length, self.left_out)
        with progress("Encoding", self._own_count(len(contents))) as advance:
            rewrites_too = not keeps_replies and isinstance(contents, UserData) and contents.has_chats
            for number, size, group in self._groups(contents, held_out, Counter() if rewrites_too else self.left_out):
                if made := [x for one in group if keeps_replies or not isinstance(one, Chat) for x in encode(one)]:
                    paths.append(self._path("given", number))
                    write_shard(paths[-1], made, key=KEY_PREFIX)  # quick to make, so never reused
                advance(size)
        return self._from_all(paths)

    def _groups(
        self, contents: Contents, held_out: list[Question], left_out: Counter[str]
    ) -> Iterator[tuple[int, int, list[Content]]]:
        """For each of this rank's shards: its number, how many rows were read, and those of them to train on."""
        prompts, stream = Prompts(self.source), iter(contents)
        asked = prompts.gists(held_out)
        for number, group in enumerate(iter(lambda: list(islice(stream, SHARD_CHATS)), [])):
            if number % self.ranks.count == self.ranks.rank:
                objections = [prompts.objection(content, asked) for content in group]
                left_out.update(filter(None, objections))
                yield number, len(group), [x for x, why in zip(group, objections, strict=True) if not why]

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
        self.hidden_states.keep_in(
            self.run.features, data_hash, tokens, self.recipe.train.feature_cache_gib, self.ranks
        )

    def _path(self, kind: str, number: int) -> Path:
        return self.run.data / f"{kind}-{number:06}.safetensors"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
