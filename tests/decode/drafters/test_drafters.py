"""A head's config and the command line's flags give the expected tree."""

import pytest
import torch

from decode import Eagle3DecodingConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.registry import parse_drafter
from decode.engine.engine import Engine
from decode.sampling.sampler import Sampler
from heads.formats.native import SavedHead
from tests.support import tiny


def test_a_head_that_knows_the_logits_guesses_the_sampled_token(llama):
    engine = Engine(llama)
    sampler = Sampler.of([engine.request([5], SamplingParams(temperature=0.9, seed=n)) for n in range(50)])
    logits, positions, ids = torch.randn(50, 1, 300), torch.arange(50), torch.arange(0, 300, 3)
    known = torch.full_like(logits, -torch.inf).index_copy(2, ids, logits[:, :, ids])
    guesses = ids[sampler.draft_logprobs(logits[:, :, ids], positions, ids).argmax(2)]
    assert torch.equal(guesses, sampler.choose(known, positions[:, None]))


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (3, 2, 6)),
        ({"max_draft_len": 5}, (5, 1, 5)),
        ({"use_dynamic_tree": False}, (3, 1, 3)),
        ({"max_draft_len": 8, "use_dynamic_tree": True}, (8, 2, 8)),
        ({"max_total_draft_tokens": 1}, (1, 1, 1)),
        ({"max_draft_len": 4, "dynamic_tree_max_topK": 5, "max_total_draft_tokens": 20}, (4, 5, 20)),
    ],
)
def test_config_gives_the_shape(options, shape, head_folder, llama):
    drafter = Eagle3DecodingConfig(speculative_model=head_folder, **options).build(llama.source.spec)
    assert drafter.shape == TreeShape(*shape)


def test_more_tokens_widen_a_saved_chain(llama, tmp_path):
    SavedHead(tiny.head(llama), llama.weights_hash, {"depth": 3, "top_k": 1, "tokens": 3}).save(tmp_path)
    drafter = Eagle3DecodingConfig(speculative_model=tmp_path, max_total_draft_tokens=10).build(llama.source.spec)
    assert drafter.shape == TreeShape(3, 8, 10)


@pytest.mark.parametrize(("depth", "tokens", "expected"), [(None, 100, 10), (None, 5, 5), (20, 100, 20)])
def test_the_ngram_draft_fits_the_flags(depth, tokens, expected):
    assert parse_drafter("head+ngram", depth, None, tokens)[1].max_draft_len == expected
