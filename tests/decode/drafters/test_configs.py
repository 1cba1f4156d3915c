"""TensorRT-LLM's fields, and the command line's names and flags, are honoured or refused."""

import math

import numpy as np
import pytest

from decode import (
    Eagle3DecodingConfig,
    InputError,
    MedusaDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    RelaxedAcceptance,
    TypicalAcceptance,
)
from decode.cli.args import build_parser
from decode.cli.main import main
from decode.cli.verifier_flags import chosen_verifier
from decode.core.tree import TreeShape
from decode.drafters.registry import parse_drafter

PATHS = [[0], [1], [0, 0], [0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("config", "options", "shape"),
    [
        (Eagle3DecodingConfig, {"eagle_choices": PATHS, "max_draft_len": 3}, (3, 2, 5)),
        (Eagle3DecodingConfig, {"eagle3_layers_to_capture": {0, 2, 4}, "eagle3_one_model": False}, (3, 2, 6)),
        (MedusaDecodingConfig, {"medusa_choices": PATHS, "max_draft_len": 5, "num_medusa_heads": 4}, (3, 2, 5)),
        (MedusaDecodingConfig, {"max_draft_len": 63, "num_medusa_heads": 4}, (4, 2, 63)),
        (MedusaDecodingConfig, {"num_medusa_heads": 2}, (2, 2, 6)),
        (MTPDecodingConfig, {"num_nextn_predict_layers": 2}, (2, 1, 2)),
    ],
)
def test_the_fields_give_the_shape(config, options, shape, head_folder, llama):
    assert config(speculative_model_dir=head_folder, **options).build(llama.source.spec).shape == TreeShape(*shape)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (Eagle3DecodingConfig, {"speculative_model": None}, "needs speculative_model"),
        (Eagle3DecodingConfig, {"speculative_model_dir": "other"}, "they differ"),
        (Eagle3DecodingConfig, {"eagle_choices": PATHS, "max_draft_len": 2}, "depth 3 with 5 draft tokens"),
        (Eagle3DecodingConfig, {"eagle_choices": [[0, 0]]}, "every path's parent"),
        (Eagle3DecodingConfig, {"eagle3_layers_to_capture": {1}}, r"layers \[0, 2, 4\]"),
        (Eagle3DecodingConfig, {"posterior_threshold": 0.1}, "greedy_sampling=False"),
        (MedusaDecodingConfig, {"medusa_choices": PATHS, "num_medusa_heads": 2}, "deeper than the 2"),
        (MTPDecodingConfig, {"use_mtp_vanilla": True}, "use_mtp_vanilla"),
        (MTPDecodingConfig, {"relaxed_topk": 5}, "use_relaxed_acceptance_for_thinking"),
        (MTPDecodingConfig, {"max_draft_len": 1, "num_nextn_predict_layers": 2}, "they differ"),
    ],
)
def test_what_cannot_be_honoured_is_refused(config, options, message, head_folder, llama):
    with pytest.raises(InputError, match=message):
        config(**{"speculative_model": head_folder} | options).build(llama.source.spec)


def test_loosely_typed_settings_are_accepted():
    config = NGramDecodingConfig(max_draft_len=np.int64(3), is_keep_all=None, draft_len_schedule={2: 3, math.inf: 1})
    assert config.build(None).size == 4
    assert [config.draft_limit(size) for size in (2, 99)] == [3, 1]


def test_fields_and_flags_choose_the_verifier():
    assert Eagle3DecodingConfig().verifier() is MTPDecodingConfig().verifier() is None
    assert Eagle3DecodingConfig(greedy_sampling=False, posterior_threshold=0.2).verifier() == TypicalAcceptance(0.2)
    relaxed = MTPDecodingConfig(use_relaxed_acceptance_for_thinking=True, relaxed_topk=10, relaxed_delta=0.6).verifier()
    words = "serve --model m --drafter mtp --acceptance relaxed --relaxed-topk 10 --relaxed-delta 0.6"
    assert relaxed == chosen_verifier(build_parser().parse_args(words.split())) == RelaxedAcceptance(10, 0.6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--drafter ngram --relaxed-topk 3", "--relaxed-topk needs --acceptance relaxed"),
        ("--acceptance typical", "Add --drafter"),
        ("--drafter ngram --draft-top-k 2", "does not use --draft-top-k"),
        ("--drafter lookahead --draft-depth 2", "does not use --draft-depth"),
        ("--drafter ngram+", "empty name"),
        ("--drafter ngarm", "no head at ngarm"),
    ],
)
def test_a_flag_that_does_not_apply_is_refused(words, message, llama_folder):
    with pytest.raises(InputError, match=message):
        main(["generate", "--model", str(llama_folder), *words.split(), "Hi"])


def test_a_folder_is_known_by_what_it_holds(llama_folder, head_folder, tmp_path):
    (tmp_path / "corpus.txt").write_text("Rain fell.")
    main(["datastore", "--model", str(llama_folder), "--corpus", f"{tmp_path}/corpus.txt", "--output", f"{tmp_path}/d"])
    kinds = [type(config).__name__ for config in parse_drafter(f"{head_folder}+{llama_folder}+{tmp_path}/d")]
    assert kinds == ["HeadDecodingConfig", "DraftTargetDecodingConfig", "RESTDecodingConfig"]
