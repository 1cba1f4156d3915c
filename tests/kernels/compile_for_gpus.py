"""Compiles every kernel as its launcher calls it in bf16, and prints what each needs.

Training has the shapes of Llama-3.1-8B, and decoding those of the 70B model too. Attention also has those of
gpt-oss and Gemma 4.

It runs in a process of its own, because the tests' process has the interpreter switched on.
"""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

import spec_kernels
from spec_kernels import AttentionMetadata, AttentionOptions, dispatch
from spec_kernels.inference.attention import cache_dtype_triton
from spec_kernels.inference.attention.cache_dtype import FP8
from spec_kernels.inference.layers import norm_rope_silu
from spec_kernels.training import varlen_attention_tiles_triton
from spec_kernels.training.distill_loss import TeacherTargets, Terms, distil
from spec_kernels.training.varlen_attention import VarlenMetadata, varlen_attention
from tests.support.recurrent_launches import GRANITE_4_SMALL, NEMOTRON_H_8B, QWEN_3_5_9B, launch_recurrent


def launch_decoding(heads):
    def ints(*size):
        return torch.empty(size, dtype=torch.int64)

    # One layer's keys have more elements than an int32 can count, as in a small model on a large GPU.
    cache = torch.empty(32, 2**17, 32, 8, 128, dtype=torch.bfloat16)
    for batch, new, causal, window, softcap in [
        (1, 1, False, None, None),
        (1, 8, False, None, None),
        (1, 48, False, None, None),
        (64, 48, False, 4096, 50.0),
        (1, 2048, True, None, None),
    ]:
        ancestors = None if causal else torch.empty(batch, new, new, dtype=torch.bool)
        metadata = AttentionMetadata.uniform(ints(batch, 128), 32, ints(batch), ints(batch, new), ancestors)
        queries = cache.new_empty(batch * new, heads, 128)
        spec_kernels.tree_attention(queries, cache[0], cache[1], metadata, AttentionOptions(0.1, window, softcap))
    states = cache.new_empty(48, heads * 128)
    weight = cache.new_empty(heads * 128)
    for update, norms in [(None, None), (states, cache.new_empty(2, 128))]:
        norm_rope_silu.fused_add_rms_norm(states, update, weight, 1e-5)
        cos_sin = cache.new_empty(2, 48, 128)
        slots = cache[:2].flatten(1, 2)
        norm_rope_silu.rope_and_cache(cache.new_empty(48, heads + 16, 128), *cos_sin, *slots, ints(48), norms, 1e-5)
    norm_rope_silu.silu_and_mul(cache.new_empty(48, 7 * heads * 128))
    accepted = spec_kernels.longest_path(*(ints(8, 48) for _ in range(4)), ints(8, 3), ints(8), 6)
    spec_kernels.move_kv(cache, ints(8, 128), ints(8), *spec_kernels.pack_paths(*accepted))


def launch_other_families():
    """Launches attention as gpt-oss does, with sinks, and as Gemma 4 does, with its wide heads."""
    for heads, kv_heads, width, window, has_sinks in [
        (64, 8, 64, 128, True),
        (64, 8, 64, None, True),
        (32, 16, 256, 1024, False),
        (32, 4, 512, None, False),
    ]:
        cache = torch.empty(1024, 32, kv_heads, width, dtype=torch.bfloat16)
        options = AttentionOptions(0.1, window, sinks=cache.new_empty(heads) if has_sinks else None)
        for rows in (1, 48):
            table = torch.empty(1, 128, dtype=torch.int64)
            ancestors = torch.empty(1, rows, rows, dtype=torch.bool)
            metadata = AttentionMetadata.uniform(table, 32, table[:, 0], table[:, :rows], ancestors)
            spec_kernels.tree_attention(cache.new_empty(rows, heads, width), cache, cache, metadata, options)
        metadata = VarlenMetadata([128], [128], table[0], table[0])
        keys = cache.new_empty(kv_heads, 128, width)
        varlen_attention(cache.new_empty(heads, 128, width), keys, keys, metadata, options)


def launch_fp8_cache(heads=32):
    cache = torch.empty(2, 1024, 32, 8, 128, dtype=FP8)
    table = torch.empty(1, 128, dtype=torch.int64)
    for rows in (1, 48):
        qkv = torch.empty(rows, heads + 16, 128, dtype=torch.bfloat16)
        cos_sin = qkv.new_empty(2, rows, 128)
        queries = norm_rope_silu.rope_and_cache(qkv, *cos_sin, *cache.flatten(1, 2), table[0, :rows], None, 1e-5)
        ancestors = torch.empty(1, rows, rows, dtype=torch.bool)
        metadata = AttentionMetadata.uniform(table, 32, table[:, 0], table[:, :rows], ancestors)
        spec_kernels.tree_attention(queries, *cache, metadata, AttentionOptions(0.1))
    spec_kernels.move_kv(cache, table, table[:, 0], table[0, :2], table[0, :6])


def launch_hybrids():
    for shapes in (QWEN_3_5_9B, NEMOTRON_H_8B, GRANITE_4_SMALL):
        launch_recurrent(rows=48, batch=8, offset=0, **shapes)


def launch_sampling(rows=48):
    floats = torch.empty(rows)
    ints = torch.empty(rows, dtype=torch.int64)
    spec_kernels.top_drafts(torch.empty(rows, 8, 32000, dtype=torch.bfloat16), 8, None)
    for dtype in (torch.bfloat16, torch.float32):  # Penalties widen the logits.
        logits = torch.empty(rows, 128256, dtype=dtype)
        spec_kernels.filter_logits(logits, floats, ints, floats, floats)
        spec_kernels.gumbel_argmax(logits, floats, ints, ints)
        spec_kernels.typical_floor(logits, floats, 0.09, 0.3)


def launch_attention(rows, chains, block=1, own=0, widths=(128, 128), dtype=torch.bfloat16, **frozen):
    def states(heads, tokens, width):
        return torch.empty(tokens, heads, width, dtype=dtype, requires_grad=not frozen).transpose(0, 1)

    metadata = VarlenMetadata([rows], [chains], *(torch.empty(chains, dtype=torch.int64) for _ in range(2)))
    inputs = [states(32, chains * block, widths[0]), *(states(8, rows, width) for width in widths)]
    own = tuple(states(8, chains * own, width).unflatten(1, (chains, own)) for width in widths) if own else None
    out = varlen_attention(*inputs, metadata, AttentionOptions(0.1, **frozen), own)
    if not frozen:
        out.backward(torch.empty_like(out))


def launch_training(rows=8192, chains=512):
    launch_attention(rows, rows, window=4096, softcap=50.0)
    launch_attention(rows, rows)
    for own in (1, 7):
        launch_attention(rows, chains, own=own)
    launch_attention(rows, chains, block=16, own=16)
    for vocab, terms, with_teacher in [
        (32000, Terms(1, 0, 0, 0, 0), True),
        (128256, Terms(1, 1, 1, 1, 1), True),
        (128256, Terms(0, 1, 0, 0, 0), False),
    ]:
        logits, teacher = (torch.empty(*size, vocab, dtype=torch.bfloat16) for size in [(7, chains), (rows,)])
        teacher_outputs = (teacher, torch.empty(rows)) if with_teacher else (None, None)
        distil(
            logits,
            torch.empty(7, chains),
            TeacherTargets(torch.empty(rows, dtype=torch.int64), *teacher_outputs),
            1,
            terms,
        )


def variants(launch, arch):
    """Returns the distinct kernels that `launch` would compile, as Triton itself specialises the arguments."""
    backend = triton.compiler.make_backend(GPUTarget("cuda", arch, 32))
    found = []

    def record(kernel, *args, grid, warmup, **keywords):
        values, kinds, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **keywords
        )
        _, signature, constants, aligned = kernel._pack_args(backend, keywords, values, kinds, options)
        # An annotation fixes a parameter's type, so this would compile and then fail at the launch.
        assert all(signature[name] == "constexpr" for name, value in values.items() if value is None), kernel
        # The launcher would cut off the high bits silently.
        too_large = [name for name, value in values.items() if signature[name] == "i32" and value >= 2**31]
        assert not too_large, (kernel, too_large)
        if (variant := (kernel, signature, constants, aligned, options)) not in found:
            found.append(variant)

    JITFunction.run = record
    varlen_attention_tiles_triton.is_hopper = lambda device: arch == 90
    cache_dtype_triton.converts_fp8 = lambda device: arch == 90
    dispatch.TRITON_DEVICES.add("meta")
    with torch.device("meta"):
        launch()
    return found


def build(kernel, signature, constants, aligned, options, arch):
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": kernel.__name__,
        "arch": arch,
        "shared": compiled.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    for arch in (80, 90):
        training = variants(launch_training, arch)
        assert training == variants(lambda: launch_training(4099, 1), arch), "other lengths would recompile"
        decoding = variants(
            lambda: (launch_sampling(), launch_decoding(32), launch_decoding(64), launch_fp8_cache()), arch
        )
        for variant in decoding + training + variants(launch_other_families, arch) + variants(launch_hybrids, arch):
            print(json.dumps(build(*variant, arch)))
