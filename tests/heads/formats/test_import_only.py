"""Tests the formats that we only read, on our exports rewritten as their trainers store a head."""

import pytest
import torch

from decode import InputError
from heads.formats.load import load_head, named_target
from tests.support import exports
from tests.support.exports import edit_config, edit_tensors, export, logits, read_config

WHOLE_VOCABULARY = {"as_published": True, "draft_vocab_size": None}
LAYER_IDS = [0, 2, 4]  # the taps 1, 3 and 5, numbered by their layers' outputs


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def load(target, tmp_path):
    return lambda: load_head(tmp_path, target.source.spec).head


def rewrite(folder, **keys):
    """Replaces a speculators config with the keys of its layer and these."""
    layer = read_config(folder)["transformer_layer_config"]
    layer.pop("num_aux_hidden_states", None)
    edit_config(folder, dict.clear)
    edit_config(folder, lambda config: config.update(layer, num_target_layers=8, **keys))


def as_deepspec(folder, options):
    rewrite(folder, architectures=["Qwen3DSparkModel"], block_size=4, num_anchors=9, **options)


def as_specforge(folder, options):
    options = options | {"projector_type": "dspark", "confidence_head_alpha": 0.5}
    rewrite(folder, architectures=["DSparkDraftModel"], block_size=4, dflash_config=options)


DSPARK_KEYS = {
    **{"target_layer_ids": LAYER_IDS, "mask_token_id": 7, "markov_rank": 8, "markov_head_type": "vanilla"},
    **{"enable_confidence_head": True, "confidence_head_with_markov": True},
}


@pytest.mark.parametrize("store", [as_deepspec, as_specforge])
def test_dspark_drafts_from_its_first_slot(store, load, target, tmp_path):
    head = export(tmp_path, target, "speculators", "dspark", **WHOLE_VOCABULARY)
    store(tmp_path, DSPARK_KEYS)
    assert load().config == head.config
    assert torch.equal(logits(load(), target, depth=4), logits(head, target, depth=4))


@pytest.mark.parametrize("store", [as_deepspec, as_specforge])
def test_a_confidence_head_may_ignore_the_markov_table(store, load, target, tmp_path):
    head = export(tmp_path, target, "speculators", "dspark", **WHOLE_VOCABULARY)
    store(tmp_path, DSPARK_KEYS | {"confidence_head_with_markov": False})
    narrow = head.confidence.weight[:, :64].clone()
    edit_tensors(tmp_path, lambda tensors: tensors.update({"confidence_head.proj.weight": narrow}))
    assert torch.equal(load().confidence.weight, torch.cat([narrow, narrow.new_zeros(1, 8)], dim=1))


@pytest.mark.parametrize("store", [as_deepspec, as_specforge])
@pytest.mark.parametrize(
    ("keys", "message"),
    [({"markov_head_type": "rnn"}, "markov_head_type is rnn"), ({"target_layer_ids": None}, "target_layer_ids")],
)
def test_an_unsupported_dspark_is_refused(store, keys, message, load, target, tmp_path):
    export(tmp_path, target, "speculators", "dspark", **WHOLE_VOCABULARY)
    store(tmp_path, DSPARK_KEYS | keys)
    with pytest.raises(InputError, match=message):
        load()


def test_deepspecs_dflash_is_a_dspark_without_its_additions(load, target, tmp_path):
    export(tmp_path, target, "speculators", "dflash", **WHOLE_VOCABULARY)
    keys = {"target_layer_ids": LAYER_IDS, "mask_token_id": 7, "markov_rank": 0, "enable_confidence_head": False}
    as_deepspec(tmp_path, keys)
    head = load()
    assert (head.taps, head.config.max_depth, head.markov, head.confidence) == ([1, 3, 5], 4, None, None)


def test_deepspecs_eagle3_names_its_taps_and_its_target(load, target, tmp_path):
    options = {"qk_norm": True, "fc_norm": False, "norm_output": False}
    head = export(tmp_path, target, "speculators", "eagle3", **WHOLE_VOCABULARY, **options)
    keys = {"target_layer_ids": LAYER_IDS, "target_model_name_or_path": "acme/model", "ttt_length": 3}
    rewrite(tmp_path, architectures=["Qwen3Eagle3Model"], **keys)
    assert torch.equal(logits(load(), target), logits(head, target))
    assert named_target(read_config(tmp_path)) == "acme/model"


def test_an_eagle3_head_without_auxiliary_states_reads_the_final_one(load, target, tmp_path):
    export(tmp_path, target, "vllm", "eagle3", fc_norm=False, **WHOLE_VOCABULARY)
    edit_config(tmp_path, lambda config: config["eagle_config"].update(use_aux_hidden_state=False))
    for _ in ("with an unused projection", "without one"):
        head = load()
        assert head.taps == [8] and torch.equal(head.fc.weight.float(), torch.eye(64))
        edit_tensors(tmp_path, lambda tensors: tensors.pop("fc.weight", None))
