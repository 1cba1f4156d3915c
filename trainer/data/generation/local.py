"""Generates replies in this process, on the engine in `decode/`."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain
from typing import Any

from decode.core.hardware import can_round_weights
from decode.core.request import Request
from decode.drafters.base import Drafter
from decode.drafters.recorder import HiddenStateRecorder
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.kv_cache.cache import KvCacheConfig
from decode.model.loading.loader import load_target
from decode.model.target import Target
from trainer.config.data_config import DataConfig
from trainer.data.generation.shard_generator import Job
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.shards import Sample


class LocalReplyGenerator:
    """Implements `ReplyGenerator` with our own engine. On a CPU it fills the hidden-state cache too."""

    def __init__(self, hidden_states: HiddenStateSource, data: DataConfig, max_length: int) -> None:
        self.hidden_states = hidden_states
        self.batch_size = data.batch_size
        self.max_length = max_length
        exact = hidden_states.target
        can_round = can_round_weights(exact.device, exact.dtype) and not exact.source.quantization
        self.rounds = data.precision == "fastest" and can_round
        self.target = None if self.rounds else exact

    def load(self) -> Target:
        """Returns the model that generates. A rounded copy is loaded only once there is something to generate."""
        if self.target is None:
            source = copy(self.hidden_states.target.source)
            source.weights = "int8"
            self.target = load_target(source)
        return self.target

    def __call__(self, jobs: Iterable[Job]) -> Iterator[tuple[Any, list[int]]]:
        waiting = iter(jobs)
        first = next(waiting, None)
        if first is None:
            return
        target = self.load()
        # Recording saves a prefill, but makes every step wait for the host, without overlap or CUDA graphs.
        # Where steps would overlap, the first epoch fills the cache instead.
        overlaps = EngineConfig().resolve(target, Drafter()).overlap
        cache = None if overlaps else self.hidden_states.cache
        recorder = HiddenStateRecorder(self.hidden_states.taps, self.hidden_states.dtype)
        kv_cache = KvCacheConfig(
            free_gpu_memory_fraction=0.8,  # The rest of the memory is for a full batch's logits.
            enable_block_reuse=not cache,
            dtype="bfloat16" if self.rounds else "auto",
        )
        config = EngineConfig(kv_cache=kv_cache, max_batch_size=self.batch_size, max_seq_len=self.max_length)
        engine = Engine(target, recorder if cache else Drafter(), config)
        tags: dict[Request, Any] = {}

        def requests() -> Iterator[Request]:
            for tag, prompt, params in chain([first], waiting):
                request = engine.request(prompt, params)
                tags[request] = tag
                yield request

        for request in engine.complete(requests()):
            if cache:
                cache.put(Sample.with_reply(request.tokens, request.prompt_length).key, recorder.take(request))
            yield tags.pop(request), request.reply
