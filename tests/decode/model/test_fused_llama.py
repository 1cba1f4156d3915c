import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from decode import KvCacheConfig
from decode.core.sampling_params import SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.linear import PackedLinear
from decode.model.loading.loader import load_target
from decode.model.single_sequence import SingleSequenceRunner
from spec_common.errors import InputError
from spec_kernels import cpu_build
from spec_kernels.inference.layers.packed_matrix import PackedMatrix
from tests.support import tiny

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 80}
TEXT = list(range(5, 295, 2))


@pytest.mark.parametrize(
    ("family", "changes", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, True),
        ("mistral", {"sliding_window": 20}, True),
        ("qwen2", {"rope_parameters": YARN}, True),
        ("qwen3", {}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, False),
    ],
)
def test_a_long_text_has_the_models_own_features(family, changes, fused, tmp_path, caplog):
    caplog.set_level(logging.INFO, "decode")
    target = tiny.load(tiny.save_model(tmp_path, family, **changes), "float32")
    assert bool(target.fused) == fused
    assert ("runs on fused layers" if fused else "runs on transformers' own layers, because its") in caplog.text
    solo, tokens = SingleSequenceRunner(target, TEXT[:-9], room=9), torch.tensor([TEXT])
    found = target.score(solo.batch, tokens[:, -9:], solo.batch.causal_metadata(9), solo.store, [0, 2, 3])
    expected = target.source.load_model()(tokens, output_hidden_states=True).hidden_states
    for tap in (0, 2, 3, 6):
        torch.testing.assert_close(found[tap], expected[tap][:, -9:], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "mtp", "dflash"])
def test_a_fused_head_drafts_as_its_own_layers_do(kind, llama_folder, monkeypatch):
    target = tiny.load(llama_folder, "float32")

    def tree():
        engine = Engine(target, HeadDrafter(tiny.head(target, kind=kind), TreeShape(3, 2, 6)))
        for prompt in tiny.PROMPTS:
            engine.submit(engine.request(prompt, SamplingParams(30)))
        for _ in range(3):
            engine.step()
        with torch.inference_mode():
            return engine.drafter.propose(tiny.next_draft_batch(engine))

    # Int8 inputs would magnify the two paths' differences in rounding.
    monkeypatch.setattr("decode.drafters.head.drafter.can_round_weights", lambda *_: False)
    fused = tree()
    monkeypatch.setattr("decode.drafters.head.compile.fuse_modules", lambda *_: None)
    own = tree()
    assert torch.equal(fused.tokens, own.tokens)
    torch.testing.assert_close(fused.cum_logprobs, own.cum_logprobs, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not cpu_build.library(), reason="no C compiler with OpenMP")
@pytest.mark.parametrize(("weights", "share"), [("bfloat16", 0.5), ("int8", 0.258)])
def test_rounded_weights_are_smaller_and_drafts_keep_their_text(weights, share, tmp_path):
    llama_folder = tiny.save_model(tmp_path, intermediate_size=128, vocab_size=320)
    whole, target = (load_target(ModelCheckpoint(llama_folder, "float32", weights=w)) for w in (None, weights))
    assert target.weight_bytes / whole.weight_bytes == pytest.approx(share, abs=0.005)
    plain, drafted = (
        [request.tokens for request in tiny.decode(target, drafter, tiny.PROMPTS, SamplingParams(12))]
        for drafter in (None, tiny.drafter("head+ngram", target))
    )
    assert plain == drafted


@pytest.mark.parametrize(("dtype", "weights", "message"), [("float64", "int8", "float32"), ("auto", "int4", "int8")])
def test_weights_that_cannot_be_had_are_refused(dtype, weights, message, llama_folder):
    with pytest.raises(InputError, match=message):
        ModelCheckpoint(llama_folder, dtype, weights=weights)


@pytest.mark.skipif(not cpu_build.library(), reason="no C compiler with OpenMP")
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tied", [False, True])
def test_loading_packed_changes_no_weight_and_keeps_no_plain_copy(stored, tied, tmp_path):
    folder = tiny.save_model(tmp_path, "qwen2", tie_word_embeddings=tied)  # Its config says float32 in every case.
    path = folder / "model.safetensors"
    tensors = {name: tensor.to(stored, copy=True) for name, tensor in load_file(path).items()}
    old_buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(tensors | old_buffer, path, {"format": "pt"})
    target = tiny.load(folder, "float32")
    tiny.decode(target, tiny.drafter("ngram", target), tiny.PROMPTS, SamplingParams(3))
    packed = [module for module in target.model.modules() if isinstance(module, PackedLinear)]
    assert len(packed) == 6 * 7 + 1 and not any("weight" in vars(module) for module in packed)
    assert target.embed.weight.dtype == (torch.bfloat16 if stored == torch.bfloat16 else torch.float32)
    for name, tensor in tensors.items():
        owner, _, attribute = name.rpartition(".")
        assert torch.equal(getattr(target.model.get_submodule(owner), attribute).float(), tensor.float())


@pytest.mark.skipif(not cpu_build.library(), reason="no C compiler with OpenMP")
def test_loading_packed_notices_a_wrong_matmul_kernel(llama_folder, monkeypatch):
    multiply = PackedMatrix.__call__
    monkeypatch.setattr(PackedMatrix, "__call__", lambda matrix, x: multiply(matrix, x).flip(-1))
    with pytest.raises(InputError, match="gives wrong results on this machine"):
        tiny.load(llama_folder, "float32")


@pytest.mark.skipif(not cpu_build.library(), reason="no C compiler with OpenMP")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_rounded_weights_warn_of_the_experts_that_they_leave_out(family, tmp_path, caplog):
    load_target(ModelCheckpoint(tiny.save_model(tmp_path, family), "float32", weights="int8"))
    assert ("does not apply to the experts" in caplog.text) == (family == "qwen3_moe")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_bfloat16_kv_cache_is_half_the_size_and_drafts_keep_its_text(family, tmp_path):
    sizes = {"head_dim": None, "num_key_value_heads": None} if family == "gpt2" else {}
    target = tiny.load(tiny.save_model(tmp_path, family, **sizes), "float32")
    config = EngineConfig(kv_cache=KvCacheConfig(dtype="bfloat16"), adaptive_draft=True)
    texts = []
    for drafter in (None, tiny.drafter("head+ngram", target)):
        engine = Engine(target, drafter, config)
        requests = [engine.request(prompt, SamplingParams(12)) for prompt in tiny.PROMPTS]
        list(engine.run(requests))
        texts.append([request.tokens for request in requests])
        assert {keys.dtype for store in engine.cache.stores for keys, _ in store.runs} == {torch.bfloat16}
    assert texts[0] == texts[1]


def test_a_bfloat16_kv_cache_is_refused_where_no_kernel_reads_it(llama):
    with pytest.raises(InputError, match="needs a model in bfloat16, or in float32 on a CPU"):
        Engine(llama, config=EngineConfig(kv_cache=KvCacheConfig(dtype="bfloat16")))
