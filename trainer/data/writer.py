"""Has prompts continued, into shards that a later run picks up where this one stopped."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from decode.cache import KvCacheConfig
from decode.console import Advance
from decode.drafters.base import Drafter
from decode.drafters.recorder import Recorder
from decode.engine import Engine
from decode.request import Request, SamplingParams
from trainer.data.shards import Sample, is_current, write_shard
from trainer.features import FeatureSource

Job = tuple[Any, list[int], SamplingParams]  # a tag, which comes back with the reply, and a prompt


class Author(Protocol):
    def __call__(self, jobs: Iterable[Job]) -> Iterator[tuple[Any, list[int]]]:
        """Replies in any order. It reads `jobs` only as places come free."""


def own_runtime(
    features: FeatureSource, batch_size: int, max_length: int, jobs: Iterable[Job]
) -> Iterator[tuple[Any, list[int]]]:
    """An `Author`. It fills the feature cache as it goes, which saves a second pass."""
    recorder = Recorder(features.taps, features.dtype)
    # The rest of the memory is for a full batch's logits.
    room = KvCacheConfig(free_gpu_memory_fraction=0.8)
    engine = Engine(features.target, recorder if features.cache else Drafter(), room, batch_size, max_length)
    tags: dict[Request, Any] = {}

    def requests() -> Iterator[Request]:
        for tag, prompt, params in jobs:
            tags[request := engine.request(prompt, params)] = tag
            yield request

    for request in engine.complete(requests()):
        if features.cache:
            features.cache.put(Sample.of(request.tokens, []).key, recorder.take(request))
        yield tags.pop(request), request.reply


@dataclass
class Shard:
    path: Path
    prompts: list[list[int]]
    chats: int  # its share of the progress bar
    samples: dict[int, Sample] = field(default_factory=dict)  # so far, by prompt


def write_continuations(
    author: Author,
    weights_hash: str,
    shards: Iterable[Shard],
    params: SamplingParams,
    max_length: int,
    advance: Advance,
) -> list[Path]:
    """One stream runs through all shards, so the batch stays full across their ends."""
    paths: list[Path] = []

    def missing() -> Iterator[Job]:
        for shard in shards:
            key = hashlib.sha256(json.dumps([weights_hash, max_length, asdict(params), shard.prompts]).encode())
            if shard.prompts:
                paths.append(shard.path)
            if not shard.prompts or is_current(shard.path, key.hexdigest()):
                advance(shard.chats)
                continue
            for index, prompt in enumerate(shard.prompts):
                # A seed that depends on the place alone gives the same text on any rank, and in a resumed run.
                seed = int.from_bytes(hashlib.sha256(f"{params.seed} {shard.path.name} {index}".encode()).digest()[:8])
                own = replace(params, seed=seed, max_tokens=min(params.max_tokens, max_length - len(prompt)))
                yield (shard, key.hexdigest(), index), prompt, own

    for (shard, key, index), reply in author(missing()):
        prompt = shard.prompts[index]
        shard.samples[index] = Sample.of([*prompt, *reply], [False] * len(prompt) + [True] * len(reply))
        done, total = len(shard.samples), len(shard.prompts)
        advance(shard.chats * done // total - shard.chats * (done - 1) // total)
        if done == total:
            write_shard(shard.path, [shard.samples[i] for i in range(total)], key)
    return paths
