"""The one decoding loop: propose, score, accept, commit, observe."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from decode.batch import Batch, padded
from decode.cache import CachedAttention, KvCacheConfig, PagedCache
from decode.drafters.base import Committed, Drafter
from decode.request import Request, SamplingParams
from decode.scheduler import Scheduler
from decode.source import check_prompt
from decode.target import Target
from heads.base import Features, KVShape
from heads.errors import require
from spec_kernels import Layout, longest_path, pack_paths


class Engine:
    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        cache_config: KvCacheConfig | None = None,
        max_batch_size: int = 32,
        max_seq_len: int | None = None,
        kv_shape: KVShape | None = None,  # of the target's share of the cache, for a replay that needs none
    ) -> None:
        self.target, self.drafter = target, drafter or Drafter()
        config, own = cache_config or KvCacheConfig(), kv_shape or target.kv_shape
        room = min(max_seq_len or target.max_positions, target.max_positions)

        self.drafter.prepare(target, max_batch_size)
        shapes = [(own, target.kv_devices[: own.layers])]
        shapes += [(shape, [target.device] * shape.layers) for shape in self.drafter.kv_shapes]
        page_size = config.tokens_per_block
        most_pages = max_batch_size * -(-(room + self.drafter.scratch) // page_size)
        self.cache = PagedCache(shapes, config.pages(shapes, target.dtype, most_pages), page_size, target.dtype)
        self.store, *drafter_stores = self.cache.stores
        self.drafter.attach(drafter_stores)

        self.max_seq_len = room
        # A CPU is already at full speed on a short chunk, and the twin's square mask makes long ones dearer.
        chunk_tokens = 288 if target.device.type == "cpu" else 4096
        self.scheduler = Scheduler(self.cache, max_batch_size, chunk_tokens, self.drafter.scratch)

    def request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        """Refuses what could never run, so that nothing fails once decoding has begun."""
        source = self.target.source
        check_prompt(prompt, self.max_seq_len, source.config.vocab_size)
        request = Request(prompt, params, source.tokenizer, self.target.eos_ids, self.max_seq_len)
        needed, held = request.max_length + self.drafter.scratch, self.cache.capacity * self.cache.page_size
        require(
            needed <= held,
            f"The prompt, reply and draft may take {needed} tokens, and the KV cache holds {held}. "
            "Lower max_tokens, or give KvCacheConfig more room.",
        )
        return request

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields a request each time that it gains tokens; the last time, it has a `finish_reason`.

        `requests` is read only as places come free, so it may be long, and lazy.
        """
        queue, scheduler = iter(requests), self.scheduler
        assert not scheduler.running, "an engine does one run at a time"
        waiting = next(queue, None)
        try:
            while waiting or scheduler.running:
                while waiting and scheduler.admit(waiting):
                    waiting = next(queue, None)
                chunks = scheduler.prompt_chunks()
                advanced = [request for group, width in chunks for request in self._prefill(group, width)]
                for request in advanced or self._decode(list(scheduler.running)):
                    if request.finish_reason:
                        scheduler.release(request)
                    yield request
        finally:
            for request in list(scheduler.running):
                scheduler.release(request)

    def complete(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request once, when it has finished."""
        return (request for request in self.run(requests) if request.finish_reason)

    def stage(self, requests: list[Request]) -> Batch:
        """All that a step needs from the host."""
        batch = Batch.of(requests, self.cache, self.drafter.scratch, self.target.device)
        self.drafter.stage(batch)
        return batch

    @torch.inference_mode()
    def step(self, batch: Batch) -> Committed:
        """No shape in here depends on a value, and nothing is read back to the host."""
        target, tree = self.target, self.drafter.propose(batch)

        layout = batch.layout(tree.depths, tree.ancestors)
        features = self._features(batch, tree.tokens, layout)
        choices = self._choices(batch, features[target.num_layers], layout.positions + 1)

        drafts = tree.tokens.masked_fill(~tree.valid, -1)
        paths, lengths = longest_path(
            drafts, tree.parents, tree.depths, choices, batch.stop_ids, batch.budgets, tree.max_depth
        )
        if tree.size > 1 and self.store.layers:  # a lone root is already in its place
            self.store.move(batch.page_table, batch.context, *pack_paths(paths, lengths))

        on_path = {tap: states.take_along_dim(paths[:, :, None], dim=1) for tap, states in features.items()}
        committed = Committed(on_path, choices.gather(1, paths), lengths)
        self.drafter.observe(batch, committed)
        return committed

    def _features(self, batch: Batch, tokens: Tensor, layout: Layout) -> Features:
        return self.target.forward(tokens, layout.positions, CachedAttention(self.store, layout), self.drafter.taps)

    def _choices(self, batch: Batch, final_states: Tensor, positions: Tensor) -> Tensor:
        """The tokens that the target puts at `positions`."""
        return batch.sampler.choose(self.target.logits(final_states), positions)

    def _decode(self, requests: list[Request]) -> list[Request]:
        committed = self.step(self.stage(requests))
        results = torch.cat([committed.lengths[:, None], committed.next_tokens], dim=1).tolist()
        for request, (length, *tokens) in zip(requests, results, strict=True):
            request.cached += length
            request.acceptance.steps[request.emit(tokens[:length])] += 1
        return requests

    @torch.inference_mode()
    def _prefill(self, requests: list[Request], width: int) -> list[Request]:
        """Caches up to `width` more tokens of each prompt. Returns the requests that began their reply."""
        target, batch = self.target, Batch.of(requests, self.cache, width, self.target.device)
        counts = [min(width, request.prompt_length - request.cached) for request in requests]
        # One token more than is read, for a head pairs each feature with the token after it. After the
        # end of a prompt that is the target's choice, and -1 holds its place.
        window = padded([r.tokens[r.cached : r.cached + width + 1] for r in requests], width + 1, -1, target.device)
        lengths, layout = window.new_tensor(counts), batch.causal_layout(width)

        features = self._features(batch, window[:, :-1].clamp(min=0), layout)
        last = features[target.num_layers].take_along_dim(lengths[:, None, None] - 1, dim=1)
        choices = self._choices(batch, last, (batch.context + lengths)[:, None])
        next_tokens = torch.where(window[:, 1:] < 0, choices, window[:, 1:])
        self.drafter.observe(batch, Committed(features, next_tokens, lengths))

        for request, count, choice in zip(requests, counts, choices.tolist(), strict=True):
            request.cached += count
            if request.cached == request.prompt_length:
                request.emit(choice)
        return [request for request in requests if request.cached == request.prompt_length]
