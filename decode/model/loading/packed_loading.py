"""Loads a Llama-style model for a CPU straight into its packed form, so that no float32 copy is ever made."""

import ctypes
import mmap
from functools import partial
from typing import Any

import torch
from torch import Tensor

from decode.core.hardware import can_round_weights
from decode.core.host_memory import release_freed_memory
from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.fused_llama import CompactEmbedding, projections_of, reason_not_to_fuse
from decode.model.layers.linear import merge_linears
from decode.model.weight_loading import mapped_dtype
from heads.weights import stored_dtypes
from spec_common.errors import InputError
from spec_kernels.inference.layers.packed_matrix import PackedMatrix

CHECKED_ROWS = (1, 19)  # A few rows and many take different paths through the kernel.
KERNEL_TOLERANCE = 0.05  # as a share of the product's norm; int8 rounding alone is about 0.01


def can_load_packed(source: ModelCheckpoint) -> bool:
    """An adapter has to be merged in float32 first, and a quantised checkpoint has its own format.

    The files must be safetensors, in which no two tensors share memory that `_release_pages` could take from one.
    """
    is_plain = not source.adapter and not source.quantization
    is_fusable = reason_not_to_fuse(source.config, source.dtype, len(source.devices)) is None
    return (
        is_plain
        and is_fusable
        and can_round_weights(source.device, source.dtype)
        and bool(stored_dtypes(source.name, source.pinned_commit))
    )


def load_packed(source: ModelCheckpoint, **options: Any) -> Any:
    """Returns the transformers model in float32, with its linear modules packed already.

    The weights are mapped from their files in the dtype that they are stored in, and are packed a matrix at a time.
    """
    dtype = mapped_dtype(source.name, source.pinned_commit) or torch.float32
    return source.load_model(dtype=dtype, convert=partial(_pack, weight_dtype=source.weight_dtype), **options)


def _pack(model: Any, weight_dtype: torch.dtype | None) -> None:
    table = model.get_input_embeddings().weight.detach()
    if table.dtype == torch.bfloat16:
        model.set_input_embeddings(CompactEmbedding.from_pretrained(table.clone()))
    else:
        model.get_input_embeddings().weight = torch.nn.Parameter(table.to(torch.float32, copy=True))

    pack = partial(PackedMatrix, dtype=torch.float32)
    products = [product for layer in model.get_decoder().layers for product in projections_of(layer)]
    first_parent, first_names = products[0]
    _check_kernel(getattr(first_parent, first_names[0]).weight, weight_dtype)
    for parent, names in [(model, ("lm_head",)), *products]:
        weights = [getattr(parent, name).weight for name in names]
        merge_linears(parent, names, weight_dtype, pack)
        for weight in weights:
            _release_pages(weight)
        release_freed_memory()
    _release_pages(table)

    for weight in model.parameters():  # Only the norms are left, beside the embeddings.
        if weight.ndim == 1:
            weight.data = weight.data.float()


def _check_kernel(weight: Tensor, weight_dtype: torch.dtype | None) -> None:
    """Compares one packed product with torch's. The later check of the whole model has packed weights on both sides."""
    matrix = PackedMatrix(weight, None, weight_dtype, torch.float32)
    for rows in CHECKED_ROWS:
        x = torch.randn(rows, matrix.inputs, generator=torch.Generator().manual_seed(0))
        expected = x @ weight.float().T
        if (matrix(x) - expected).norm() > KERNEL_TOLERANCE * expected.norm():
            raise InputError(
                "The CPU kernel for matrix products gives wrong results on this machine. "
                "Set CC to another compiler, or to `false` to run without the C kernels."
            )


def _release_pages(tensor: Tensor) -> None:
    """Drops the pages of a mapped tensor from this process's resident memory. They are read again if they are used."""
    if tensor.untyped_storage().resizable():  # It is torch's own memory, which is freed with the tensor.
        return
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
