"""A checkpoint in each quantised layout gives the text of the same weights dequantised."""

import json
from functools import partial

import pytest
import torch

from decode import InputError, SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from tests.support import exports, families, quantised, tiny
from tests.support.adapters import logits, save_adapter
from tests.support.devices import CPUS
from tests.support.quantised import as_block_fp8, as_compressed_tensors, as_modelopt, as_mxfp4

MODELS = {
    "llama": quantised.LLAMA,
    "qwen2": quantised.LLAMA | {"tie_word_embeddings": True},
    "qwen3_moe": quantised.MOE,
    "deepseek_v3": quantised.DEEPSEEK,
    "gemma3": quantised.LLAMA,
    "gpt_oss": families.SUPPORTED["gpt_oss"] | {"num_hidden_layers": 2},
}
PRESETS = ("FP8", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4")
CASES = {
    "block FP8": ("qwen2", as_block_fp8),
    "block FP8 with experts and a ragged block": ("deepseek_v3", as_block_fp8),
    **{preset: ("llama", partial(as_compressed_tensors, preset=preset)) for preset in PRESETS},
    "int4 experts": ("qwen3_moe", partial(as_compressed_tensors, preset="W4A16")),
    "mixed": ("llama", partial(as_compressed_tensors, preset="NVFP4", k_proj="FP8_DYNAMIC", up_proj=None)),
    "ModelOpt FP8": ("llama", partial(as_modelopt, algorithm="FP8")),
    "ModelOpt in config.json": ("llama", partial(as_modelopt, algorithm="NVFP4", in_config=True)),
    "ModelOpt NVFP4 experts": ("deepseek_v3", partial(as_modelopt, algorithm="NVFP4", skip=["self_attn"])),
    "one plain expert": ("qwen3_moe", partial(as_modelopt, algorithm="FP8", skip=["experts.1."])),
    "renamed modules and a vision tower": ("gemma3", partial(as_modelopt, algorithm="FP8")),
    "MXFP4": ("gpt_oss", as_mxfp4),
}


def save(tmp_path, case):
    family, write = CASES[case]
    folder = tiny.save_model(tmp_path / "model", family, **MODELS[family])
    return folder, write(folder)


def reply(target):
    return tiny.decode(target, None, [[5, 9, 77]], SamplingParams(8, ignore_eos=True), max_seq_len=32)[0].reply


@pytest.mark.parametrize("case", CASES)
def test_the_text_is_that_of_the_dequantised_weights(case, tmp_path, caplog):
    found, expected = (tiny.load(folder, "float32") for folder in save(tmp_path, case))
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-5, rtol=0)
    assert reply(found) == reply(expected)
    assert bool(found.fused) == bool(expected.fused) == (CASES[case][0] in ("llama", "qwen2"))
    assert caplog.text.count("are being expanded to float32, because only a GPU has kernels") == 1


def test_the_warning_gives_the_memory_that_the_expanded_weights_take(tmp_path, caplog):
    folder, twin = save(tmp_path, "W4A16")
    ModelCheckpoint(folder, "bfloat16").load_model(keep_quantized=True)
    size = sum(2 * tensor.numel() for name, tensor in exports.read_tensors(twin).items() if "_proj" in name)
    assert f"The int4 weights of {folder} are being expanded to bfloat16" in caplog.text
    assert f"They will take {size / 2**20:.1f} MiB." in caplog.text


def test_an_adapter_is_merged_into_the_expanded_weights(tmp_path):
    folder, twin = save(tmp_path, "NVFP4")
    save_adapter(tmp_path / "adapter", twin)
    found, expected = (load_target(ModelCheckpoint(base, adapter=tmp_path / "adapter")) for base in (folder, twin))
    assert found.fused
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("options", [{"devices": CPUS[:2]}, {"weights": "int8"}], ids=["spread", "int8"])
def test_expanded_weights_can_be_spread_or_rounded(options, tmp_path, weights_stay):
    found, expected = (load_target(ModelCheckpoint(folder, **options)) for folder in save(tmp_path, "block FP8"))
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-5, rtol=0)


UP = "model.layers.1.mlp.up_proj."


@pytest.mark.parametrize(
    ("case", "name", "tensor", "message"),
    [
        ("block FP8", "weight_scale_inv", None, "up_proj.weight is quantised and its scales are missing"),
        ("block FP8", "weight_scale_inv", torch.ones(1, 2), r"its scales are \[1, 2\], not \[2, 1\]"),
        ("block FP8", "weight", torch.ones(256, 128), "in block FP8, but its values are of the type float32"),
        ("W4A16", "weight_scale", None, "missing: model.layers.1.mlp.up_proj.weight"),
        ("W4A16", "weight_g_idx", torch.ones(128), "unexpected: model.layers.1.mlp.up_proj.weight_g_idx"),
        ("W4A16", "weight_packed", torch.ones(256, 32, dtype=torch.int32), "a row of 128 values takes 32 words"),
        ("ModelOpt FP8", "up_proj_weight_scale", torch.ones(4), "ModelOpt, in a layout of tensors that we do not read"),
        ("W4A16_ASYM", "weight_zero_point", None, "its zero points are missing"),
        ("NVFP4", "weight_global_scale", None, "the scale of its whole matrix is missing"),
        ("ModelOpt FP8", "pre_quant_scale", torch.ones(128), "unexpected: model.layers.1.mlp.up_proj.pre_quant_scale"),
        ("ModelOpt FP8", "weight", torch.ones(64, 128).to(torch.float8_e4m3fn), r"is \[64, 128\], not \[256, 128\]"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(case, name, tensor, message, tmp_path):
    folder, _ = save(tmp_path, case)
    exports.edit_tensors(folder, lambda old: old.pop(UP + name) if tensor is None else old.update({UP + name: tensor}))
    with pytest.raises(InputError, match=message):
        tiny.load(folder, "float32")


def test_scales_under_other_names_are_left_to_transformers(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale_inv")]:
            tensors[name.replace("weight_scale_inv", "scale")] = tensors.pop(name)

    folder, twin = save(tmp_path, "block FP8")
    exports.edit_tensors(folder, rename)
    assert reply(tiny.load(folder, "float32")) == reply(tiny.load(twin, "float32"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, "ModelOpt's W4A16_AWQ, which we do not implement"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "s MXFP8"),
        ([], "hf_quant_config.json names no quant_algo"),
    ],
)
def test_another_modelopt_scheme_is_refused_without_its_weights(settings, message, tmp_path):
    (tiny.save_model(tmp_path, num_hidden_layers=1) / "model.safetensors").unlink()
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=message):
        ModelCheckpoint(tmp_path)


def test_compressed_tensors_that_we_do_not_read_are_refused_or_left_to_transformers(tmp_path):
    folder, _ = save(tmp_path, "W4A16")
    settings = exports.read_config(folder)["quantization_config"]
    quantised.state_in_config(folder, settings | {"transform_config": {"config_groups": {}}})
    source = ModelCheckpoint(folder)
    assert source.schemes is None
    with pytest.raises(InputError, match="only transformers reads its quantisation"):
        source.plan_shards(2)
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    quantised.state_in_config(folder, settings)
    with pytest.raises(InputError, match=r"compressed-tensors, in a way that cannot be read: .*actorder"):
        ModelCheckpoint(folder)
