"""Has prompts continued, into shards that a later run picks up where this one stopped."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.drafters.base import Drafter
from decode.drafters.recorder import HiddenStateRecorder
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.kv_cache.cache import KvCacheConfig
from spec_common.console import Advance
from spec_common.errors import require
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.shards import Sample, stored_key, write_shard

Job = tuple[Any, list[int], SamplingParams]  # a tag, which comes back with the reply, and a prompt
# Every shard's key starts with this. The first release's keys do not, and it rendered some chats differently.
KEY_PREFIX = "chats-2:"


class ReplyGenerator(Protocol):
    def __call__(self, jobs: Iterable[Job]) -> Iterator[tuple[Any, list[int]]]:
        """Replies in any order. It reads `jobs` only as places come free."""


def own_runtime(
    hidden_states: HiddenStateSource, batch_size: int, max_length: int, jobs: Iterable[Job]
) -> Iterator[tuple[Any, list[int]]]:
    """An `ReplyGenerator`. It fills the feature cache as it goes, which saves a second pass."""
    recorder = HiddenStateRecorder(hidden_states.taps, hidden_states.dtype)
    # The rest of the memory is for a full batch's logits.
    room = KvCacheConfig(free_gpu_memory_fraction=0.8, enable_block_reuse=not hidden_states.cache)
    engine = Engine(
        hidden_states.target,
        recorder if hidden_states.cache else Drafter(),
        EngineConfig(kv_cache=room, max_batch_size=batch_size, max_seq_len=max_length),
    )
    tags: dict[Request, Any] = {}

    def requests() -> Iterator[Request]:
        for tag, prompt, params in jobs:
            tags[request := engine.request(prompt, params)] = tag
            yield request

    for request in engine.complete(requests()):
        if hidden_states.cache:
            hidden_states.cache.put(Sample.of(request.tokens, []).key, recorder.take(request))
        yield tags.pop(request), request.reply


@dataclass
class Shard:
    path: Path
    prompts: list[list[int]]
    chats: int  # its share of the progress bar
    samples: dict[int, Sample] = field(default_factory=dict)  # so far, by prompt


@dataclass
class Writer:
    author: ReplyGenerator
    weights_hash: str
    max_length: int
    trained_on: bool  # whether a checkpoint has learnt from the shards that are there, which must then stay

    def write(self, shards: Iterable[Shard], params: SamplingParams, advance: Advance) -> list[Path]:
        """One stream runs through all shards, so the batch stays full across their ends."""
        paths: list[Path] = []

        def missing() -> Iterator[Job]:
            for shard in shards:
                paths.extend([shard.path] if shard.prompts else [])
                if jobs := self._jobs(shard, params):
                    yield from jobs
                else:
                    advance(shard.chats)

        for (shard, key, index), reply in self.author(missing()):
            prompt = shard.prompts[index]
            shard.samples[index] = Sample.of([*prompt, *reply], [False] * len(prompt) + [True] * len(reply))
            done, total = len(shard.samples), len(shard.prompts)
            advance(shard.chats * done // total - shard.chats * (done - 1) // total)
            if done == total:
                write_shard(shard.path, [shard.samples[i] for i in range(total)], key)
        return paths

    def _jobs(self, shard: Shard, params: SamplingParams) -> list[Job]:
        """No jobs if it is written already."""
        # Only what was set, so that a new field of SamplingParams does not outdate every stored shard.
        defaults = asdict(SamplingParams())
        settings = {name: value for name, value in asdict(params).items() if value != defaults[name]}
        decided_by = [self.weights_hash, self.max_length, settings, shard.prompts]
        digest = hashlib.sha256(json.dumps(decided_by, sort_keys=True).encode()).hexdigest()
        key = KEY_PREFIX + digest
        stored = stored_key(shard.path)
        if stored in (key, digest):
            return []
        require(
            stored is None or not self.trained_on,
            f"The target or the data has changed since {shard.path} was written and trained on. "
            "Restore it, or choose another --output.",
        )
        jobs: list[Job] = []
        for index, prompt in enumerate(shard.prompts):
            # The seed depends on the place alone, so the sampling noise is the same on any rank and after a resume.
            # The text can still differ, mostly in half precision: another batch rounds differently and flips near-ties.
            seed = int.from_bytes(hashlib.sha256(f"{params.seed} {shard.path.name} {index}".encode()).digest()[:8])
            most = min(params.max_tokens, self.max_length - len(prompt))
            jobs.append(((shard, key, index), prompt, replace(params, seed=seed, max_tokens=most)))
        return jobs
