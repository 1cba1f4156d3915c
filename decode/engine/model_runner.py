"""The device's share of decoding. `ModelRunner.step` is the one loop's body: propose, score, accept, commit, observe."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from decode.batch import Batch, padded, padding_request
from decode.core.request import Request
from decode.core.staging import to_device
from decode.core.tree import Tree, at_nodes
from decode.drafters.base import Committed, Drafter
from decode.engine.draft_size.policy import DraftSizePolicy
from decode.engine.hidden_state_buffer import HiddenStateBuffer
from decode.kv_cache.cache import KvCacheConfig, PagedCache, PlacedShape
from decode.model.target import Target
from decode.verify.base import Verifier, VerifyOutput
from heads.spec import HiddenStates
from spec_kernels import AttentionMetadata, pack_paths
from spec_kernels.inference.tree.tree_ops import PADDING


class ModelRunner:
    def __init__(
        self, target: Target, drafter: Drafter, verifier: Verifier, draft_size_policy: DraftSizePolicy
    ) -> None:
        self.target, self.drafter, self.verifier, self.draft_size_policy, self.device = (
            target,
            drafter,
            verifier,
            draft_size_policy,
            target.device,
        )

    def allocate(self, config: KvCacheConfig, max_batch_size: int, max_seq_len: int, may_rest: bool) -> PagedCache:
        """If the drafter `may_rest`, the features that it misses are kept for it."""
        target, drafter = self.target, self.drafter
        self.verifier.prepare(target.vocab_size)
        self.blank = padding_request(row=max_batch_size)
        drafter.prepare(target, max_batch_size + 1)
        kept_taps = drafter.taps if may_rest else ()
        others = [HiddenStateBuffer.shape(kept_taps, target.source.config.hidden_size), *drafter.kv_shapes]
        shapes = [self._target_shape(), *((shape, [self.device] * shape.layers) for shape in others)]
        page_size = config.tokens_per_block
        longest = -(-(max_seq_len + drafter.num_lookahead_slots) // page_size)
        pages = config.pages(shapes, target.dtype, max_batch_size * (longest + 1))
        # A CPU's pages take memory only once they are written, and old prefixes should not fill it.
        most_idle = longest if self.device.type == "cpu" else None
        self.cache = PagedCache(shapes, pages, page_size, target.dtype, most_idle)
        self.store, kept, *drafter_stores = self.cache.stores
        self.hidden_state_buffer = (
            HiddenStateBuffer(kept_taps, kept) if may_rest and (drafter.taps or drafter.kv_shapes) else None
        )
        drafter.attach(drafter_stores, self.store)
        return self.cache

    def prepare_inputs(
        self, requests: Sequence[Request], draft_size: int, ahead: int = 0, rows: int | None = None
    ) -> Batch:
        """All that a step needs from the host, padded to a graph's `rows`. Contexts may yet grow by `ahead` tokens."""
        num_pad_rows = None if rows is None else [self.blank] * (rows - len(requests))
        batch = Batch.of(
            requests, self.cache, self.drafter.num_lookahead_slots + ahead, self.device, num_pad_rows=num_pad_rows
        )
        batch.draft_size, batch.needs_draft_probs = draft_size, self.verifier.needs_draft_probs
        self.verifier.prepare_inputs(batch)
        if draft_size > 1:
            batch.min_node_probability = self.draft_size_policy.min_node_probability(len(requests))
            self.drafter.prepare_inputs(batch)
        return batch

    def capturable(self, requests: Sequence[Request], draft_size: int) -> bool:
        """Whether a graph may stand in for `step`."""
        drafter_is_idle = draft_size == 1 and (
            self.hidden_state_buffer or not (self.drafter.taps or self.drafter.kv_shapes)
        )
        return bool(drafter_is_idle) or self.drafter.capturable(requests)

    def graph_key(self, batch: Batch) -> Hashable:
        """All that decides what `step` does, beside the tensors that were staged."""
        cuts = batch.page_table.shape, batch.stop_ids.shape  # of one staged tensor, whose length alone does not tell
        return cuts, batch.draft_size, batch.sampler.graph_key, self.drafter.graph_key if batch.draft_size > 1 else None

    @torch.inference_mode()
    def step(self, batch: Batch) -> tuple[Tree, VerifyOutput]:
        """Unless the pace trims, as only a CPU's does, no shape depends on a value and nothing is read back."""
        drafts = batch.draft_size > 1
        tree = self._draft(batch) if drafts else Tree.root(batch.last_token_ids)

        metadata = batch.metadata(tree.depths, tree.ancestors) if tree.size > 1 else batch.causal_metadata(1)
        hidden_states = self._score(batch, tree.tokens, metadata)
        verified = self._judge(batch, tree, hidden_states[self.target.num_layers])

        if tree.size > 1:  # a lone root is its own path, and is already in its place
            if self.store.layers:
                self.store.move(batch.page_table, batch.context_lens, *pack_paths(verified.paths, verified.lengths))
            hidden_states = {tap: at_nodes(hidden_states[tap], verified.paths) for tap in self.drafter.taps}
            if self.hidden_state_buffer:
                metadata = batch.causal_metadata(verified.paths.shape[1])
        self._pass_on(batch, metadata, Committed(hidden_states, verified.tokens, verified.lengths), now=drafts)
        return tree, verified

    @torch.inference_mode()
    def prefill(self, requests: Sequence[Request], width: int) -> VerifyOutput:
        """Caches up to `width` more tokens of each context, and judges what follows the last of them."""
        batch = Batch.of(requests, self.cache, width + 1, self.device)
        window, lengths = self._window(requests, [(r.num_computed_tokens, r.context_length) for r in requests], width)
        metadata = batch.causal_metadata(width)
        hidden_states = self._score(batch, window[:, :-1].clamp(min=0), metadata)

        last = lengths[:, None] - 1
        at_end = replace(
            batch, context_lens=batch.context_lens + last[:, 0], last_token_ids=window.gather(1, last)[:, 0]
        )
        self.verifier.prepare_inputs(at_end)
        final_states = at_nodes(hidden_states[self.target.num_layers], last)
        verified = self._judge(at_end, Tree.root(at_end.last_token_ids), final_states)
        next_tokens = torch.where(window[:, 1:] < 0, verified.tokens, window[:, 1:])
        self._pass_on(batch, metadata, Committed(hidden_states, next_tokens, lengths), now=False)
        return verified

    @torch.inference_mode()
    def catch_up(self, requests: Sequence[Request], width: int) -> None:
        """Shows the drafter up to `width` of the tokens that it has not observed."""
        assert self.hidden_state_buffer
        batch = Batch.of(
            requests, self.cache, width + 1, self.device, [request.num_drafter_tokens for request in requests]
        )
        window, lengths = self._window(
            requests, [(r.num_drafter_tokens, r.num_computed_tokens) for r in requests], width
        )
        self.drafter.extend(
            batch, Committed(self.hidden_state_buffer.load(batch, width), window[:, 1:].clamp(min=0), lengths)
        )

    @torch.inference_mode()
    def encode(self, request: Request, for_drafter: bool) -> None:
        """Caches what the encoder of the target, or of the drafter, makes of the prompt."""
        batch = Batch.of([request], self.cache, request.encoder_len, self.device, [0])
        if for_drafter:
            self.drafter.encode(batch)
        else:
            self.target.encode(batch, self.store)

    def _draft(self, batch: Batch) -> Tree:
        proposed = self.drafter.propose(batch).without_broken_scores()
        return self.draft_size_policy.trim(proposed.best(batch.draft_size))

    def _window(self, requests: Sequence[Request], spans: list[tuple[int, int]], width: int) -> tuple[Tensor, Tensor]:
        """Tokens [B, width + 1] from the start of each span, and how many [B] are read.

        One more than is read, for a head pairs each feature with the token after it. After the end of a prompt
        that is the target's choice, and -1 holds its place.
        """
        rows = [r.tokens[start : start + width + 1] for r, (start, _) in zip(requests, spans, strict=True)]
        counts = [min(width, end - start) for start, end in spans]
        return padded(rows, width + 1, -1, self.device), to_device(counts, self.device)

    def _pass_on(self, batch: Batch, metadata: AttentionMetadata, committed: Committed, now: bool) -> None:
        if self.hidden_state_buffer:
            self.hidden_state_buffer.save(metadata, committed.hidden_states)
        if now or not self.hidden_state_buffer:
            self.drafter.extend(batch, committed)

    def _target_shape(self) -> PlacedShape:
        return self.target.kv_shape, self.target.kv_devices

    def _score(self, batch: Batch, tokens: Tensor, metadata: AttentionMetadata) -> HiddenStates:
        return self.target.score(batch, tokens, metadata, self.store, self.drafter.taps)

    def _judge(self, batch: Batch, tree: Tree, final_states: Tensor) -> VerifyOutput:
        logits = self.target.logits(final_states)
        if batch.draft_size > 1:
            # A drafter learns from every valid node, and those of blank rows mean nothing.
            scores = (
                torch.where(batch.is_real_row[:, None], tree.cum_logprobs, PADDING)
                if batch.for_graph
                else tree.cum_logprobs
            )
            self.drafter.on_target_logits(batch, replace(tree, cum_logprobs=scores), logits)
        top_logits = logits.amax(dim=2)  # the rule may overwrite the logits
        verified = self.verifier.verify(batch, tree, logits)
        verified.top_logits = top_logits.gather(1, verified.paths) if tree.size > 1 else top_logits
        return verified
