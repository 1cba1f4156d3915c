"""Writes an EAGLE-3, DFlash, DFlash 2 or DSpark head as a GGUF file, which llama.cpp runs beside its target's GGUF.

The file holds only the head. llama.cpp takes the embeddings from the target, and the output matrix too unless the
head has one. No other feature needs the `gguf` package, so it is imported only by the functions that use it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from heads.base import Head
from heads.formats.mappings import DFLASH2_OPTIONS, FormatMapping, Settings, Tensors
from heads.layers import rotary_embedding
from heads.spec import TargetSpec

WEIGHTS = "head.gguf"
# llama.cpp can pass hidden states to a head only from these families, among those that Headstart can train on.
TARGET_FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "granite", "granitemoe"),
    *("gemma4", "gemma4_text", "gpt_oss", "minimax_m2"),
)
NEWLINE_TOKEN = "<0x0A>"  # llama.cpp warns about a vocabulary that lacks it
# These map torch's dtypes to the names of GGML's tensor types.
GGML_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64"}

SHARED_RENAMES = [
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.self_attn\.o_proj\.", ".attn_output."),
    (r"\.self_attn\.([qkv])_proj\.", r".attn_\1."),
    (r"\.self_attn\.([qk])_norm\.", r".attn_\1_norm."),
    (r"\.mlp\.(gate|up|down)_proj\.", r".ffn_\1."),
    (r"^norm\.", "output_norm."),
    (r"^lm_head\.", "output."),
]


def _eagle3_keys(head: Any) -> Settings:
    return {
        "target_hidden_size": head.target.hidden_size,
        "norm_before_residual": head.config.norm_before_residual,
        "norm_before_fc": head.config.norm_before_fc,
    }


def _dflash_keys(head: Any) -> Settings:
    return {
        "block_size": head.config.block_size,
        "sample_from_anchor": head.config.anchor_predicts,  # llama.cpp takes a missing key for true
        "has_confidence_head": head.config.confidence,
    }


# Our name for each kind is also llama.cpp's name for its architecture.
EAGLE3 = FormatMapping(
    "eagle3",
    renames=[
        (r"^midlayer\.hidden_norm\.", "blk.0.attn_norm_2."),
        (r"^midlayer\.", "blk.0."),
        (r"^input_norm\.", "enc.output_norm."),
        *SHARED_RENAMES,
    ],
    layer_prefix=None,
    weights_file=WEIGHTS,
    forced_options={"own_lm_head": True},
    base_config=_eagle3_keys,
)
DFLASH = FormatMapping(
    "dflash",
    renames=[
        (r"^layers\.", "blk."),
        (r"^hidden_norm\.", "enc.output_norm."),
        (r"^markov\.table\.", "markov_w1."),
        (r"^markov\.output\.", "markov_w2."),
        (r"^confidence\.", "conf_proj."),
        *SHARED_RENAMES,
    ],
    layer_prefix=None,
    weights_file=WEIGHTS,
    base_config=_dflash_keys,
)
DFLASH2 = replace(
    DFLASH,
    renames=[
        (r"^markov\.table\.", "selector_predecessor."),
        (r"^markov\.output\.", "selector_successor."),
        (r"^markov\.gate\.", "selector_hidden."),
        (r"\.attention_conv\.", ".attn_conv."),
        (r"\.mlp_conv\.", ".ffn_conv."),
        (r"_conv\.base_kernel", "_conv_base"),
        (r"_conv\.kernel_projection", "_conv_proj"),
        *DFLASH.renames,
    ],
    base_config=lambda head: _dflash_keys(head) | {name: getattr(head.config, name) for name in DFLASH2_OPTIONS},
)


def gguf_tensors(head: Head, mapping: FormatMapping) -> Tensors:
    """Returns the head's tensors under llama.cpp's names, and with its conventions."""
    tensors = {}
    for name, tensor in head.state_dict().items():
        if name == "d2t":
            continue
        if mapping is EAGLE3 and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = interleave_rope_pairs(tensor, head.target.head_dim)
        tensors[mapping.stored_name(name)] = in_ggml_type(tensor)
    if len(head.d2t) < head.target.vocab_size:
        tensors["d2t"] = head.token_ids  # llama.cpp wants the ids themselves, where we store offsets
    if head.target.rope["rope_type"] != "default":
        tensors["rope_freqs.weight"] = rope_divisors(head.target)
    return tensors


def in_ggml_type(tensor: Tensor) -> Tensor:
    """Converts all but matrices to float32, as llama.cpp needs. A matrix keeps its dtype, so no weight is rounded."""
    keeps_dtype = tensor.ndim == 2 and tensor.dtype in GGML_TYPES
    return (tensor if keeps_dtype else tensor.float()).contiguous()


def gguf_keys(head: Head, mapping: FormatMapping) -> Settings:
    """Returns the file's metadata, but for the key that names the architecture."""
    intermediate_size = getattr(head.config, "intermediate_size", None) or head.target.intermediate_size
    keys = layer_keys(replace(head.target, intermediate_size=intermediate_size), head.kv_shape.layers)
    keys["target_layers"] = list(head.taps)  # llama.cpp also numbers a layer by its input
    keys |= mapping.base_config(head)
    return {f"{mapping.kind}.{name}": value for name, value in keys.items()} | _vocabulary_keys(head)


def layer_keys(spec: TargetSpec, num_layers: int) -> Settings:
    """Returns the sizes and the rope of a stack of layers, without the architecture's prefix."""
    return {
        "block_count": num_layers,
        "context_length": spec.max_positions,
        "vocab_size": spec.vocab_size,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": spec.intermediate_size,
        "attention.head_count": spec.num_heads,
        "attention.head_count_kv": spec.num_kv_heads,
        "attention.key_length": spec.head_dim,
        "attention.value_length": spec.head_dim,
        "attention.layer_norm_rms_epsilon": float(spec.norm_eps),
        "rope.freq_base": float(spec.rope["rope_theta"]),
        "rope.dimension_count": spec.head_dim,
        "rope.scaling.attn_factor": float(rotary_embedding(spec).attention_scaling),
    }


def interleave_rope_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """Reorders the rows of a query or key projection for llama.cpp's EAGLE-3, which rotates neighbouring channels.

    We rotate channel i with channel i + head_dim / 2. Within each attention head, these two become 2i and 2i + 1.
    """
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def write_gguf(path: Path, architecture: str, keys: Settings, tensors: Tensors) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    # llama.cpp checks each key's type. The package infers the others, but would write a whole number as signed.
    for name, value in keys.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, value_type)
    for name, tensor in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[GGML_TYPES[tensor.dtype]]
        # NumPy has no bfloat16, so every tensor is passed as bytes.
        writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=ggml_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def read_gguf_tensors(path: Path) -> Tensors:
    """Reads the tensors of a file that `write_gguf` wrote."""
    import gguf

    dtypes = {name: dtype for dtype, name in GGML_TYPES.items()}
    tensors = {}
    for stored in gguf.GGUFReader(path).tensors:
        values = torch.from_numpy(stored.data.copy()).view(dtypes[stored.tensor_type.name])
        tensors[stored.name] = values.reshape(stored.shape.tolist()[::-1])  # GGUF lists the last dimension first
    return tensors


def _vocabulary_keys(head: Head) -> Settings:
    """Returns a placeholder vocabulary of the target's size, so that the export needs no GGUF of the target.

    llama.cpp tokenises with the target's vocabulary. From a head's it takes only the size and DFlash's mask token.
    The tokenizer model "none" would not do: llama.cpp then ignores the mask token, and aborts when it logs a draft.
    """
    tokens = [f"<{token_id}>" for token_id in range(head.target.vocab_size)]
    tokens[-1] = NEWLINE_TOKEN
    keys: Settings = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens}
    if head.config.kind == "dflash":
        keys["tokenizer.ggml.mask_token_id"] = vars(head.config)["mask_token_id"]
    return keys


def rope_divisors(spec: TargetSpec) -> Tensor:  # [head_dim / 2] float32
    """Expresses a scaled rope as llama.cpp's `rope_freqs`: unscaled frequency / scaled frequency, for each pair.

    Together with `rope.scaling.attn_factor`, this gives every static rope exactly. llama.cpp's own YaRN keys would
    not, since for a head it ignores options such as `beta_fast` and `truncate`.
    """
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float64) / spec.head_dim
    unscaled = spec.rope["rope_theta"] ** -exponents
    # The embedding is built anew, since casting a head may have rounded the frequencies in its own.
    return (unscaled / rotary_embedding(spec).inv_freq).float()
