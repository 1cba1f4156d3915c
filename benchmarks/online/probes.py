"""Measures heads on requests that no server has seen, and gives the replies of plain decoding."""

import random
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from decode import KvCacheConfig, SamplingParams
from decode.core.stats import SpecDecodeStats
from decode.drafters.base import Drafter
from decode.drafters.registry import build_drafter, parse_drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.eval.prompts import Question
from decode.eval.replay import Replay
from decode.model.target import Target

MAX_SEQ_LEN = 1024
# Each engine reads every prompt once, and all of them are in memory together.
SMALL_CACHE = KvCacheConfig(max_tokens=MAX_SEQ_LEN, enable_block_reuse=False)


class Prober:
    def __init__(self, target: Target, max_tokens: int) -> None:
        self.target = target
        self.params = SamplingParams(max_tokens, temperature=0)

    def plain_replies(self, prompts: Sequence[str]) -> list[str]:
        engine = Engine(self.target, self._drafter(None), EngineConfig(max_seq_len=MAX_SEQ_LEN))
        requests = [engine.request(self._encode(prompt), self.params) for prompt in prompts]
        for _ in engine.complete(requests):
            pass
        return [request.text for request in requests]

    def acceptance_lengths(self, heads: Mapping[int, Path], prompts: Sequence[str]) -> dict[int, float]:
        """Replays each head with its whole tree."""
        drafters = {name: self._drafter(head) for name, head in heads.items()}
        taps = [tap for drafter in drafters.values() for tap in drafter.taps]
        replay = Replay.generate(self.target, list(map(self._encode, prompts)), self.params, taps)
        return {
            name: SpecDecodeStats.of(step.emitted for step in replay.steps(drafter)).length
            for name, drafter in drafters.items()
        }

    def speedups(self, heads: Mapping[int, Path], prompts: Sequence[str]) -> dict[int, float]:
        """Times each head against plain decoding, one request at a time, interleaved, with the prefill included."""
        config = EngineConfig(kv_cache=SMALL_CACHE, max_batch_size=1, max_seq_len=MAX_SEQ_LEN, adaptive_draft=True)
        engines: dict[int | None, Engine] = {None: Engine(self.target, self._drafter(None), config)}
        engines |= {name: Engine(self.target, self._drafter(head), config) for name, head in heads.items()}
        generator = random.Random(0)
        seconds: dict[int | None, float] = dict.fromkeys(engines, 0.0)
        for prompt in map(self._encode, prompts):
            for name in generator.sample(list(engines), len(engines)):
                start = time.perf_counter()
                list(engines[name].complete([engines[name].request(prompt, self.params)]))
                seconds[name] += time.perf_counter() - start
        return {name: seconds[None] / seconds[name] for name in heads}

    def _drafter(self, head: Path | None) -> Drafter:
        return build_drafter(parse_drafter(str(head)) if head else [], self.target.source.spec)

    def _encode(self, prompt: str) -> list[int]:
        return Question("probe", (prompt,)).prompt(self.target.source)
