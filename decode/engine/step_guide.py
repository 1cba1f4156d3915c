"""Does the host's work in the middle of a step, for the requests that have a grammar or a prediction.

That work depends on the draft, so it cannot be in a `StepPlan`. It runs between the graphs, which stay as they are.
"""

from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import torch.nn.functional as F
from torch import Tensor

from decode.core.packing import Packing
from decode.core.request import MAX_ADDED_DRAFT_TOKENS, Request
from decode.core.staging import float_vector, int_table, send
from decode.core.tree import Tree
from decode.engine.draft_editing import DraftLimits, Node, TreeRow, edit_draft
from decode.engine.draft_size.budget import Selection
from decode.engine.planner import StepPlanner
from decode.engine.runner.step_output import PendingStep, RequestStepOutput
from decode.engine.token_budget import MAX_VERIFY_ROWS, ScheduledStep
from decode.grammar.matcher import Branch
from decode.sampling.token_masks import TokenMasks
from spec_kernels.inference.tree.tree_ops import PADDING

MIN_BUDGETED_PROBABILITY = 0.02  # No budget is likely to choose a node below this, so it is not worth a mask.
MIN_UNBUDGETED_PROBABILITY = 0.25  # Where every node is verified, a less likely one is not added.


class RequestGuide:
    """Implements `StepGuide` for one step, from the grammars and the predictions of its requests."""

    def __init__(self, step: ScheduledStep, pending: PendingStep | None, planner: StepPlanner) -> None:
        """`pending` is the step before this one, if the engine has not read its results yet."""
        self.step = step
        self.pending = pending
        self.policy = planner.policy
        self.token_budget = planner.token_budget
        self.runner = planner.runner
        # Forced tokens also pay while the drafter is paused, unless waiting for them would keep a device idle.
        is_drafting = step.num_draft_tokens > 0 or (self.policy.has_budget and not self.runner.config.overlap)
        # These are the places in `step.decoding` of the requests whose drafts are edited.
        self._edited = [
            index
            for index, request in enumerate(step.decoding)
            if request.prediction or (request.matcher and is_drafting)
        ]
        self._verified: dict[Request, list[Branch]] = {}  # the nodes of each edited draft that get a row
        self._counts = [1] * len(step.decoding)  # of the rows of each decoding request

    @property
    def edits_drafts(self) -> bool:
        return bool(self._edited)

    @property
    def num_rows(self) -> int:
        """Returns the rows of the step, with those that the edits have added."""
        return max(self.step.num_rows, self.step.num_prompt_tokens + sum(self._counts))

    def select(self, tree: Tree) -> Selection:
        """Edits the trees of the decoding requests, and chooses the nodes to verify. It waits for the device."""
        device = tree.tokens.device
        rows = list(map(TreeRow._make, zip(*(field.tolist() for field in tree.nodes), strict=True)))
        edits = {index: self._edit(self.step.decoding[index], rows[index]) for index in self._edited}
        for index, nodes in edits.items():
            rows[index] = TreeRow.of(rows[index].tokens[0], nodes)
        edited = _tree_of(rows)

        chosen = self._within_budget(edited, edits, is_sampled=tree.draft_probs is not None)
        edited = chosen.tree

        # A budget may have counted padding, and a sampled draft may have some in its midst.
        self._counts = list(map(_length_without_padding, edited.cum_logprobs.tolist()))
        for index, nodes in edits.items():  # They are in descending order, so a budget has kept the first of them.
            self._verified[self.step.decoding[index]] = [node.branch for node in nodes[: self._counts[index]]]
        selection = send(replace(chosen, packing=Packing.on_host(tuple(self._counts), edited.size)), device)
        if tree.draft_probs is None:
            return selection
        draft_probs = _without_rows(tree.draft_probs, self._edited, edited.size)
        return replace(selection, tree=replace(selection.tree, draft_probs=draft_probs))

    def token_masks(self) -> TokenMasks | None:
        """Returns the masks of the rows of the logits. The target's pass has been launched, and hides this time."""
        step = self.step
        first_rows = accumulate([1] * len(step.chunks) + self._counts, initial=0)
        masks = {}
        for request, first_row in zip(step.requests, first_rows, strict=False):
            if request.matcher and step.emits(request) and self._advance(request) is not None:
                for row, branch in enumerate(self._verified.get(request, [()]), start=first_row):
                    masks[row] = request.matcher.after(branch).mask
        return TokenMasks.of(masks) if masks else None

    def _edit(self, request: Request, row: TreeRow) -> list[Node]:
        reply = self._advance(request)
        remaining_tokens = 0 if reply is None else request.max_length - request.prompt_length - len(reply)
        limits = self._limits(len(row.tokens), max_depth=max(0, remaining_tokens - 1))
        predicted = request.prediction.draft(MAX_ADDED_DRAFT_TOKENS) if request.prediction else []
        if not predicted and request.matcher and request.value_lookup and reply:
            predicted = request.value_lookup.draft(reply, request.matcher)
        return edit_draft(row.children(), predicted, request.matcher, request.stop_ids, limits)

    def _within_budget(self, tree: Tree, edits: dict[int, list[Node]], is_sampled: bool) -> Selection:
        """Applies the policy's budget, which grows by the nodes that were added."""
        step = self.step
        num_added = sum(max(0, len(nodes) - step.draft_size) for nodes in edits.values())
        num_draft_tokens = step.num_draft_tokens + min(num_added, self._spare_rows)
        budget = self.policy.budget(replace(step, num_draft_tokens=num_draft_tokens))
        if budget is None:
            return Selection.whole(tree)
        chosen = Selection.whole_and_ranked(tree) if is_sampled else budget.select(tree)
        assert chosen.ranks is not None
        # The policy counts an added token towards the size that it chose.
        return replace(chosen, ranks=chosen.ranks.clamp(max=step.draft_size - 1))

    def _limits(self, tree_size: int, max_depth: int) -> DraftLimits:
        runner = self.runner
        step = self.step
        has_budget = self.policy.has_budget
        # A budget seldom gives a request more than twice the mean, and each node costs a mask.
        max_nodes = min(tree_size, 2 * step.draft_size)
        max_nodes += min(MAX_ADDED_DRAFT_TOKENS, max_depth, self._spare_rows // len(self._edited))
        if runner.graphs and runner.drafter.size > 1:  # The graphs' masks of ancestors are no wider.
            max_nodes = min(max_nodes, runner.drafter.size)
        if runner.config.draft_limit:
            max_nodes = min(max_nodes, 1 + runner.config.draft_limit(len(step.decoding)))
        if has_budget:
            return DraftLimits(max_nodes, max_depth, MIN_BUDGETED_PROBABILITY, MIN_BUDGETED_PROBABILITY)
        return DraftLimits(max_nodes, max_depth, 0.0, MIN_UNBUDGETED_PROBABILITY)

    @cached_property
    def _spare_rows(self) -> int:
        """Returns how many rows may be added. As with fixed drafts, the token budget binds only an adaptive engine."""
        tokens = self.token_budget
        step = self.step
        spare_rows = tokens.row_limit - step.num_rows
        if tokens.may_cut_drafts:
            max_rows = min(tokens.max_num_tokens, step.num_prompt_tokens + MAX_VERIFY_ROWS)
            spare_rows = min(spare_rows, max_rows - step.num_rows)
        if self.runner.states:
            spare_rows = min(spare_rows, self.runner.states.max_rows - step.num_rows)
        return max(0, spare_rows)

    def _advance(self, request: Request) -> list[int] | None:
        """Brings the matcher and the prediction to the reply's end. Returns the reply, or None if it has ended."""
        reply = request.reply + self._unread_tokens.get(request, [])
        if request.finish_reason or request in self._failing or (reply and reply[-1] in request.stop_ids):
            return None
        if request.matcher:
            request.matcher.advance(reply)
        if request.prediction:
            request.prediction.advance(reply)
        return reply

    @cached_property
    def _unread_outputs(self) -> list[RequestStepOutput]:
        if self.pending is None:
            return []
        _, _, outputs = self.pending.wait()
        return outputs

    @cached_property
    def _unread_tokens(self) -> dict[Request, list[int]]:
        return {output.request: output.tokens for output in self._unread_outputs}

    @cached_property
    def _failing(self) -> set[Request]:
        return {output.request for output in self._unread_outputs if output.has_non_finite_logits}


def _tree_of(rows: list[TreeRow]) -> Tree:
    """Pads the rows to the longest, on the host."""
    tokens, parents, depths, cum_logprobs = zip(*rows, strict=True)
    width = max(map(len, tokens))
    scores = float_vector(score for row in cum_logprobs for score in (*row, *[PADDING] * (width - len(row))))
    fields = int_table(tokens), int_table(parents), int_table(depths, fill=1), scores.view(len(rows), width)
    return Tree(*fields, max_depth=max(map(max, depths)))


def _length_without_padding(cum_logprobs: list[float]) -> int:
    return max(place for place, score in enumerate(cum_logprobs, start=1) if score > PADDING)


def _without_rows(draft_probs: Tensor, rows: list[int], width: int) -> Tensor:
    """An edited draft is no longer a sample. Where its probabilities are 0, rejection sampling takes it as certain."""
    padded = F.pad(draft_probs, (0, 0, 0, width - draft_probs.shape[1]))
    for row in rows:
        padded[row].zero_()
    return padded
