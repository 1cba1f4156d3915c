import pytest
import torch

from heads.formats.export import write_head
from heads.formats.load import load_head
from heads.formats.native import SavedHead
from heads.vocabulary import extend_vocabulary, missing_tokens
from tests.support import exports, tiny


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def head(target):
    return tiny.head(target, kind="eagle3", draft_vocab_size=100, taps=[2, 3, 4])


def unknown_tokens(head, count):
    return missing_tokens(head, torch.ones(head.target.vocab_size))[:count]


def test_missing_tokens_are_those_that_occur_with_the_most_frequent_first(head, target):
    rare, frequent = unknown_tokens(head, 2).tolist()
    counts = torch.zeros(target.vocab_size, dtype=torch.int64)
    counts[[rare, frequent, int(head.token_ids[0])]] = torch.tensor([1, 5, 9])
    assert missing_tokens(head, counts).tolist() == [frequent, rare]


def test_new_rows_have_the_scale_and_shift_of_the_old_ones_and_stay_frozen(head, target):
    matrix = target.output_matrix.float()
    head.lm_head.weight.requires_grad_(False).copy_(3 * matrix[head.token_ids] + matrix[0])
    extended = extend_vocabulary(head, unknown_tokens(head, 20), matrix)
    torch.testing.assert_close(extended.lm_head.weight, 3 * matrix[extended.token_ids] + matrix[0])
    assert not extended.lm_head.weight.requires_grad
    assert len(head.lm_head.weight) == len(head.d2t) == 100


def test_an_extended_head_can_be_exported(head, target, tmp_path):
    extended = extend_vocabulary(head, unknown_tokens(head, 20), target.output_matrix)
    write_head(SavedHead(extended, None, {"depth": 2, "top_k": 1, "tokens": 2}), "vllm", tmp_path, lambda: None)
    reloaded = load_head(tmp_path, target.source.spec).head
    assert torch.equal(reloaded.token_ids, extended.token_ids)
    assert torch.equal(reloaded.lm_head.weight, extended.lm_head.weight)


def test_a_token_that_the_target_lacks_is_refused(head, target):
    with pytest.raises(ValueError, match="Token ids must be from 0"):
        extend_vocabulary(head, torch.tensor([target.vocab_size]), target.output_matrix)
