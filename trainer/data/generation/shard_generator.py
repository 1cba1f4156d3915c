"""Generates replies to prompts and stores them in shards, so that a resumed run generates only the missing ones."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from decode.core.sampling_params import SamplingParams
from spec_common.console import Advance
from spec_common.errors import require
from trainer.data.generation.kept_replies import KeptReplies
from trainer.data.shards import Sample, stored_key, write_shard

Job = tuple[Any, list[int], SamplingParams]  # a tag that comes back with the reply, a prompt and its parameters
# Every shard's key starts with this. Change it whenever the same rows come to give other samples. A stopped run whose
# keys have another prefix, or none as in the first release, then resumes on its own shards (`earlier_release.py`).
KEY_PREFIX = "chats-3:"


class ReplyGenerator(Protocol):
    def __call__(self, jobs: Iterable[Job]) -> Iterator[tuple[Any, list[int]]]:
        """Yields each job's tag and reply, in any order. It takes the next job only when its batch has room."""


@dataclass
class Shard:
    """Holds the prompts of one shard file while their replies are generated."""

    path: Path
    prompts: list[list[int]]
    chats: int  # its share of the progress bar
    max_tokens: list[int] | None = None  # for each prompt, if they differ
    samples: dict[int, Sample] = field(default_factory=dict)  # those that are finished, by the prompt's index

    @property
    def chats_done(self) -> int:
        return self.chats * len(self.samples) // len(self.prompts)

    def write_if_complete(self, key: str) -> None:
        if len(self.samples) == len(self.prompts):
            write_shard(self.path, [self.samples[index] for index in range(len(self.prompts))], key)


@dataclass
class ShardGenerator:
    """Generates the shards that are missing or out of date, and writes each as soon as it is complete."""

    generate_replies: ReplyGenerator
    weights_hash: str  # of the model that generates
    max_length: int
    trained_on: bool  # whether a checkpoint has learnt from the shards that are there, which must then stay
    # These count the texts that were asked for, and those of them that were not stored already.
    num_needed: int = 0
    num_generated: int = 0

    def generate(
        self, shards: Iterable[Shard], params: SamplingParams, advance: Advance, kept: KeptReplies | None = None
    ) -> list[Path]:
        """Returns the paths of the non-empty shards. They all share one stream of jobs, so the batch stays full."""
        paths: list[Path] = []

        def missing_jobs() -> Iterator[Job]:
            for shard in shards:
                jobs = []
                if shard.prompts:  # Without any, a file that an earlier sample of the data left there is ignored.
                    paths.append(shard.path)
                    jobs = self._jobs(shard, params, kept)
                self.num_needed += len(shard.prompts)
                self.num_generated += len(jobs)
                advance(shard.chats_done if jobs else shard.chats)
                yield from jobs

        for (shard, key, index), reply in self.generate_replies(missing_jobs()):
            prompt = shard.prompts[index]
            done_before = shard.chats_done
            shard.samples[index] = Sample.with_reply([*prompt, *reply], len(prompt))
            advance(shard.chats_done - done_before)
            shard.write_if_complete(key)
        return paths

    def is_stored(self, shard: Shard, params: SamplingParams) -> bool:
        """Tells whether the shard's file is intact and up to date."""
        return (stored_key(shard.path) or "").endswith(self._digest(params, shard.prompts, shard.max_tokens))

    def kept_replies(self, data: Path, params: SamplingParams) -> KeptReplies:
        return KeptReplies(data, partial(self._digest, params), is_greedy=not params.effective_temperature)

    def _digest(self, params: SamplingParams, prompts: list[list[int]], max_tokens: list[int] | None = None) -> str:
        """Returns a hash of all that decides the replies. It covers the prompts, however a release rendered them."""
        # It has only non-default values, so that a new field of SamplingParams does not invalidate old shards.
        defaults = asdict(SamplingParams())
        settings = {name: value for name, value in asdict(params).items() if value != defaults[name]}
        inputs = [self.weights_hash, self.max_length, settings, prompts]
        if max_tokens:
            inputs.append(max_tokens)
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

    def _jobs(self, shard: Shard, params: SamplingParams, kept: KeptReplies | None) -> list[Job]:
        """Returns a job for each prompt without a kept reply, or none if the shard is stored and up to date."""
        digest = self._digest(params, shard.prompts, shard.max_tokens)
        key = KEY_PREFIX + digest
        stored = stored_key(shard.path)
        if stored and stored.endswith(digest):
            return []
        require(
            stored is None or not self.trained_on,
            f"The target or the data has changed since {shard.path} was written and trained on. "
            "Restore it, or choose another --output.",
        )
        jobs: list[Job] = []
        for index, prompt in enumerate(shard.prompts):
            sample = kept.take(prompt) if kept else None
            if sample is not None:
                shard.samples[index] = sample
                continue
            # The seed depends only on the position, so the noise is the same on any rank and after a resume.
            # The text can still differ, mostly in half precision: another batch rounds differently and flips near-ties.
            position = f"{params.seed} {shard.path.name} {index}"
            seed = int.from_bytes(hashlib.sha256(position.encode()).digest()[:8])
            wanted_tokens = shard.max_tokens[index] if shard.max_tokens else params.max_tokens
            max_tokens = min(wanted_tokens, self.max_length - len(prompt))
            jobs.append(((shard, key, index), prompt, replace(params, seed=seed, max_tokens=max_tokens)))
        shard.write_if_complete(key)
        return jobs
