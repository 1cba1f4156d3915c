"""Brings a step's results from the device to the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from decode.core.request import Logprob, Request
from decode.core.staging import AsyncCopy
from decode.engine.draft_size.budget import DraftOutcome, Selection
from decode.engine.runner.prompt_logprobs import unscored_positions
from decode.engine.token_budget import ScheduledStep
from decode.verify.base import Logprobs, VerifyOutput

TokenLogprobs = list[dict[int, Logprob]]  # for each emitted token: its own logprob, and those of the likeliest tokens


@dataclass
class StepResults:
    """Holds what a step has computed, on the device."""

    drafts: Selection
    verified: VerifyOutput
    catch_up_timer: AsyncCopy | None
    proposals: Tensor | None = None  # the batch's rows of `Drafter.proposals`
    prompt_logprobs: Logprobs | None = None


@dataclass
class RequestStepOutput:
    """What one step did for one request."""

    request: Request
    tokens: list[int]
    logprobs: TokenLogprobs | None
    has_non_finite_logits: bool  # whether the target's logits after `tokens` were not finite
    draft: DraftOutcome | None  # None for the token that follows a prompt
    matched_by_drafter: Sequence[int] = ()  # how many of `tokens` were in the tree of each merged drafter


class PendingStep:
    """A step that the device has been given, and whose results the host has not read."""

    def __init__(self, step: ScheduledStep, extends_drafter: bool, results: StepResults, timer: AsyncCopy) -> None:
        """Starts the copy to the host. The requests must not have been moved past their chunks yet."""
        self.step = step
        self.extends_drafter = extends_drafter
        # This maps each request that gains tokens to its place in the batch.
        self.emitting = {request: index for index, request in enumerate(step.requests) if step.emits(request)}
        drafts, verified = results.drafts, results.verified
        self.max_tokens = verified.tokens.shape[1]  # the most that a request can have emitted
        self._catch_up_timer = results.catch_up_timer

        assert verified.top_logits is not None
        tensors = {"tokens": verified.tokens, "top_logits": verified.top_logits}
        if drafts.tree.size > 1:
            tensors |= {"num_emitted": verified.lengths, "num_nodes": drafts.counts}
        if drafts.ranks is not None and drafts.predicted is not None:
            tensors |= {"ranks": drafts.ranks.gather(1, verified.paths), "predicted": drafts.predicted}
        if results.proposals is not None:
            tensors["proposals"] = results.proposals
        if verified.logprobs:
            tensors |= verified.logprobs._asdict()
        self._names = list(tensors)
        self._unscored = unscored_positions(step)
        self._copy = timer.end(*tensors.values(), *(results.prompt_logprobs or ()))

    def wait(self) -> tuple[float, float, list[RequestStepOutput]]:
        """Waits for the step. Returns its own seconds, those of the drafter's catching up, and the outputs."""
        seconds, values = self._copy.wait()
        catch_up_seconds = self._catch_up_timer.wait()[0] if self._catch_up_timer else 0.0
        columns = dict(zip(self._names, values, strict=False))
        outputs = [
            self._output(request, {name: column[index] for name, column in columns.items()})
            for request, index in self.emitting.items()
        ]
        return seconds - catch_up_seconds, catch_up_seconds, outputs

    def prompt_logprobs(self) -> list[tuple[Request, int, TokenLogprobs]]:
        """Waits for the step. Returns each request whose prompt it scored, the first position, and the entries."""
        if not self._unscored:
            return []
        _, values = self._copy.wait()
        entries = iter(_token_logprobs(*values[len(self._names) :]))
        return [(request, run.start, list(islice(entries, len(run)))) for request, run in self._unscored.items()]

    def _output(self, request: Request, values: dict) -> RequestStepOutput:
        num_emitted = values.get("num_emitted", 1)
        top_logits = values["top_logits"]
        num_valid = next((n for n in range(num_emitted) if not math.isfinite(top_logits[n])), num_emitted)
        draft = None
        if request not in self.step.chunks:
            accepted_ranks = values.get("ranks", ())[1:num_emitted]
            draft = DraftOutcome(request, values.get("num_nodes", 1) - 1, values.get("predicted", 0.0), accepted_ranks)
        logprobs = None
        if "token_ids" in values and request.params.logprobs is not None:
            logprobs = _token_logprobs(values["token_ids"], values["values"], values["token_ranks"])
        tokens = values["tokens"][:num_valid]
        matched = [_matched_length(tokens[:-1], *proposal) for proposal in values.get("proposals", ())]
        return RequestStepOutput(request, tokens, logprobs, num_valid < num_emitted, draft, matched)


def _matched_length(accepted: list[int], tokens: list[int], parents: list[int]) -> int:
    """Returns how far the accepted tokens follow a path of a tree. It needs one pass, since parents come first."""
    length = 0
    last_node = 0
    for node in range(1, len(tokens)):
        if length == len(accepted):
            break
        if parents[node] == last_node and tokens[node] == accepted[length]:
            length += 1
            last_node = node
    return length


def _token_logprobs(token_ids: list[list[int]], values: list[list[float]], ranks: list[list[int]]) -> TokenLogprobs:
    return [
        {token: Logprob(value, rank) for token, value, rank in zip(*position, strict=True)}
        for position in zip(token_ids, values, ranks, strict=True)
    ]
