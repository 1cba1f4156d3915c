"""Makes a run's training samples, generating prompts and replies where needed.

The rows are cut into shards, and each copy of the target takes its turn at one.
"""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from decode.core.host_memory import release_freed_memory
from decode.core.sampling_params import SamplingParams
from decode.eval.prompts import Question
from spec_common.console import log, log_counts, progress
from spec_common.data.row_formats import Chat, Content
from spec_common.errors import require
from trainer.config.schema import Recipe
from trainer.data import chat_samples
from trainer.data.earlier_release import samples_of_earlier_release
from trainer.data.generation.invent import Outline, PromptInventor
from trainer.data.generation.kept_replies import KeptReplies, set_aside
from trainer.data.generation.local import LocalReplyGenerator
from trainer.data.generation.remote import RemoteReplyGenerator
from trainer.data.generation.shard_generator import KEY_PREFIX, ReplyGenerator, Shard, ShardGenerator
from trainer.data.generation.shared_target import GroupReplyGenerator
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.history import join_turns, without_given_replies
from trainer.data.shards import Sample, Samples, read_shard, write_shard
from trainer.data.sources import UserData
from trainer.data.split import Prompts
from trainer.data.tokenize import tokenize_row
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

SHARD_CHATS = 64
Contents = Sequence[Content] | UserData


class Preparation:
    """Turns rows into shards in the run's folder. Its public methods must be called on all ranks."""

    def __init__(
        self,
        recipe: Recipe,
        hidden_states: HiddenStateSource,
        run: RunDir,
        ranks: Ranks,
        server: RemoteReplyGenerator | None = None,
        may_change: bool = False,
    ) -> None:
        """With `may_change`, shards that a checkpoint has learnt from may be replaced, as when a run is extended."""
        self.recipe = recipe
        self.data = recipe.data
        self.run = run
        self.ranks = ranks
        self.hidden_states = hidden_states
        self.target = hidden_states.target
        self.source = self.target.source
        self.max_length = min(recipe.data.max_length, self.target.max_positions)
        self.local_generator = LocalReplyGenerator(hidden_states, self.data, self.max_length)
        generate: ReplyGenerator = self.local_generator
        if server:
            generate = partial(server.complete, eos_ids=self.target.eos_ids)
        elif ranks.mesh:
            generate = GroupReplyGenerator(self.local_generator, ranks)
        trained_on = bool(run.checkpoints()) and not may_change
        weights_hash = self.target.weights_hash + ("" if self.data.precision == "exact" else " rounded")
        self.generator = ShardGenerator(generate, weights_hash, self.max_length, trained_on)
        self.reply_params = SamplingParams(self.data.max_reply_tokens, self.data.temperature, seed=recipe.seed)
        self.left_out: Counter[str] = Counter()
        self.cache_share = 0.0  # of its room, the share that the hidden-state cache may take for the latest samples
        self.resumes_earlier_release = False  # whether `samples` gave those that an earlier release stored

    def generate_chats(self, count: int) -> list[tuple[Chat, str]]:
        """Has the target invent chats, and returns each with its category.

        It always samples at temperature 1, since a lower one makes it repeat itself.
        """
        data = self.data
        self.hidden_states.cache = None  # Prompts are not samples, so their hidden states are not kept.
        inventor = PromptInventor(self.source, data.invent == "tasks", data.max_prompt_tokens, self.max_length)
        require(
            len(inventor.start) < self.max_length,
            f"The chat template alone takes {len(inventor.start)} tokens. Raise data.max_length well above that.",
        )
        outlines = [inventor.outlines(self.recipe.seed, number, size) for number, size in _shard_sizes(count)]
        shards = (self._prompts_shard(inventor, number, outlines[number]) for number, _ in self._own_shard_sizes(count))
        params = SamplingParams(data.max_prompt_tokens, temperature=1.0, seed=self.recipe.seed)
        paths = self._generate("Generating prompts", count, shards, params)
        written = (sample.tokens.tolist() for path in paths for sample in read_shard(path))
        by_text: dict[str, tuple[Chat, str]] = {}
        for shard_outlines in outlines:
            for chat, outline in zip(inventor.chats(shard_outlines, written), shard_outlines, strict=True):
                by_text.setdefault(chat.messages[0]["content"], (chat, outline.category))
        by_text.pop("", None)
        # Every rank has all the chats, so only rank 0 counts them.
        num_dropped = count - len(by_text) if self.ranks.rank == 0 else 0
        self.left_out["empty or repeated prompts dropped"] += num_dropped
        return list(by_text.values())

    def _prompts_shard(self, inventor: PromptInventor, number: int, outlines: Sequence[Outline]) -> Shard:
        unfinished = [outline for outline in outlines if outline.max_tokens]
        max_tokens = [outline.max_tokens for outline in unfinished] if inventor.uses_tasks else None
        return Shard(self._path("prompts", number), list(map(inventor.prompt, unfinished)), len(outlines), max_tokens)

    def samples(self, contents: Contents, held_out: list[Question]) -> Samples:
        """Returns the training samples. Only chats get generated replies; texts and tokens are learnt as they are."""
        has_chats = not isinstance(contents, UserData) or contents.has_chats
        has_texts_or_tokens = isinstance(contents, UserData) and contents.has_texts_or_tokens
        regenerates = self.data.replies == "target" and has_chats
        as_given = self.data.replies == "data" or has_texts_or_tokens
        samples = self._samples_of_earlier_release()
        if samples is not None:
            self.resumes_earlier_release = True
            log.print(f"An earlier release began this run, so it continues with the samples in {self.run.data}.")
            self._open_cache_for_stored(samples, contents, held_out, regenerates)
            return samples
        paths = self._tokenize_given(contents, held_out) if as_given else []
        samples = Samples(paths, self.source.spec.vocab_size)
        if regenerates:
            paths += self._generate_replies(contents, held_out, sum(samples.lengths))
            samples = Samples(paths, self.source.spec.vocab_size)
        elif self.recipe.train.feature_cache_gib:
            self._open_cache(samples.hash, sum(samples.lengths))
        self._free_unused_hidden_states(samples)
        left_out: Counter[str] = sum(map(Counter, self.ranks.gather(self.left_out)), Counter())
        log_counts(left_out)
        self.left_out.clear()
        require(
            samples,
            f"No reply is left to train on, within {self.max_length} tokens and beside the held-out prompts. "
            "Add data, raise data.max_length, or lower validation.prompts.",
        )
        return samples

    def _free_unused_hidden_states(self, samples: Samples) -> None:
        """Deletes the cached hidden states of rows that have left the data. A timed run may yet need its pilot's."""
        cache = self.hidden_states.cache
        if cache and cache.was_filled and self.ranks.leads and not (self.generator.trained_on or self.recipe.minutes):
            cache.keep_only(sample.key for path in samples.paths for sample in read_shard(path))

    def _samples_of_earlier_release(self) -> Samples | None:
        if not self.generator.trained_on:
            return None
        samples = samples_of_earlier_release(self.run, self.target.weights_hash, self.source.spec.vocab_size)
        return samples if all(self.ranks.gather(samples is not None)) else None

    def _open_cache_for_stored(
        self, samples: Samples, contents: Contents, held_out: list[Question], regenerates: bool
    ) -> None:
        """Opens the hidden-state cache under the key that it had, as long as the prompts are rendered as before."""
        if self.recipe.train.feature_cache_gib:
            data_hash = _digest(self._summaries(contents, held_out)) if regenerates else samples.hash
            self._open_cache(data_hash, sum(samples.lengths))

    def _generate_replies(self, contents: Contents, held_out: list[Question], other_tokens: int) -> list[Path]:
        """Generates replies in rounds, because a chat's follow-up needs the reply before it."""
        num_follow_ups, max_follow_ups = self._count_follow_ups(contents)
        if self.recipe.train.feature_cache_gib:
            # The disk space is checked first, for replies of full length.
            summaries = self._summaries(contents, held_out)
            first_round_tokens = sum(tokens for _, tokens in summaries)
            follow_up_tokens = num_follow_ups * self.max_length
            self._open_cache(_digest(summaries), first_round_tokens + follow_up_tokens + other_tokens)
        rounds: list[list[Path]] = []
        needed_before, generated_before = self.count_texts()
        for round_index in range(1 + max_follow_ups):
            title = f"Generating replies, turn {round_index + 1}" if round_index else "Generating replies"
            self._set_aside_outdated(contents, held_out, round_index)
            kept = self.generator.kept_replies(self.run.data, self.reply_params)
            shards = self._reply_shards(contents, held_out, round_index, self.left_out)
            rounds.append(self._generate(title, len(contents), shards, self.reply_params, kept))
            if not rounds[-1]:  # No chat that has turns left fits data.max_length.
                break
        needed, generated = self.count_texts()
        num_generated = generated - generated_before
        num_reused = needed - needed_before - num_generated
        if num_reused and not (self.generator.trained_on or self.recipe.minutes):
            log.print(f"Replies reused from {self.run.data}: {num_reused:,}. Replies generated: {num_generated:,}")
        paths = [path for round_paths in rounds for path in round_paths]
        if self.data.history == "target" and len(rounds) > 1:
            return self._join_rounds(set(paths), len(rounds), len(contents))
        return paths

    def count_texts(self) -> tuple[int, int]:
        """Returns how many texts all ranks have needed so far, and how many of those they had to generate."""
        by_rank = self.ranks.gather([self.generator.num_needed, self.generator.num_generated])
        return sum(needed for needed, _ in by_rank), sum(generated for _, generated in by_rank)

    def _set_aside_outdated(self, contents: Contents, held_out: list[Question], round_index: int) -> None:
        """Moves away a round's shards that do not fit the data, before any rank could overwrite their replies."""
        stored = sorted(self.run.data.glob(f"{_replies_kind(round_index)}-*.safetensors"))
        if self.generator.trained_on or not any(self.ranks.gather(bool(stored))):
            return
        shards = self._reply_shards(contents, held_out, round_index, Counter())
        own = [shard.path for shard in shards if self.generator.is_stored(shard, self.reply_params)]
        up_to_date = set(self._gather_paths(own))
        if self.ranks.leads:
            set_aside([path for path in stored if path not in up_to_date], self.run.data)
        self.ranks.gather()

    def _join_rounds(self, paths: set[Path], num_rounds: int, num_rows: int) -> list[Path]:
        """Writes shards in which a chat's turns share a sample where they can, and returns those of all ranks."""
        joined_paths = []
        for number, _ in self._own_shard_sizes(num_rows):
            by_round = [self._replies_path(round_index, number) for round_index in range(num_rounds)]
            rounds = [list(read_shard(path)) for path in by_round if path in paths]
            if not rounds:
                continue
            samples = join_turns(rounds)
            self.left_out["replies that share a sample with the next turn"] += sum(map(len, rounds)) - len(samples)
            path = self._path("chats", number)
            write_shard(path, samples, key=KEY_PREFIX)  # These are quick to make, so they are never reused.
            joined_paths.append(path)
        return self._gather_paths(joined_paths)

    def _chats(self, contents: Iterable[Content]) -> Iterator[Chat]:
        """Yields the chats among the rows, as the target is to answer them."""
        chats = (content for content in contents if isinstance(content, Chat))
        return map(without_given_replies, chats) if self.data.history == "target" else chats

    def _count_follow_ups(self, contents: Contents) -> tuple[int, int]:
        """Returns the number of follow-ups in all chats together, and the most that any one has."""
        if isinstance(contents, UserData) and not contents.has_follow_ups:  # This saves reading the files again.
            return 0, 0
        counts = [len(chat.follow_ups) for chat in self._chats(contents)]
        return sum(counts), max(counts, default=0)

    def _reply_shards(
        self, contents: Contents, held_out: list[Question], round_index: int, left_out: Counter[str]
    ) -> Iterator[Shard]:
        """Yields this rank's shards of one round, with their prompts."""
        dropped_rows: Counter[str] = Counter() if round_index else left_out  # Only the first round counts them.
        for number, size, group in self._groups(contents, held_out, dropped_rows):
            chats = list(self._chats(group))
            for earlier_round in range(round_index):
                chats = self._followed_up(chats, self._replies_path(earlier_round, number))
            prompts = []
            for chat in chats:
                if round_index:  # All but its last prompt have had their replies.
                    prompts.append(chat_samples.next_prompt(self.source, chat))
                else:
                    prompts += chat_samples.prompts(self.source, chat)
                if chat.follow_ups and len(prompts[-1]) >= self.max_length:
                    left_out["turns past data.max_length dropped"] += len(chat.follow_ups)
            fitting = [prompt for prompt in prompts if len(prompt) < self.max_length]
            left_out["turns past data.max_length dropped"] += len(prompts) - len(fitting)
            yield Shard(self._replies_path(round_index, number), fitting, size)

    def _summaries(self, contents: Contents, held_out: list[Question]) -> list[tuple[str, int]]:
        """Returns, for each shard of the first round, a hash of its prompts and the most tokens that it can have."""
        params = self.reply_params
        own = []
        for shard in self._reply_shards(contents, held_out, 0, Counter()):
            tokens = sum(min(len(prompt) + params.max_tokens, self.max_length) for prompt in shard.prompts)
            own.append((_digest([shard.prompts, params.temperature, params.seed]), tokens))
        return sorted(summary for share in self.ranks.gather(own) for summary in share)

    def _followed_up(self, chats: list[Chat], path: Path) -> list[Chat]:
        """Returns the chats that have a follow-up, extended by it and by their reply in the shard at `path`."""
        replies = {}
        if path.exists():
            for sample in read_shard(path):
                prompt = tuple(sample.tokens[~sample.supervised].tolist())
                replies[prompt] = sample.tokens[sample.supervised]
        extended = []
        for chat in chats:
            if not chat.follow_ups:
                continue
            prompt = tuple(chat_samples.next_prompt(self.source, chat))
            if prompt in replies:
                reply = self.source.tokenizer.decode(replies[prompt], skip_special_tokens=True)
                extended.append(chat_samples.followed_up(chat, reply))
        return extended

    def _replies_path(self, round_index: int, number: int) -> Path:
        return self._path(_replies_kind(round_index), number)

    def _tokenize_given(self, contents: Contents, held_out: list[Question]) -> list[Path]:
        """Writes the shards of the rows that are learnt as they are, and returns those of all ranks."""
        keeps_replies = self.data.replies == "data"
        also_regenerates = not keeps_replies and isinstance(contents, UserData) and contents.has_chats
        # Regeneration goes over the same rows, and counts the dropped ones itself.
        dropped_rows: Counter[str] = Counter() if also_regenerates else self.left_out
        paths = []
        with progress("Tokenizing", self._num_own_rows(len(contents))) as advance:
            for number, size, group in self._groups(contents, held_out, dropped_rows):
                samples: list[Sample] = []
                for content in group:
                    if keeps_replies or not isinstance(content, Chat):
                        samples += tokenize_row(
                            self.source, self.target.eos_ids, self.max_length, self.left_out, content
                        )
                if samples:
                    path = self._path("given", number)
                    write_shard(path, samples, key=KEY_PREFIX)  # These are quick to make, so they are never reused.
                    paths.append(path)
                advance(size)
        return self._gather_paths(paths)

    def _groups(
        self, contents: Contents, held_out: list[Question], left_out: Counter[str]
    ) -> Iterator[tuple[int, int, list[Content]]]:
        """Yields, for each of this rank's shards, its number, how many rows it covers, and the rows to train on."""
        prompts = Prompts(self.source)
        held_out_keys = prompts.normalised_prompts(held_out)
        for number, group in enumerate(_batched(contents, SHARD_CHATS)):
            if not self.ranks.takes_for_group(number):
                continue
            kept = []
            for content in group:
                reason = prompts.exclusion_reason(content, held_out_keys)
                if reason:
                    left_out[reason] += 1
                else:
                    kept.append(content)
            yield number, len(group), kept

    def _own_shard_sizes(self, num_rows: int) -> Sequence[tuple[int, int]]:
        """Returns the number of each of this rank's shards, and how many rows it covers."""
        return self.ranks.group_share(_shard_sizes(num_rows))

    def _num_own_rows(self, num_rows: int) -> int:
        return sum(size for _, size in self._own_shard_sizes(num_rows))

    def _generate(
        self,
        title: str,
        num_rows: int,
        shards: Iterable[Shard],
        params: SamplingParams,
        kept: KeptReplies | None = None,
    ) -> list[Path]:
        with progress(title, self._num_own_rows(num_rows)) as advance:
            paths = self.generator.generate(shards, params, advance, kept)
        release_freed_memory()
        return self._gather_paths(paths)

    def _gather_paths(self, paths: list[Path]) -> list[Path]:
        """Returns the shards of all ranks, in order."""
        own_names = [path.name for path in paths]
        names = [name for rank_names in self.ranks.gather(own_names) for name in rank_names]
        return [self.run.data / name for name in sorted(names)]

    def _open_cache(self, data_hash: str, tokens: int) -> None:
        """Opens the hidden-state cache for `tokens` tokens. `data_hash` finds one that the first release named."""
        if self.recipe.minutes:
            data_hash = "timed"
        self.hidden_states.use_cache(
            self.run.features, data_hash, tokens, self.recipe.train.feature_cache_gib, self.ranks
        )
        room = min(self.recipe.train.feature_cache_gib * 2**30, shutil.disk_usage(self.run.path).free)
        self.cache_share = max(self.ranks.gather(tokens * self.hidden_states.token_bytes / room))

    def _path(self, kind: str, number: int) -> Path:
        return self.run.data / f"{kind}-{number:06}.safetensors"


def _replies_kind(round_index: int) -> str:
    return f"replies{round_index + 1}" if round_index else "replies"


def _shard_sizes(num_rows: int) -> list[tuple[int, int]]:
    return list(enumerate(min(SHARD_CHATS, num_rows - start) for start in range(0, num_rows, SHARD_CHATS)))


def _batched(contents: Contents, size: int) -> Iterator[list[Content]]:
    stream = iter(contents)
    while group := list(islice(stream, size)):
        yield group


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
