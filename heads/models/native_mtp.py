"""Wraps the decoder layer of a target's own MTP module, which may have experts, and latent or gated attention."""

from copy import deepcopy
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AttentionInterface

from heads.mtp_families import family_of
from heads.spec import Attend, KVShape, TargetSpec
from spec_kernels import AttentionOptions

ATTENTION = "headstart_mtp"


def _attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **options: Any) -> tuple[Tensor, None]:
    return options["attend"](q, k, v, AttentionOptions(options["scaling"])), None


AttentionInterface.register(ATTENTION, _attention)


class NativeLayer(nn.Module):
    """Runs transformers' own layer and RoPE for the target's family, with its attention routed to `attend`."""

    def __init__(self, target: TargetSpec) -> None:
        super().__init__()
        family = family_of(target)
        settings: Any = deepcopy(target.native_mtp)
        config: Any = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        config._attn_implementation = ATTENTION
        config._experts_implementation = "grouped_mm"  # Grouped experts need no host sync.
        # The module is the layer after the target's last.
        for key, kind in family.layer_kinds.items():
            setattr(config, key, [*getattr(config, key), kind])
        modeling = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        # The name `stock` is part of the saved tensors' names.
        self.stock = getattr(modeling, family.layer_class)(config, target.num_layers)
        self.rope = getattr(modeling, family.rope_class)(config)
        self.kv_shape = _kv_shape(config, self.stock.self_attn)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.stock(x, position_embeddings=self.rope(x, positions), attend=attend)


def _kv_shape(config: Any, attention: Any) -> KVShape:
    if hasattr(config, "kv_lora_rank"):  # Latent attention expands its keys and values for every head.
        return KVShape(1, config.num_attention_heads, attention.qk_head_dim, config.v_head_dim)
    return KVShape(1, config.num_key_value_heads, attention.head_dim, attention.head_dim)
