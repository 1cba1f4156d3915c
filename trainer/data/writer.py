"""Has the runtime continue prompts, into shards that a later run picks up where this one stopped."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from decode.console import Advance
from decode.engine import Engine
from decode.request import Request, SamplingParams
from trainer.data.shards import Sample, is_current, write_shard


@dataclass
class Shard:
    path: Path
    prompts: list[list[int]]
    chats: int  # its share of the progress bar


def write_continuations(
    engine: Engine,
    shards: Iterable[Shard],
    params: SamplingParams,
    advance: Advance,
    on_sample: Callable[[Request, Sample], None] | None = None,
) -> list[Path]:
    """One stream runs through all shards, so the batch stays full across their ends."""
    paths: list[Path] = []
    # For each request under way: its shard, that shard's key, and the shard's samples so far.
    places: dict[Request, tuple[Shard, str, int, dict[int, Sample]]] = {}

    def missing() -> Iterator[Request]:
        for shard in shards:
            decided_by = [engine.target.weights_hash, engine.max_seq_len, asdict(params), shard.prompts]
            key = hashlib.sha256(json.dumps(decided_by).encode()).hexdigest()
            if shard.prompts:
                paths.append(shard.path)
            if not shard.prompts or is_current(shard.path, key):
                advance(shard.chats)
                continue
            samples: dict[int, Sample] = {}
            for index, prompt in enumerate(shard.prompts):
                # A seed that depends on the place alone makes a resumed run write what an unbroken one would.
                seed = hashlib.sha256(f"{params.seed} {shard.path.name} {index}".encode()).digest()[:8]
                request = engine.request(prompt, replace(params, seed=int.from_bytes(seed)))
                places[request] = (shard, key, index, samples)
                yield request

    for request in engine.complete(missing()):
        shard, key, index, samples = places.pop(request)
        samples[index] = Sample.of(request.tokens, [False] * request.prompt_length + [True] * len(request.reply))
        if on_sample:
            on_sample(request, samples[index])
        done, total = len(samples), len(shard.prompts)
        advance(shard.chats * done // total - shard.chats * (done - 1) // total)
        if done == total:
            write_shard(shard.path, [samples[i] for i in range(total)], key)
    return paths
