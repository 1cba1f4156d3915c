"""Tests Headstart's own format for heads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from heads.base import INITIAL_LOGIT_SCALE
from heads.formats.native import SavedHead
from heads.layers import check_taps
from spec_common.atomic_io import atomic_file
from spec_common.errors import InputError
from tests.support import tiny
from tests.support.exports import edit_config


def test_default_taps_are_stored_explicitly(tmp_path):
    target = tiny.load(tiny.save_model(tmp_path, num_hidden_layers=8))
    SavedHead(tiny.head(target, taps=None), "", {}).save(tmp_path / "head")
    assert json.loads((tmp_path / "head/config.json").read_text())["head"]["taps"] == [1, 4, 5, 7]


@pytest.mark.parametrize(
    ("taps", "message"),
    [([1, 1, 2], "once"), ([3, 2], "ascending"), ([], "once"), ([1, 7], "includes 7"), ([-1], "-1")],
)
def test_bad_taps_fail_by_name(taps, message):
    with pytest.raises(InputError, match=rf"head\.taps.*{message}"):
        check_taps(taps, 6)


def test_the_draft_vocabulary_is_the_most_frequent_tokens_stored_as_offsets(llama):
    head = tiny.head(llama, draft_vocab_size=3)
    counts = torch.zeros(tiny.VOCAB_SIZE)
    counts[[250, 4, 90, 17]] = torch.tensor([9.0, 8, 7, 1])
    head.start_from(counts, llama.embed, llama.lm_head.weight, llama.hidden_states_of_one)
    assert (head.token_ids.tolist(), head.d2t.tolist()) == ([4, 90, 250], [4, 89, 248])
    assert torch.equal(head.lm_head.weight, INITIAL_LOGIT_SCALE * llama.lm_head.weight[[4, 90, 250]].float())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("d2t"), "d2t is missing"),
        (lambda tensors: tensors["d2t"].add_(torch.arange(200)), "d2t does not hold offsets"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "extra is unknown"),
        (lambda tensors: tensors.update({"norm.weight": torch.ones(3)}), r"norm.weight is \[3\], not \[64\]"),
    ],
)
def test_a_wrong_tensor_is_named(damage, message, head_folder, tmp_path):
    shutil.copytree(head_folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(head_folder / "model.safetensors")
    tensors["d2t"] = tensors["d2t"].clone()
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        SavedHead.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"format_version": 2}', "Upgrade"),
        ("config.json", '{"model_type": "llama"}', "lacks 'format_version'"),
        ("config.json", "[", "not a valid head"),
        ("model.safetensors", "cut", "damaged or incomplete"),
    ],
)
def test_a_wrong_file_is_refused(name, content, message, head_folder, tmp_path):
    shutil.copytree(head_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        SavedHead.load(tmp_path)


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(InputError, match="unchanged"), atomic_file(path) as pending:
        pending.write_text("ne")
        raise OSError
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_flipped_bit_is_refused_and_an_edited_head_is_not(head_folder, tmp_path):
    shutil.copytree(head_folder, tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-100] ^= 1
    weights.write_bytes(data)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        SavedHead.load(tmp_path)

    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors, weights)
    assert torch.equal(SavedHead.load(tmp_path).head.norm.weight, tensors["norm.weight"])


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("head", "draft_vocab_size", "many"),
        ("head", "attention_sinks", 4),
        ("target", "num_heads", [4]),
        ("target", "rope", {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}),
    ],
)
def test_a_wrong_value_in_the_config_is_named(section, key, value, head_folder, tmp_path):
    shutil.copytree(head_folder, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, lambda config: config[section].update({key: value}))
    with pytest.raises(InputError, match=key):
        SavedHead.load(tmp_path)
