"""Tests the engine with the target's keys and values in FP8."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from decode import LLM, KvCacheConfig, SamplingParams
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.kv_cache.layout import KVLayer, WindowSize
from decode.model.single_sequence import SingleSequenceRunner
from spec_kernels.inference.attention.cache_dtype import FP8
from tests.support import tiny, tiny_t5
from tests.support.engines import Erratic

FP8_CACHE = KvCacheConfig(dtype="fp8", tokens_per_block=4)
PARAMS = SamplingParams(10, ignore_eos=True)
MODELS = {
    "llama": lambda folder: tiny.save_model(folder, num_hidden_layers=3),
    "sliding window": lambda folder: tiny.save_model(folder, "mistral", num_hidden_layers=2, sliding_window=6),
    "latent attention": lambda folder: tiny.save_model(folder, "deepseek_v3", num_hidden_layers=2, **tiny.DEEPSEEK),
    "t5": tiny_t5.save_model,
}


def texts(requests):
    return [request.tokens for request in requests]


@pytest.mark.parametrize("model", MODELS)
def test_a_tree_keeps_the_text_of_plain_decoding(model, tmp_path):
    target = tiny.load(MODELS[model](tmp_path), "float32" if model in ("llama", "latent attention") else "float64")
    plain = tiny.decode(target, None, tiny.PROMPTS, PARAMS, kv_cache=FP8_CACHE)
    oracle = tiny.Oracle(plain, decoys=True)  # Its accepted entries must be moved into place.
    drafted = tiny.decode(target, oracle, tiny.PROMPTS, PARAMS, kv_cache=FP8_CACHE, adaptive_draft=False)
    assert texts(drafted) == texts(plain)
    assert tiny.acceptance(drafted).length > 3

    exact, rounded = (SingleSequenceRunner(target, tiny.PROMPTS[2], cache_dtype=dtype) for dtype in (None, FP8))
    assert 0 < (rounded.last_state - exact.last_state).norm() / exact.last_state.norm() < 0.25


def test_only_the_target_is_in_fp8_and_it_stays_fused(llama_folder):
    target = tiny.load(llama_folder, "float32")
    drafter = tiny.drafter("head", target)
    config = EngineConfig(kv_cache=FP8_CACHE, adaptive_draft=True)
    engine = Engine(target, drafter, config, draft_size_policy=Erratic(drafter.size, seed=0))
    dtypes = [[keys.dtype for keys, _ in store.runs] for store in engine.cache.stores]
    assert dtypes == [[FP8], [torch.float32], [torch.float32]]  # the target, the hidden states and the head
    requests = [engine.request(prompt, PARAMS) for prompt in tiny.PROMPTS]
    with tiny.fused_passes() as passes:
        list(engine.run(requests))
    assert "target" in passes
    assert texts(requests) == texts(tiny.decode(target, None, tiny.PROMPTS, PARAMS, kv_cache=FP8_CACHE))


def test_the_triton_kernels_give_the_references_text(kernel_device, tmp_path, monkeypatch):
    target = tiny.load(tiny.save_model(tmp_path, num_hidden_layers=1), "float32")
    options = {"kv_cache": FP8_CACHE, "adaptive_draft": False}
    params = SamplingParams(5, ignore_eos=True)
    with monkeypatch.context() as patch:
        patch.setattr("spec_kernels.dispatch.TRITON_DEVICES", set())
        plain = tiny.decode(target, None, tiny.PROMPTS[:1], params, **options)
    drafted = tiny.decode(target, tiny.Oracle(plain, depth=2, decoys=True), tiny.PROMPTS[:1], params, **options)
    assert texts(drafted) == texts(plain)


def test_the_same_memory_holds_twice_the_targets_pages(monkeypatch):
    monkeypatch.setattr("decode.kv_cache.cache.free_bytes", lambda device: 2 * 96_000)
    full, windowed = (KVLayer(2, 8, 8, torch.device("cpu"), window) for window in (None, 4))

    def pages(dtype, models, window_size=None):
        config = KvCacheConfig(0.5, tokens_per_block=1, dtype=dtype)
        return config.pages(models, torch.bfloat16, 10**6, window_size)

    assert (pages("auto", [[full]]), pages("fp8", [[full]])) == (1500, 3000)
    assert pages("fp8", [[full], [full]]) == 1000  # A head's entry takes twice the target's bytes.
    assert pages("fp8", [[full, windowed]], WindowSize(4, 1, 100)) == 2900


def test_a_checkpoints_scales_are_said_to_be_unused(tmp_path, caplog):
    weights = tiny.save_model(tmp_path, num_hidden_layers=1) / "model.safetensors"
    LLM(tmp_path, kv_cache_config=FP8_CACHE).shutdown()
    save_file(load_file(weights) | {"model.layers.0.self_attn.k_scale": torch.tensor(0.02)}, weights, {"format": "pt"})
    LLM(tmp_path).shutdown()
    assert "scales" not in caplog.text.replace(str(tmp_path), "")
    LLM(tmp_path, kv_cache_config=FP8_CACHE).shutdown()
    assert caplog.text.count("has scales for an FP8 KV cache, and they are not used") == 1
