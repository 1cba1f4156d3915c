"""Tests that the Triton kernels of decoding have few compiled variants, and that no step's sizes add one."""

import math
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

import spec_kernels
from decode.core.sampling_params import SamplingParams
from spec_kernels import AttentionMetadata, AttentionOptions
from spec_kernels.inference.layers.norm_rope_silu import fused_add_rms_norm, rope_and_cache, silu_and_mul
from tests.support import tiny
from tests.support.recurrent_launches import QWEN_3_5_9B, launch_recurrent
from tests.support.triton_variants import triton_variants

# These are the shapes of Llama-3.1-8B.
HEADS, KV_HEADS, WIDTH, VOCAB_SIZE, DRAFT_VOCAB_SIZE, PAGE_SIZE = 32, 8, 128, 128256, 32000, 32
# Every other kernel has one variant for a model.
SEVERAL_VARIANTS = {
    "attend_split": 2,  # tiles of few rows and of many
    "add_norm_row": 2,  # with and without a residual sum
    **dict.fromkeys(["filter_row", "best_of_block", "find_floor"], 2),  # logits in half and in full precision
}


def launch_step(rows, batch=1, nodes=1, stops=1, table_width=1, pages=1, offset=0, has_tree=False, has_noise=False):
    """Launches every kernel on meta tensors. A step's inputs begin `offset` elements, or rows, into their memory."""

    def cut(*size, dtype=torch.int64):
        return torch.empty(offset + math.prod(size), dtype=dtype, device="meta")[offset:].view(size)

    def activations(*size):
        return cache.new_empty(offset + rows, *size)[offset:]

    cache = torch.empty(2, pages, PAGE_SIZE, KV_HEADS, WIDTH, dtype=torch.bfloat16, device="meta")
    table = cut(batch, table_width)
    ancestors = cut(rows, nodes, dtype=torch.bool) if has_tree else None
    metadata = AttentionMetadata(table, PAGE_SIZE, cut(batch), cut(batch + 1), cut(rows), 60, ancestors, offset)
    states = activations(HEADS * WIDTH)
    for update in (None, states):
        fused_add_rms_norm(states, update, cache.new_empty(HEADS * WIDTH), 1e-5)
    qkv = activations(HEADS + 2 * KV_HEADS, WIDTH)
    queries = rope_and_cache(qkv, activations(WIDTH), activations(WIDTH), *cache.flatten(1, 2), cut(rows), None, 1e-5)
    spec_kernels.tree_attention(queries, *cache, metadata, AttentionOptions(0.1))
    silu_and_mul(activations(7 * HEADS * WIDTH))
    launch_recurrent(rows, batch, offset, **QWEN_3_5_9B)

    floats = cut(rows, dtype=torch.float32)
    for dtype in (torch.bfloat16, torch.float32):
        logits = cut(rows, nodes, VOCAB_SIZE, dtype=dtype)[:, -1]
        spec_kernels.filter_logits(logits, floats, cut(rows), floats, floats)
        spec_kernels.gumbel_argmax(logits, floats, cut(rows), cut(rows))
        spec_kernels.typical_floor(logits, floats, 0.09, 0.3)
    noise = spec_kernels.Noise(floats, cut(rows), cut(rows), cut(DRAFT_VOCAB_SIZE)) if has_noise else None
    spec_kernels.top_drafts(cut(rows, nodes, DRAFT_VOCAB_SIZE, dtype=torch.bfloat16), min(nodes, 16), noise)

    depth = min(nodes - 1, 16)
    spec_kernels.longest_path(*[cut(batch, nodes)] * 4, cut(batch, stops), cut(batch), depth)
    spec_kernels.pack_paths(cut(batch, depth + 1), cut(batch))
    spec_kernels.move_kv(cache, table, cut(batch), cut(batch + 1), cut(batch * depth))


def test_one_row_and_one_large_pass_compile_every_variant():
    generator = random.Random(0)
    with triton_variants() as variants:
        launch_step(rows=1)
        launch_step(rows=2048)
        warmed_up = set(variants)
        for _ in range(40):
            sizes = generator.choices([1, 2, 3, 5, 16, 17, 48, 129, 1024], k=6)
            launch_step(*sizes, generator.randrange(4), *generator.choices([False, True], k=2))
    assert variants == warmed_up

    sources = "".join(path.read_text() for path in Path(spec_kernels.inference.__file__).parent.rglob("*_triton.py"))
    launched = re.findall(r"launch_triton\(\s*(\w+),", sources)
    assert Counter(variant.kernel for variant in variants) == dict.fromkeys(launched, 1) | SEVERAL_VARIANTS


def test_strides_beyond_int32_arrive_whole_and_add_no_variant():
    with triton_variants() as small:
        launch_step(rows=8)
    with triton_variants() as large:
        launch_step(rows=8, nodes=2**15, pages=2**26)
    assert large == small


def test_the_record_tells_apart_what_triton_would():
    weight = torch.ones(16)
    with triton_variants() as variants:
        for offset, expected in [(0, 1), (4, 1), (1, 2)]:
            fused_add_rms_norm(torch.ones(32)[offset : offset + 16].view(1, 16), None, weight, 1e-5)
            assert len(variants) == expected


@pytest.mark.usefixtures("reference_only")
def test_an_engine_decodes_as_usual_while_its_variants_are_recorded(llama_folder):
    target = tiny.load(llama_folder, "float32")

    def texts():
        requests = tiny.decode(target, tiny.drafter("head", target), tiny.PROMPTS, SamplingParams(6))
        return [request.tokens for request in requests]

    with triton_variants() as variants:
        recorded = texts()
    assert recorded == texts()
    assert {"attend_split", "rotate_group", "rank_block", "find_path"} <= {variant.kernel for variant in variants}
