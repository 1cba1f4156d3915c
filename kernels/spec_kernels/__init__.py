"""Holds the low-level operations of decoding (`inference/`) and of training (`training/`), and their kernels.
It imports no other package of this project, and those two folders do not import each other.

An operation has up to three implementations, with the same name and signature, in files side by side:

    x.py         the reference implementation, in plain torch: it is the specification, and runs on any device
    x_triton.py  the Triton kernel and its launcher, for CUDA (optional)
    x_c.py       the launcher of a C kernel in `csrc/`, for CPUs (optional)

To add a kernel:

1. Write the reference implementation in `x.py`, and decorate it with `dispatch.has_kernel`. That registers it:
   kernels are found by file name and function name. Its first argument must be a tensor, whose device picks the kernel.
2. For CUDA, add `x_triton.py`, and launch each Triton kernel with `dispatch.launch_triton`.
   In `inference/`, declare it with `jit_triton.step_kernel`, which keeps its compiled variants few.
3. For CPUs, add the C function to `csrc/`, declare its arguments in `cpu_build.py`, and call it from `x_c.py`.
   That launcher returns None for inputs that the kernel does not support, and the reference implementation runs.
4. Compare it with the reference implementation, `operation.__wrapped__`, in `tests/kernels/`. The `any_device`
   fixture runs a test on all three implementations, and needs no GPU.
5. Add a case to `decode/eval/selftest/cases.py`, and for Triton a call to `tests/kernels/compile_for_gpus.py`.
   In `inference/`, add one to `tests/kernels/inference/test_variants.py` too. Tests fail if any is missing.

These letters name tensor dimensions, here and in the rest of the project:

    B requests    T tokens      N tree nodes     K tree depth    R rows of any origin
    D hidden      V vocabulary  Vd draft vocabulary              L layers
    H heads       Hkv KV heads  E head width     P pages of one request
"""

from spec_kernels.attention_options import AttentionOptions
from spec_kernels.inference.attention.metadata import AttentionMetadata
from spec_kernels.inference.attention.tree_attention import tree_attention
from spec_kernels.inference.sampling.filters import filter_logits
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
    "filter_logits",
    "gumbel_argmax",
    "gumbel_noise",
    "longest_path",
    "move_kv",
    "pack_paths",
    "top_drafts",
    "tree_attention",
    "typical_floor",
]
