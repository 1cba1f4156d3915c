"""Tests TensorRT-LLM's configs for DFlash and DSpark."""

import pytest

from decode import LLM, InputError, SamplingParams
from decode.core.tree import TreeShape
from decode.llmapi import DFlashDecodingConfig, DSparkDecodingConfig
from tests.support import exports

FIELDS = {"mask_token_id": 7, "target_layer_ids": [0, 2, 4]}
DSPARK_FIELDS = FIELDS | {"block_size": 4, "markov_rank": 8, "markov_head_type": "vanilla"}


@pytest.mark.parametrize(
    ("config", "method", "fields"),
    [(DFlashDecodingConfig, "dflash", FIELDS), (DSparkDecodingConfig, "dspark", DSPARK_FIELDS)],
)
def test_fields_that_match_the_head_draft_a_chain(config, method, fields, llama, tmp_path):
    exports.export(tmp_path, llama, "vllm", method, as_published=True)
    drafter = config(max_draft_len=3, speculative_model=tmp_path, **fields)
    assert drafter.build(llama.source.spec).shape == TreeShape(3, 1, 3)
    plain, drafted = (LLM(llama.source.name, speculative_config=each) for each in (None, drafter))
    params = SamplingParams(8, ignore_eos=True)
    assert drafted.generate([5, 6], params).outputs == plain.generate([5, 6], params).outputs


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"mask_token_id": 0}, "mask_token_id is 0, .* trained with 7"),
        ({"target_layer_ids": [1, 3, 5]}, r"trained with \[0, 2, 4\]"),
        ({"block_size": 5}, "block_size is 5"),
        ({"markov_rank": 0}, "markov_rank is 0"),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
    ],
)
def test_a_field_that_contradicts_the_head_is_refused(field, message, llama, tmp_path):
    exports.export(tmp_path, llama, "vllm", "dspark")
    with pytest.raises(InputError, match=message):
        DSparkDecodingConfig(speculative_model=tmp_path, **field).build(llama.source.spec)


def test_a_head_of_another_kind_is_refused(llama, tmp_path):
    exports.export(tmp_path, llama, "vllm", "eagle3")
    with pytest.raises(InputError, match="of the kind eagle3"):
        DFlashDecodingConfig(speculative_model=tmp_path).build(llama.source.spec)
