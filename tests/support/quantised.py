"""Writes tiny checkpoints in the quantised layouts, each with a plain twin that holds the same weights dequantised.

compressed-tensors computes and packs the numbers. ModelOpt is too large to install for tests, so its layout is made by
renaming those, as is DeepSeek's. transformers packs MXFP4 only on a GPU, so random bytes stand for it.
"""

import json
import re
import shutil
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import exports, tiny

# Every projection has whole blocks of 128, on two ranks too. The exception is DeepSeek's kv_a_proj, as in the real one.
SIZES = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.08}
LLAMA = SIZES | {"head_dim": 128, "num_attention_heads": 2}
MOE = LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DEEPSEEK = tiny.DEEPSEEK | SIZES | {"moe_intermediate_size": 256, "q_lora_rank": 128, "kv_lora_rank": 128}
DEEPSEEK |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
FORMATS = {
    "FP8": "float-quantized",
    "FP8_DYNAMIC": "float-quantized",
    "FP8_BLOCK": "float-quantized",
    "W8A8": "int-quantized",
    "W8A16": "pack-quantized",
    "W4A16": "pack-quantized",
    "W4A16_ASYM": "pack-quantized",
    "NVFP4": "nvfp4-pack-quantized",
    "NVFP4A16": "nvfp4-pack-quantized",
}


def compress(weight, preset):
    """Returns a module's tensors as compressed-tensors stores them, and the weight that they stand for."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    blocks = weight.shape if args.strategy == "tensor" else (rows, columns)
    lowest, highest = (sign * F.max_pool2d(sign * weight[None], blocks, ceil_mode=True)[0] for sign in (-1, 1))
    if args.strategy == "tensor":
        lowest, highest = lowest[0], highest[0]
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero_point = calculate_qparams(lowest, highest, args, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(FORMATS[preset])
    stored = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero_point}, scheme)
    if args.strategy != "tensor_group":
        return stored, compressor.decompress(stored, scheme)["weight"]
    # The library would round this one to bfloat16.
    scales = stored["weight_scale"].float() * (1 / stored["weight_global_scale"])
    values = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
    return stored, values * scales.repeat_interleave(16, dim=1)


def rewrite(folder, quantise, skip=()):
    """Replaces each projection with what `quantise(module, weight)` stores, and returns the folder of the twin."""
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    weight_map = {}
    for path in folder.glob("*.safetensors"):
        plain = {name: tensor.clone() for name, tensor in load_file(path).items()}
        stored = dict(plain)
        for name in [name for name in plain if re.search(r"_proj(_with_mqa)?\.weight$", name)]:
            module = name.removesuffix(".weight")
            if not any(part in module for part in ("eh_proj", *skip)):
                parts, plain[name] = quantise(module, stored.pop(name))
                stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
        save_file(stored, path, {"format": "pt"})
        save_file({name: tensor.contiguous() for name, tensor in plain.items()}, twin / path.name, {"format": "pt"})
        weight_map |= dict.fromkeys(stored, path.name)
    if (index := folder / "model.safetensors.index.json").exists():
        index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return twin


def state_in_config(folder, settings):
    exports.edit_config(folder, lambda config: config.update(quantization_config=settings))


def as_compressed_tensors(folder, preset, **exceptions):
    """`exceptions` gives another preset, or None, for the projections of some names."""
    skip = [name for name, other in exceptions.items() if other is None]
    targets = {"Linear": preset} | {f"re:.*{name}$": other for name, other in exceptions.items() if other}
    groups = {
        f"group_{index}": preset_name_to_scheme(name, [target]).model_copy(update={"format": FORMATS[name]})
        for index, (target, name) in enumerate(targets.items())
    }
    config = QuantizationConfig(
        config_groups=groups,
        format="mixed-precision" if len(groups) > 1 else FORMATS[preset],
        quantization_status="compressed",
        ignore=["lm_head", *(f"re:.*{name}$" for name in skip)],
    )
    twin = rewrite(folder, lambda name, weight: compress(weight, exceptions.get(name.split(".")[-1], preset)), skip)
    state_in_config(folder, config.model_dump(mode="json"))
    return twin


def as_block_fp8(folder):
    writer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))

    def quantise(module, weight):
        rows, columns = weight.shape
        padded = F.pad(weight, (0, -columns % 128, 0, -rows % 128))  # transformers writes only whole blocks.
        values, scales = writer.convert({"weight": padded}).values()
        plain = values.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return {"weight": values[:rows, :columns], "weight_scale_inv": scales}, plain[:rows, :columns]

    twin = rewrite(folder, quantise)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    state_in_config(folder, settings)
    return twin


def as_modelopt(folder, algorithm, skip=(), in_config=False):
    """Old releases wrote only their own file. New ones also state the algorithm in config.json."""

    def quantise(module, weight):
        stored, plain = compress(weight, algorithm)
        parts = {"input_scale": torch.tensor(0.01)}
        if module.endswith("k_proj"):
            parts["k_scale"] = torch.tensor(1.0)
        if algorithm == "FP8":
            return parts | {"weight": stored["weight"], "weight_scale": stored["weight_scale"][0]}, plain
        parts |= {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
        return parts | {"weight_scale_2": 1 / stored["weight_global_scale"][0]}, plain

    twin = rewrite(folder, quantise, skip)
    excluded = ["lm_head", *(f"*{part}*" for part in skip)]
    if in_config:
        state_in_config(folder, {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": excluded})
    else:
        settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}
        content = {"producer": {"name": "modelopt"}, "quantization": settings}
        (folder / "hf_quant_config.json").write_text(json.dumps(content))
    return twin


def as_mxfp4(folder):
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    stored, plain = exports.read_tensors(folder), exports.read_tensors(folder)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    unpacked = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    state_in_config(folder, {"quant_method": "mxfp4", "modules_to_not_convert": unpacked})
    return twin
