"""The runtime's inner operations.

`x.py` holds an operation in plain torch, the *twin*: it is the specification, and runs anywhere.
`x_triton.py` holds the kernel that replaces it on CUDA, under the same name and signature, and
`x_c.py` launches the one in C that replaces it on a CPU. An operation may lack either.

Shape letters, here and in the rest of the project:

    B requests    T tokens      N tree nodes     K tree depth    R rows of any origin
    D hidden      V vocabulary  Vd draft vocabulary              L layers
    H heads       Hkv KV heads  E head width     P pages of one request
"""

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.inference.attention.metadata import AttentionMetadata
from spec_kernels.inference.attention.tree_attention import tree_attention
from spec_kernels.inference.sampling.gumbel import (
    Noise,
    argmax,
    draft_logprobs,
    gumbel_argmax,
    gumbel_noise,
    top_drafts,
)
from spec_kernels.inference.sampling.typical import typical_floor
from spec_kernels.inference.tree.accept import longest_path
from spec_kernels.inference.tree.commit import move_kv, pack_paths

__all__ = [
    "AttentionMetadata",
    "AttentionOptions",
    "Noise",
    "argmax",
    "draft_logprobs",
    "gumbel_argmax",
    "gumbel_noise",
    "longest_path",
    "move_kv",
    "pack_paths",
    "top_drafts",
    "tree_attention",
    "typical_floor",
]
