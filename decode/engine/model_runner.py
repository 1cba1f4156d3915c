"""The device's share of decoding. `Runner.step` is the one loop's body: propose, score, accept, commit, observe."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from decode.batch import Batch, blank_request, padded
from decode.core.request import Request
from decode.core.staging import to_device
from decode.core.tree import Tree, at_nodes
from decode.drafters.base import Committed, Drafter
from decode.engine.draft_size.policy import Pace
from decode.engine.hidden_state_buffer import Backlog
from decode.kv_cache.cache import KvCacheConfig, PagedCache, PlacedShape
from decode.model.target import Target
from decode.verify.base import Rule, Verdict
from heads.spec import Features
from spec_kernels import Layout, pack_paths
from spec_kernels.inference.tree.tree_ops import PADDING


class Runner:
    def __init__(self, target: Target, drafter: Drafter, rule: Rule, pace: Pace) -> None:
        self.target, self.drafter, self.rule, self.pace, self.device = target, drafter, rule, pace, target.device

    def allocate(self, config: KvCacheConfig, max_batch_size: int, max_seq_len: int, may_rest: bool) -> PagedCache:
        """If the drafter `may_rest`, the features that it misses are kept for it."""
        target, drafter = self.target, self.drafter
        self.rule.prepare(target.vocab_size)
        self.blank = blank_request(row=max_batch_size)
        drafter.prepare(target, max_batch_size + 1)
        kept_taps = drafter.taps if may_rest else ()
        others = [Backlog.shape(kept_taps, target.source.config.hidden_size), *drafter.kv_shapes]
        shapes = [self._target_shape(), *((shape, [self.device] * shape.layers) for shape in others)]
        page_size = config.tokens_per_block
        longest = -(-(max_seq_len + drafter.scratch) // page_size)
        pages = config.pages(shapes, target.dtype, max_batch_size * (longest + 1))
        # A CPU's pages take memory only once they are written, and old prefixes should not fill it.
        most_idle = longest if self.device.type == "cpu" else None
        self.cache = PagedCache(shapes, pages, page_size, target.dtype, most_idle)
        self.store, kept, *drafter_stores = self.cache.stores
        self.backlog = Backlog(kept_taps, kept) if may_rest and (drafter.taps or drafter.kv_shapes) else None
        drafter.attach(drafter_stores, self.store)
        return self.cache

    def stage(self, requests: Sequence[Request], draft_size: int, ahead: int = 0, rows: int | None = None) -> Batch:
        """All that a step needs from the host, padded to a graph's `rows`. Contexts may yet grow by `ahead` tokens."""
        blanks = None if rows is None else [self.blank] * (rows - len(requests))
        batch = Batch.of(requests, self.cache, self.drafter.scratch + ahead, self.device, blanks=blanks)
        batch.draft_size, batch.needs_proposals = draft_size, self.rule.needs_proposals
        self.rule.stage(batch)
        if draft_size > 1:
            batch.least_chance = self.pace.least_chance(len(requests))
            self.drafter.stage(batch)
        return batch

    def capturable(self, requests: Sequence[Request], draft_size: int) -> bool:
        """Whether a graph may stand in for `step`."""
        drafter_is_idle = draft_size == 1 and (self.backlog or not (self.drafter.taps or self.drafter.kv_shapes))
        return bool(drafter_is_idle) or self.drafter.capturable(requests)

    def variant(self, batch: Batch) -> Hashable:
        """All that decides what `step` does, beside the tensors that were staged."""
        cuts = batch.page_table.shape, batch.stop_ids.shape  # of one staged tensor, whose length alone does not tell
        return cuts, batch.draft_size, batch.sampler.variant, self.drafter.variant if batch.draft_size > 1 else None

    @torch.inference_mode()
    def step(self, batch: Batch) -> tuple[Tree, Verdict]:
        """Unless the pace trims, as only a CPU's does, no shape depends on a value and nothing is read back."""
        drafts = batch.draft_size > 1
        tree = self._draft(batch) if drafts else Tree.root(batch.roots)

        layout = batch.layout(tree.depths, tree.ancestors) if tree.size > 1 else batch.causal_layout(1)
        features = self._score(batch, tree.tokens, layout)
        verdict = self._judge(batch, tree, features[self.target.num_layers])

        if tree.size > 1:  # a lone root is its own path, and is already in its place
            if self.store.layers:
                self.store.move(batch.page_table, batch.context, *pack_paths(verdict.paths, verdict.lengths))
            features = {tap: at_nodes(features[tap], verdict.paths) for tap in self.drafter.taps}
            if self.backlog:
                layout = batch.causal_layout(verdict.paths.shape[1])
        self._pass_on(batch, layout, Committed(features, verdict.tokens, verdict.lengths), now=drafts)
        return tree, verdict

    @torch.inference_mode()
    def prefill(self, requests: Sequence[Request], width: int) -> Verdict:
        """Caches up to `width` more tokens of each context, and judges what follows the last of them."""
        batch = Batch.of(requests, self.cache, width + 1, self.device)
        window, lengths = self._window(requests, [(r.cached, r.context_length) for r in requests], width)
        layout = batch.causal_layout(width)
        features = self._score(batch, window[:, :-1].clamp(min=0), layout)

        last = lengths[:, None] - 1
        at_end = replace(batch, context=batch.context + last[:, 0], roots=window.gather(1, last)[:, 0])
        self.rule.stage(at_end)
        final_states = at_nodes(features[self.target.num_layers], last)
        verdict = self._judge(at_end, Tree.root(at_end.roots), final_states)
        next_tokens = torch.where(window[:, 1:] < 0, verdict.tokens, window[:, 1:])
        self._pass_on(batch, layout, Committed(features, next_tokens, lengths), now=False)
        return verdict

    @torch.inference_mode()
    def catch_up(self, requests: Sequence[Request], width: int) -> None:
        """Shows the drafter up to `width` of the tokens that it has not observed."""
        assert self.backlog
        batch = Batch.of(requests, self.cache, width + 1, self.device, [request.observed for request in requests])
        window, lengths = self._window(requests, [(r.observed, r.cached) for r in requests], width)
        self.drafter.observe(batch, Committed(self.backlog.load(batch, width), window[:, 1:].clamp(min=0), lengths))

    @torch.inference_mode()
    def encode(self, request: Request, for_drafter: bool) -> None:
        """Caches what the encoder of the target, or of the drafter, makes of the prompt."""
        batch = Batch.of([request], self.cache, request.encoded, self.device, [0])
        if for_drafter:
            self.drafter.encode(batch)
        else:
            self.target.encode(batch, self.store)

    def _draft(self, batch: Batch) -> Tree:
        proposed = self.drafter.propose(batch).without_broken_scores()
        return self.pace.trim(proposed.best(batch.draft_size))

    def _window(self, requests: Sequence[Request], spans: list[tuple[int, int]], width: int) -> tuple[Tensor, Tensor]:
        """Tokens [B, width + 1] from the start of each span, and how many [B] are read.

        One more than is read, for a head pairs each feature with the token after it. After the end of a prompt
        that is the target's choice, and -1 holds its place.
        """
        rows = [r.tokens[start : start + width + 1] for r, (start, _) in zip(requests, spans, strict=True)]
        counts = [min(width, end - start) for start, end in spans]
        return padded(rows, width + 1, -1, self.device), to_device(counts, self.device)

    def _pass_on(self, batch: Batch, layout: Layout, committed: Committed, now: bool) -> None:
        if self.backlog:
            self.backlog.save(layout, committed.features)
        if now or not self.backlog:
            self.drafter.observe(batch, committed)

    def _target_shape(self) -> PlacedShape:
        return self.target.kv_shape, self.target.kv_devices

    def _score(self, batch: Batch, tokens: Tensor, layout: Layout) -> Features:
        return self.target.score(batch, tokens, layout, self.store, self.drafter.taps)

    def _judge(self, batch: Batch, tree: Tree, final_states: Tensor) -> Verdict:
        logits = self.target.logits(final_states)
        if batch.draft_size > 1:
            # A drafter learns from every valid node, and those of blank rows mean nothing.
            scores = torch.where(batch.real[:, None], tree.scores, PADDING) if batch.steady else tree.scores
            self.drafter.review(batch, replace(tree, scores=scores), logits)
        top_logits = logits.amax(dim=2)  # the rule may overwrite the logits
        verdict = self.rule.judge(batch, tree, logits)
        verdict.top_logits = top_logits.gather(1, verdict.paths) if tree.size > 1 else top_logits
        return verdict
