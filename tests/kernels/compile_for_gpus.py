"""Compiles every kernel as its launcher calls it for Llama-3.1-8B in bf16, and prints what each needs.

It runs in a process of its own, because the tests' process has the interpreter switched on.
"""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import spec_kernels
from spec_kernels import Layout, dispatch

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", torch.int32: "*i32"}


def launch_everything():
    def ints(*size):
        return torch.empty(size, dtype=torch.int64)

    cache = torch.empty(32, 4096, 32, 8, 128, dtype=torch.bfloat16)
    for batch, new, causal, window, softcap in [
        (1, 1, False, None, None),
        (1, 48, False, None, None),
        (64, 48, False, 4096, 50.0),
        (1, 2048, True, None, None),
    ]:
        ancestors = None if causal else torch.empty(batch, new, new, dtype=torch.bool)
        layout = Layout(ints(batch, 128), 32, ints(batch), ints(batch, new), ancestors)
        queries = cache.new_empty(batch, 32, new, 128)
        spec_kernels.tree_attention(queries, cache[0], cache[1], layout, 0.1, window, softcap)
    spec_kernels.gumbel_argmax(cache.new_empty(48, 128256), torch.empty(48), ints(48), ints(48))
    accepted = spec_kernels.longest_path(*(ints(8, 48) for _ in range(4)), ints(8, 3), ints(8), 6)
    spec_kernels.move_kv(cache, ints(8, 128), ints(8), *spec_kernels.pack_paths(*accepted))


def build(kernel, args, keywords, arch):
    values = dict(zip(kernel.arg_names, args, strict=False)) | keywords
    options = {name: values.pop(name) for name in keywords if name not in kernel.arg_names}
    signature, constants, aligned = {}, {}, {}
    for param in kernel.params:
        value = values[param.name]
        if param.is_constexpr or value is None:
            signature[param.name], constants[param.name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[param.name] = TYPES[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        if is_tensor or (isinstance(value, int) and value % 16 == 0 and not param.do_not_specialize):
            aligned[param.num,] = [["tt.divisibility", 16]]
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
    launches = []
    JITFunction.run = lambda kernel, *args, grid, warmup, **keywords: launches.append((kernel, args, keywords))
    dispatch.TRITON_DEVICES.add("meta")
    with torch.device("meta"):
        launch_everything()
    for launch in launches:
        for arch in (80, 90):
            print(json.dumps(build(*launch, arch)))
