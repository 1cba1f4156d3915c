"""Measures drafters with no pass of the target.

What the target writes does not depend on the draft. So once its replies and their features are
recorded, the engine can look both up by position, and takes the very steps that it would take live.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from decode.batch import Batch
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.core.tree import Tree
from decode.drafters.base import Drafter
from decode.drafters.recorder import HiddenStateRecorder
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.engine.model_runner import ModelRunner
from decode.kv_cache.cache import KvCacheConfig, PlacedShape
from decode.model.target import Target
from decode.verify.base import VerifyOutput, follow
from heads.spec import HiddenStates, KVShape
from spec_kernels import AttentionMetadata

BATCH_SIZE = 64
CACHE = KvCacheConfig(free_gpu_memory_fraction=0.5, enable_block_reuse=False)  # a head may be in training beside it


@dataclass(frozen=True)
class Step:
    prompt: int  # its index among the prompts
    context: int  # the tokens before it
    emitted: int


class Replay:
    def __init__(
        self, target: Target, prompts: Sequence[list[int]], params: SamplingParams, taps: Sequence[int]
    ) -> None:
        """Has the target answer `prompts`, once. `taps` are all that later drafters will read."""
        self.target, self.taps = target, sorted({*taps, target.num_layers})
        self.config = EngineConfig(
            kv_cache=CACHE,
            max_batch_size=min(len(prompts), BATCH_SIZE),
            max_seq_len=max(map(len, prompts)) + params.max_tokens,
        )
        recorder = HiddenStateRecorder(self.taps, target.dtype)
        engine = Engine(target, recorder, self.config)
        self.recorded = [engine.request(prompt, params) for prompt in prompts]
        self.hidden_states = {request: recorder.take(request) for request in engine.complete(self.recorded)}

    def steps(self, drafter: Drafter) -> list[Step]:
        """Every verify step that live decoding with `drafter` would take."""
        originals: dict[Request, Request] = {}
        runner = partial(_ReplayRunner, self, originals)
        # Its passes look values up on the host, which neither a graph nor an overlapped step allows.
        config = replace(self.config, overlap=False, cuda_graphs=None)
        engine = Engine(self.target, drafter, config, make_runner=runner)
        for old in self.recorded:
            originals[engine.request(old.tokens[: old.prompt_length], replace(old.params, seed=old.seed))] = old
        numbers = {request: number for number, request in enumerate(originals)}
        # The first token comes from the prompt's pass.
        lengths, steps = {request: request.prompt_length + 1 for request in originals}, []
        for request in engine.run(originals):
            if emitted := len(request.tokens) - lengths[request]:
                steps.append(Step(numbers[request], lengths[request], emitted))
                lengths[request] += emitted
        return steps


class _ReplayRunner(ModelRunner):
    """Nodes off the recorded text get its features and choices too. They are never accepted, so it is no matter."""

    def __init__(self, replay: Replay, originals: dict[Request, Request], *parts: Any) -> None:
        super().__init__(*parts)
        self.replay, self.originals = replay, originals

    def _target_shape(self) -> PlacedShape:
        return KVShape(0, 0, 0, 0), []

    def _score(self, batch: Batch, tokens: Tensor, metadata: AttentionMetadata) -> HiddenStates:
        recorded = [self.replay.hidden_states[self.originals[request]] for request in batch.requests]
        # The nodes of one depth share a position, so each is fetched from the host once.
        offsets = metadata.positions - batch.context_lens[:, None]
        window = _look_up(recorded, batch.context_lens[:, None] + torch.arange(int(offsets.max()) + 1).to(offsets))
        taps = {*self.drafter.taps, self.target.num_layers}
        return {tap: window[:, :, self.replay.taps.index(tap)].take_along_dim(offsets[:, :, None], 1) for tap in taps}

    def _judge(self, batch: Batch, tree: Tree, final_states: Tensor) -> VerifyOutput:
        texts = [torch.tensor(self.originals[request].tokens) for request in batch.requests]
        verified = follow(batch, tree, _look_up(texts, batch.context_lens[:, None] + tree.depths + 1))
        verified.top_logits = torch.zeros_like(verified.tokens)  # they were finite, or the recording would have failed
        return verified


def _look_up(recorded: Sequence[Tensor], positions: Tensor) -> Tensor:
    rows = zip(recorded, positions.cpu(), strict=True)
    return torch.stack([values[wanted.clamp(max=len(values) - 1)] for values, wanted in rows]).to(positions.device)
