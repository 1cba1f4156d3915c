"""A checkpoint is loaded whole or refused by name, and a loaded model does not depend on it."""

import json
import re
from operator import attrgetter

import pytest
import torch
from safetensors.torch import load_file, save_file

from decode import InputError
from decode.model.checkpoint import ModelCheckpoint
from heads.weights import read_weights
from tests.support import tiny

TOKENS = torch.tensor([tiny.PROMPTS[0]])
QUERY = "model.layers.0.self_attn.q_proj"


def save_changed(folder, tensors=None, config=None, family="llama", **sizes):
    """Saves a tiny model with some tensors and settings replaced. A tensor of None is left out."""
    tiny.save_model(folder, family, num_hidden_layers=2, **sizes)
    stored = load_file(folder / "model.safetensors") | (tensors or {})
    save_file({key: value.clone() for key, value in stored.items() if value is not None}, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | (config or {})))
    return folder


def zero_in_place(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"lm_head.weight": None}, {}, "missing: lm_head.weight"),
        ({"lm_head.weight": None, "model.embed_tokens.weight": None}, {"tie_word_embeddings": True}, "missing: "),
        ({}, {"num_hidden_layers": 3}, "missing: model.layers.2."),
        ({}, {"num_hidden_layers": 1}, "unexpected: model.layers.1."),
        ({f"{QUERY}.weight_scale": torch.ones(1)}, {}, f"unexpected: {QUERY}.weight_scale"),
        ({f"{QUERY}.bias": torch.ones(64)}, {}, f"unexpected: {QUERY}.bias"),
        ({"lm_head.bias": torch.ones(300)}, {}, "unexpected: lm_head.bias"),
        ({f"{QUERY}.weight": torch.ones(64, 32)}, {}, f"{QUERY}.weight is [64, 32], not [64, 64]"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_named(tensors, config, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        tiny.load(save_changed(tmp_path, tensors, config), "bfloat16")


@pytest.mark.parametrize(("dtype", "advice"), [("float32", "may be damaged"), ("float16", "overflows in float16")])
def test_a_model_whose_own_logits_are_nan_is_not_called_unsupported(dtype, advice, tmp_path):
    save_changed(tmp_path, {"model.norm.weight": torch.full((64,), torch.nan)})
    with pytest.raises(InputError, match=f"not finite.*{advice}") as refusal:
        tiny.load(tmp_path, dtype)
    assert "causal attention" not in str(refusal.value)


@pytest.mark.parametrize("projections", [["up"], ["down"], ["gate", "up", "down"]], ids=str)
def test_a_missing_expert_is_refused(projections, tmp_path):
    gone = {f"model.layers.1.mlp.experts.2.{name}_proj.weight": None for name in projections}
    save_changed(tmp_path, gone, family="deepseek_v3", **tiny.DEEPSEEK)
    with pytest.raises(InputError, match="The weights of"):
        ModelCheckpoint(tmp_path).load_model()


def test_tensors_that_decoding_does_not_need_are_ignored(tmp_path):
    unused = [
        "model.layers.2.eh_proj.weight",
        "mtp.layers.0.fc.weight",
        "model.vision_tower.encoder.layers.0.mlp.fc1.weight",
        "v_head.summary.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.masked_bias",
        "model.layers.0.self_attn.k_proj.k_scale",
    ]
    extras = dict.fromkeys(unused, torch.ones(2))
    plain = save_changed(tmp_path / "plain", tie_word_embeddings=True)
    extras["lm_head.weight"] = load_file(plain / "model.safetensors")["model.embed_tokens.weight"]
    extended = save_changed(tmp_path / "more", extras, {"num_nextn_predict_layers": 1}, tie_word_embeddings=True)
    expected, found = (ModelCheckpoint(folder).load_model()(TOKENS).logits for folder in (plain, extended))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("content", [b"", b"cut", b"PK\x03\x04cut"])
def test_a_damaged_pickle_is_refused(content, tmp_path):
    (save_changed(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(InputError, match="cannot be loaded"):
        ModelCheckpoint(tmp_path).load_model()


@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin"])
def test_what_was_loaded_does_not_change_with_its_file(filename, tmp_path):
    stored = save_changed(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    expected = {key: tensor.clone() for key, tensor in load_file(stored).items()}
    if filename != stored.name:
        torch.save(expected, tmp_path / filename)
        stored.unlink()
    expected_hash = ModelCheckpoint(tmp_path).weights_hash
    target, tensors = tiny.load(tmp_path, "float32"), read_weights(str(tmp_path))

    zero_in_place(tmp_path / filename)

    loaded = {key: attrgetter(key)(target.model) for key in expected}  # A packed weight is not a parameter.
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert torch.equal(target.lm_head.weight, target.embed.weight)
    assert target.weights_hash == expected_hash


def test_a_pickle_without_named_tensors_is_refused(tmp_path):
    torch.save([torch.ones(2)], tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="does not hold named tensors"):
        read_weights(str(tmp_path))
