"""Defines all that the host tells the model runner about a step. It is plain data, which another process could run."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from decode.batch import BatchRows
from decode.core.packing import Packing
from decode.engine.draft_size.budget import VerifyBudget
from decode.engine.runner.prompt_logprobs import PromptLogprobsPlan
from decode.kv_cache.page_table import PageUpdates
from decode.sampling.logits_processors import LogitsProcessor
from decode.sampling.sampler import Sampler
from decode.sampling.token_masks import TokenMasks
from spec_kernels.inference.recurrent.metadata import AcceptedPaths


@dataclass
class RequestTable(BatchRows):
    """Holds the fields of a `Batch` that come from the host."""

    context_lens: Tensor  # [B]
    last_token_ids: Tensor  # [B]
    # [B] bool, with overlap: the requests for which the two above are out of date, as their last step is yet unread
    is_stale: Tensor | None
    max_context: int | None  # how many tokens the page table must cover; None, for a graph, is all of its width


@dataclass(frozen=True)
class TokenRuns:
    """Holds a run of known tokens after the context of each of some requests."""

    packing: Packing
    tokens: Tensor  # [T]
    next_tokens: Tensor  # [T]: the token after each; -1 at the end of a prompt, where the step will sample it


@dataclass(frozen=True)
class EncoderPrompt:
    row: Tensor  # [1]
    tokens: Tensor  # [T]


@dataclass(frozen=True)
class CatchUp:
    """Holds tokens that the target has computed, and the drafter has missed while speculation was paused."""

    requests: RequestTable
    runs: TokenRuns


@dataclass(frozen=True)
class ProposePlan:
    """Holds the fields of a `DraftBatch`, for the requests that are decoding and any padding after them."""

    requests: RequestTable
    sampler: Sampler
    draft_size: int
    min_node_probability: float
    needs_draft_probs: bool
    draft_inputs: Any


@dataclass(frozen=True)
class VerifyPlan:
    sampler: Sampler
    max_lengths: Tensor  # [B]: the length at which each request ends
    stop_ids: Tensor  # [B, S], padded with -1
    verifier_inputs: Any
    logits_processors: list[LogitsProcessor]
    num_logprobs: int | None  # the most top logprobs that any request wants; None if none wants logprobs
    token_masks: TokenMasks | None = None  # They depend on the drafts, so a `StepGuide` gives them during the step.


@dataclass(frozen=True)
class StepPlan:
    # These come before the step.
    page_updates: PageUpdates
    encoder_prompts: list[EncoderPrompt]
    catch_ups: list[CatchUp]

    requests: RequestTable  # first those that are being prefilled, and then those that are decoding
    chunks: TokenRuns | None  # of the prompts
    propose: ProposePlan | None
    budget: VerifyBudget | None  # None verifies every draft whole.
    verify: VerifyPlan
    prompt_logprobs: PromptLogprobsPlan | None
    extends_drafter: bool  # If false, the hidden states are only buffered, for a later `CatchUp`.
    state_saves: AcceptedPaths | None = None  # the starts of chunks whose recurrent states go to the prefix cache
