"""Finds the scales that a checkpoint was calibrated with for an FP8 KV cache."""

import logging

from decode.model.checkpoint import ModelCheckpoint
from heads.weights import stored_dtypes
from spec_kernels.inference.attention.cache_dtype import FP8_MAX

SCALE_SUFFIXES = (".k_scale", ".v_scale", ".kv_scale")


def warn_of_unused_kv_scales(source: ModelCheckpoint) -> None:
    if source.shard and source.shard.rank > 0:
        return
    if any(name.endswith(SCALE_SUFFIXES) for name in stored_dtypes(source.name, source.pinned_commit)):
        logging.getLogger(__name__).warning(
            f"{source.name} has scales for an FP8 KV cache, and they are not used: every scale is 1, so keys and "
            f"values beyond {FP8_MAX:g} are clipped. If the replies get worse, use 'auto' for the KV cache's dtype."
        )
