"""Tests the target on one ragged pass that holds prefill chunks, trees and padding."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from decode.kv_cache.cache import KVStore
from spec_kernels import AttentionMetadata
from tests.support import tiny
from tests.support.passes import mixed_pass

PAGE_SIZE = 8
# A chunk after a cached prefix, a tree, a padding request, a first chunk, a lone root and two more padding requests.
ROWS = [19, 6, 0, 9, 1, 0, 0]
CONTEXTS = [5, 21, 0, 0, 7, 0, 0]
NODES = 6
PADDING = 4


def texts_of(metadata, contexts, tokens):
    """Yields the text that each real row ends: its context, and then its ancestors or the chunk so far."""
    for context, start, rows in zip(contexts, metadata.query_starts.tolist(), ROWS, strict=False):
        own = tokens[start : start + rows]
        for node in range(rows):
            path = own[metadata.ancestors[start + node, :rows]] if rows <= NODES else own[: node + 1]
            yield torch.cat([context, path])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy warns of NaN
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("mistral", {"sliding_window": 4}), ("gpt2", {"num_key_value_heads": None, "head_dim": None})],
)
@torch.no_grad()
def test_a_packed_pass_gives_the_models_own_states_and_writes_only_its_slots(family, changes, any_device, tmp_path):
    target = tiny.load(tiny.save_model(tmp_path, family, num_hidden_layers=2, **changes), "float32")
    metadata = mixed_pass(ROWS, CONTEXTS, NODES, padding=PADDING, page_size=PAGE_SIZE).to(any_device)
    pages = metadata.page_table.numel() + 1
    # The engine's table is wider than any request, and holds the spare page wherever there is no other.
    metadata = replace(metadata, page_table=F.pad(metadata.page_table, (0, 3)))
    metadata.page_table[torch.tensor(ROWS) == 0] = 0
    store = KVStore(target.kv_layers, pages, PAGE_SIZE, target.dtype)
    for cache in store.runs[0]:
        cache.fill_(torch.nan)  # the worst that uninitialised memory can hold

    def score(tokens, metadata):
        return target.score(None, tokens[None], metadata, store)[target.num_layers][0]

    torch.manual_seed(0)
    *contexts, tokens = torch.randint(tiny.VOCAB_SIZE, (sum(CONTEXTS + ROWS) + PADDING,), device=any_device).split(
        [*CONTEXTS, sum(ROWS) + PADDING]
    )
    positions = torch.cat([torch.arange(length) for length in CONTEXTS])
    starts = torch.tensor([0, *CONTEXTS]).cumsum(0)
    no_context = torch.zeros_like(metadata.context_lens)
    prefill = AttentionMetadata(metadata.page_table, PAGE_SIZE, no_context, starts, positions, max(CONTEXTS))
    score(torch.cat(contexts), prefill.to(any_device))
    before = torch.stack(store.runs[0]).flatten(2, 3)
    found = score(tokens, metadata)

    model = target.source.load_model().base_model
    expected = [model(text[None]).last_hidden_state[0, -1] for text in texts_of(metadata, contexts, tokens)]
    torch.testing.assert_close(found[:-PADDING], torch.stack(expected), atol=1e-3, rtol=1e-3)
    assert found[-PADDING:].isfinite().all()

    after = torch.stack(store.runs[0]).flatten(2, 3)
    is_same = after.isclose(before, rtol=0, atol=0, equal_nan=True).movedim(2, 0).flatten(1).all(1)
    own_slots = [
        table[entry // PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE
        for table, context, rows in zip(metadata.page_table.tolist(), CONTEXTS, ROWS, strict=True)
        for entry in range(context, context + rows)
    ]
    assert (~is_same).nonzero()[:, 0].tolist() == [0, *sorted(own_slots)]
