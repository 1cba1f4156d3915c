"""DeepSeek-V3's own MTP module: its layer of latent attention and experts, and its place in the checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DeepseekV3Config

from heads.base import Attend, Head, KVShape, TargetSpec
from heads.errors import InputError, require
from heads.tensors import read_under, tensor_faults

ATTENTION = "headstart_mtp"
# The checkpoint repeats these two of the target's beside the module.
COPIES = ("embed_tokens.weight", "shared_head.head.weight")
# A tensor of all experts here, and its parts in the checkpoint, where each expert has its own.
EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def _attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **options: Any) -> tuple[Tensor, None]:
    return options["attend"](q, k, v, options["scaling"]), None


AttentionInterface.register(ATTENTION, _attention)


class Layer(nn.Module):
    """transformers' own layer, with the driver's attention."""

    def __init__(self, target: TargetSpec) -> None:
        from transformers.models.deepseek_v3 import modeling_deepseek_v3 as stock  # slow, and seldom needed

        super().__init__()
        if target.native_mtp is None:
            raise InputError(
                f"{target.name} has no MTP module of its own in DeepSeek-V3's layout. "
                "Train one from nothing: `fit` with head.kind mtp and head.native false."
            )
        config: Any = DeepseekV3Config.from_dict(target.native_mtp)
        # Grouped experts need no host sync.
        config._attn_implementation, config._experts_implementation = ATTENTION, "grouped_mm"
        self.stock = stock.DeepseekV3DecoderLayer(config, target.num_layers)
        self.rope = stock.DeepseekV3RotaryEmbedding(config)
        self.kv_shape = KVShape(1, config.num_attention_heads, config.qk_head_dim, config.v_head_dim)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.stock(x, position_embeddings=self.rope(x, positions), attend=attend)


def load_module(head: Head) -> None:
    """Fills an MTP head from the layer after the target's last, in the checkpoint's precision."""
    target = head.target
    prefix = f"model.layers.{target.num_layers}."
    found = read_under(target.name, prefix)
    require(
        found,
        f"The checkpoint of {target.name} has no tensors under {prefix[:-1]}, where its MTP module should be. "
        "Fine-tunes and conversions often drop it: use the original model, or train a head from nothing.",
    )
    found = _dequantised({name: found[name] for name in found if name.removeprefix(prefix) not in COPIES}, target)

    tensors = {name: tensor for name, tensor in head.state_dict().items() if name != "d2t"}
    parts = {name: _parts(name, tensor, prefix) for name, tensor in tensors.items()}
    faults = tensor_faults(found, {name: part for group in parts.values() for name, part in group.items()})
    require(
        not faults,
        f"The MTP module of {target.name} does not match its config: {'; '.join(faults[:5])}. Fetch it again, whole.",
    )
    loaded = {name: torch.cat([found.pop(key) for key in parts[name]]).view_as(tensors[name]) for name in tensors}
    head.load_state_dict({**loaded, "d2t": head.d2t}, assign=True)


def _parts(name: str, tensor: Tensor, prefix: str) -> dict[str, Tensor]:
    """One of the head's tensors as the checkpoint holds it, in the order of its rows."""
    name = prefix + ("shared_head.norm.weight" if name == "norm.weight" else name.removeprefix("layer.stock."))
    stem, _, last = name.rpartition(".")
    if last not in EXPERTS:
        return {name: tensor}
    return {
        f"{stem}.{number}.{projection}.weight": part
        for number, expert in enumerate(tensor)
        for projection, part in zip(EXPERTS[last], expert.chunk(len(EXPERTS[last])), strict=True)
    }


def _dequantised(tensors: Mapping[str, Tensor], target: TargetSpec) -> dict[str, Tensor]:
    """The released weights are FP8, with a scale for each block. One without its scales counts as missing."""
    quantisation = (target.native_mtp or {}).get("quantization_config") or {}
    rows, columns = quantisation.get("weight_block_size") or (128, 128)
    plain = {}
    for name, tensor in tensors.items():
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            scales = scales.repeat_interleave(rows, dim=0).repeat_interleave(columns, dim=1)
            plain[name] = (tensor.float() * scales[: tensor.shape[0], : tensor.shape[1]]).bfloat16()
        elif tensor.itemsize > 1 and not name.endswith("_scale_inv"):
            plain[name] = tensor
    return plain
