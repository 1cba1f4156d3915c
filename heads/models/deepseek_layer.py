"""Wraps the decoder layer of DeepSeek-V3's own MTP module, which has latent attention and experts."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, DeepseekV3Config

from heads.spec import Attend, KVShape, TargetSpec
from spec_common.errors import InputError
from spec_kernels import AttentionOptions

ATTENTION = "headstart_mtp"


def _attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **options: Any) -> tuple[Tensor, None]:
    return options["attend"](q, k, v, AttentionOptions(options["scaling"])), None


AttentionInterface.register(ATTENTION, _attention)


class DeepseekLayer(nn.Module):
    """Runs transformers' own layer, with its attention routed to `attend`."""

    def __init__(self, target: TargetSpec) -> None:
        from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling  # a slow import

        super().__init__()
        if target.native_mtp is None:
            raise InputError(
                f"{target.name} has no MTP module of its own in DeepSeek-V3's layout. "
                "Train one from scratch: `fit` with head.kind mtp and head.native false."
            )
        config: Any = DeepseekV3Config.from_dict(target.native_mtp)
        config._attn_implementation = ATTENTION
        config._experts_implementation = "grouped_mm"  # Grouped experts need no host sync.
        # The name `stock` is part of the saved tensors' names.
        self.stock = modeling.DeepseekV3DecoderLayer(config, target.num_layers)
        self.rope = modeling.DeepseekV3RotaryEmbedding(config)
        self.kv_shape = KVShape(1, config.num_attention_heads, config.qk_head_dim, config.v_head_dim)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.stock(x, position_embeddings=self.rope(x, positions), attend=attend)
