"""Tests what a head can do before it has learnt anything."""

import pytest
import torch
import torch.nn.functional as F

from heads.base import INITIAL_LOGIT_SCALE
from heads.models.eagle3_init import fit_embedding_map
from tests.support import learning, tiny


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    # A code that tells tokens apart needs attention heads of a real size. What is copied is read by the embeddings.
    sizes = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 100000.0}
    folder = tmp_path_factory.mktemp("llama")
    return tiny.load(tiny.save_model(folder, tie_word_embeddings=True, rope_parameters=rope, **sizes))


@torch.no_grad()
def first_drafts(target, tokens, **options):
    """Returns the logits for each token from the third on, and the target's for the token before it."""
    head = tiny.head(target, scramble=False, draft_vocab_size=None, **options).double()
    hidden_states = tiny.read(target, tokens[None, :-1])
    (readouts,) = learning.readouts(head, target, tokens, torch.arange(len(tokens) - 2), 1)
    return head.logits(readouts, 1, target.logits), target.logits(hidden_states[target.num_layers][0, :-1])


@pytest.mark.parametrize(("taps", "copies"), [([0, 3, 6], True), ([2, 3, 6], False)])
def test_with_a_shallow_tap_eagle3_favours_the_token_that_followed_last_time(taps, copies, target):
    phrase = torch.randperm(tiny.VOCAB_SIZE, generator=torch.Generator().manual_seed(0))[:60]
    logits, _ = first_drafts(target, phrase.repeat(2), taps=taps)
    again = logits[len(phrase) :]
    beaten = (again < again.gather(1, phrase[2:, None])).double().mean()  # 0.5 by chance
    assert beaten > 0.7 if copies else beaten < 0.6


def test_a_rows_own_token_is_recovered_from_hidden_states_that_mix_it_with_noise():
    torch.manual_seed(0)
    embeddings, mixing = torch.randn(200, 32), torch.linalg.qr(torch.randn(32, 32)).Q
    found = fit_embedding_map(
        lambda ids: embeddings[ids] @ mixing.T + 0.1 * torch.randn(len(ids), 32), torch.arange(200), embeddings
    )
    torch.testing.assert_close(found, mixing.T, atol=0.06, rtol=0)


@pytest.mark.parametrize("options", [{"kind": "eagle"}, {"kind": "mtp"}, {"kind": "eagle3", "taps": [2, 3, 6]}])
def test_a_layer_starts_out_passing_on_the_final_state(options, target):
    logits, targets = first_drafts(target, torch.arange(10, 40), **options)
    assert F.cosine_similarity(logits, targets).mean() > 0.8


@pytest.mark.parametrize("options", [{"kind": "hydra"}, {"kind": "medusa", "own_lm_head": True}])
def test_an_own_output_matrix_starts_less_sure_than_the_targets(options, target):
    logits, targets = first_drafts(target, torch.arange(10, 40), **options)
    torch.testing.assert_close(logits, INITIAL_LOGIT_SCALE * targets)


@pytest.mark.parametrize("kind", ["hydra", "eagle"])
def test_raw_embeddings_are_brought_to_about_unit_size(kind, target):
    scaled = tiny.head(target, kind=kind).embedding_scale(target.embed(torch.arange(tiny.VOCAB_SIZE)))
    assert 2**-0.5 < scaled.square().mean().sqrt() < 2**0.5


def test_an_own_output_matrix_takes_the_scale_of_the_targets_logits(tmp_path):
    granite = tiny.load(tiny.save_model(tmp_path, "granite", logits_scaling=8.0))
    logits, targets = first_drafts(granite, torch.arange(10, 40), kind="hydra")
    torch.testing.assert_close(logits, INITIAL_LOGIT_SCALE * targets)
