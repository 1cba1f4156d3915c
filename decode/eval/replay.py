"""Measures a drafter's acceptance without running the target.

What the target generates does not depend on the draft. So once its replies and their hidden states are recorded, the
engine can look both up by position, and takes the same steps that it would take live.

A replay has neither the target's logits nor its KV cache. For a drafter that needs one of them (`can_replay` is false),
and for a target with an encoder, the target runs again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.batch import VerifyBatch
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.drafters.base import Drafter
from decode.drafters.recorder import HiddenStateRecorder
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.engine.runner.model_runner import ModelRunner
from decode.engine.runner.packed_pass import TargetInputs
from decode.engine.runner.step_plan import StepPlan
from decode.engine.runner.tensor_parallel import default_runner
from decode.kv_cache.cache import KvCacheConfig
from decode.kv_cache.layout import KVLayer
from decode.model.target import Target
from decode.sampling.logits_processors import ScoredNodes
from decode.verify.base import VerifyOutput, follow
from heads.spec import HiddenStates

BATCH_SIZE = 64
# The KV cache takes only half of the free memory, because a head may be in training on the same device.
CACHE = KvCacheConfig(free_gpu_memory_fraction=0.5, enable_block_reuse=False)


@dataclass(frozen=True)
class Step:
    """Describes one request's decode step."""

    prompt: int  # the index of the request's prompt
    context: int  # how many tokens the request had before the step
    emitted: int


class Replay:
    """Holds the target's replies and their hidden states, and replays them for any number of drafters."""

    def __init__(self, target: Target, hidden_states: Mapping[Request, Tensor], taps: Sequence[int]) -> None:
        """Takes each finished request's hidden states [T - 1, taps, D].

        `taps` must include the final one, and those of every drafter that will be replayed.
        """
        self.target = target
        self.hidden_states = hidden_states
        self.taps = taps
        self.recorded = list(hidden_states)

    @classmethod
    def generate(
        cls, target: Target, prompts: Sequence[list[int]], params: SamplingParams, taps: Sequence[int]
    ) -> Self:
        """Has the target reply to the prompts, and records its hidden states at `taps` and at the final tap."""
        taps = sorted({*taps, target.num_layers})
        max_seq_len = max(map(len, prompts)) + len(target.prompt_suffix) + params.max_tokens
        recorder = HiddenStateRecorder(taps, target.dtype)
        engine = Engine(target, recorder, _engine_config(min(len(prompts), BATCH_SIZE), max_seq_len))
        requests = [engine.request(prompt, params) for prompt in prompts]
        hidden_states = {request: recorder.take(request) for request in engine.complete(requests)}
        return cls(target, {request: hidden_states[request] for request in requests}, taps)  # in the prompts' order

    def steps(self, drafter: Drafter, batch_size: int | None = None) -> list[Step]:
        """Returns the decode steps that live decoding would take.

        A `batch_size` matters only to a drafter whose draft depends on the batch, such as a head with tuned trees.
        """
        originals: dict[Request, Request] = {}  # the recorded request for each replayed one
        max_seq_len = max(request.max_length for request in self.recorded)
        config = _engine_config(batch_size or min(len(self.recorded), BATCH_SIZE), max_seq_len)
        running: list[Request] = []

        def originals_by_row() -> dict[int, Request]:
            return {request.row: originals[request] for request in running}

        can_replay = drafter.can_replay and not self.target.source.has_encoder
        make_runner = partial(_ReplayRunner, self, originals_by_row) if can_replay else default_runner
        engine = Engine(self.target, drafter, config, make_runner=make_runner)
        running = engine.scheduler.running
        for original in self.recorded:
            prompt = original.tokens[: original.prompt_length - len(self.target.prompt_suffix)]
            request = engine.request(prompt, replace(original.params, seed=original.seed))
            originals[request] = original
        prompt_indices = {request: index for index, request in enumerate(originals)}
        lengths = {request: request.prompt_length + 1 for request in originals}  # The prefill gives the first token.

        steps = []
        for request in engine.run(originals):
            num_emitted = len(request.tokens) - lengths[request]
            if num_emitted:
                steps.append(Step(prompt_indices[request], lengths[request], num_emitted))
                lengths[request] += num_emitted
        return steps


def _engine_config(batch_size: int, max_seq_len: int) -> EngineConfig:
    return EngineConfig(
        kv_cache=CACHE,
        max_batch_size=batch_size,
        max_seq_len=max_seq_len,
        # Recording and replaying both work on the host inside a step, which graphs and overlap do not allow.
        overlap=False,
        cuda_graphs=None,
        warm_up=False,
    )


class _ReplayRunner(ModelRunner):
    """Looks up the target's hidden states and tokens by position.

    A node that departs from the recorded text gets the recorded values too. It is never accepted, so they are not used.
    """

    def __init__(self, replay: Replay, originals_by_row: Callable[[], dict[int, Request]], *runner_args: Any) -> None:
        super().__init__(*runner_args)
        self.replay = replay
        self.originals_by_row = originals_by_row

    def _target_layers(self) -> Sequence[KVLayer]:
        return []  # The target needs no KV cache.

    def _run_target(self, inputs: TargetInputs) -> HiddenStates:
        positions = inputs.positions.cpu()
        parts = []
        runs = pairwise(inputs.query_starts.tolist())
        for original, (start, end) in zip(self._originals(inputs.rows), runs, strict=True):
            recorded = self.replay.hidden_states[original]
            # Nodes of the same depth share a position, so each position is copied from the host only once.
            distinct, places = positions[start:end].clamp(max=len(recorded) - 1).unique(return_inverse=True)
            parts.append(recorded[distinct].to(self.device, self.target.dtype)[places])
        stacked = torch.cat(parts)
        stacked = F.pad(stacked, (0, 0, 0, 0, 0, len(positions) - len(stacked)))
        return {tap: stacked[:, self.replay.taps.index(tap)] for tap in {*self.drafter.taps, self.target.num_layers}}

    def _originals(self, rows: Tensor) -> list[Request]:
        by_row = self.originals_by_row()
        return [by_row[row] for row in rows.tolist()]

    def _verify(self, plan: StepPlan, batch: VerifyBatch, nodes: ScoredNodes, final_states: Tensor) -> VerifyOutput:
        recorded = [torch.tensor(original.tokens) for original in self._originals(batch.rows)]
        verified = follow(batch, nodes.tree, _look_up(recorded, nodes.positions))
        verified.top_logits = torch.zeros_like(verified.tokens)  # They were finite, or the recording would have failed.
        return verified


def _look_up(recorded: Sequence[Tensor], positions: Tensor) -> Tensor:
    """Returns each request's recorded values at `positions` [B, N]. A position past the end gives the last value."""
    rows = [
        values[row_positions.clamp(max=len(values) - 1)]
        for values, row_positions in zip(recorded, positions.cpu(), strict=True)
    ]
    return torch.stack(rows).to(positions.device)
