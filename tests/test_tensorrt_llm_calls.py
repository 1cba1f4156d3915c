"""The calls of TensorRT-LLM's three examples of speculative decoding work on tiny checkpoints in the real layouts."""

import pytest
import torch

from decode import LLM, SamplingParams
from decode.llmapi import Eagle3DecodingConfig, KvCacheConfig, MTPDecodingConfig, NGramDecodingConfig
from tests.support import deepseek, exports, quantised

QUESTION = "Which river runs through Rome?"
TEN_TOKENS = SamplingParams(max_tokens=10)
R1_VOCAB_SIZE = 129280  # The default tokens that begin and end thinking are among its last.


def save_r1_fp4(folder):
    """As in NVIDIA's DeepSeek-R1-FP4, the MLPs and experts are in NVFP4, and attention and the MTP module are not."""
    module = {name: tensor.bfloat16() for name, tensor in deepseek.module_tensors().items()}
    for copy in ("embed_tokens", "shared_head.head"):
        del module[f"{deepseek.PREFIX}{copy}.weight"]
    deepseek.save(folder, module, vocab_size=R1_VOCAB_SIZE)
    return quantised.as_modelopt(folder, "NVFP4", skip=["self_attn", deepseek.PREFIX[:-1]])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


def reply(llm):
    return llm.generate(QUESTION, TEN_TOKENS).outputs[0]


def test_eagle3_with_a_head_in_its_authors_layout(target, tmp_path):
    exports.export(tmp_path, target, "eagle", "eagle3", as_published=True)
    eagle3 = Eagle3DecodingConfig(max_draft_len=3, speculative_model=str(tmp_path), eagle3_one_model=True)
    cache = KvCacheConfig(free_gpu_memory_fraction=0.8)
    llm = LLM(model=target.source.name, speculative_config=eagle3, kv_cache_config=cache)
    assert reply(llm) == reply(LLM(target.source.name))


def test_ngrams(target):
    pool = dict.fromkeys(("is_keep_all", "is_use_oldest", "is_public_pool"), True)
    ngrams = NGramDecodingConfig(max_draft_len=3, max_matching_ngram_size=3, **pool)
    llm = LLM(model=target.source.name, speculative_config=ngrams, disable_overlap_scheduler=True)
    assert reply(llm) == reply(LLM(target.source.name))


def test_mtp_with_relaxed_acceptance_on_an_nvfp4_deepseek(tmp_path):
    twin = save_r1_fp4(tmp_path / "r1")
    relaxed = {"use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 10, "relaxed_delta": 0.01}
    mtp = MTPDecodingConfig(num_nextn_predict_layers=1, **relaxed)
    llm = LLM(model=str(tmp_path / "r1"), speculative_config=mtp)
    stored = deepseek.module_tensors()[f"{deepseek.PREFIX}enorm.weight"].bfloat16()
    assert torch.equal(llm.engine_thread.engine.drafter.head.enorm.weight, stored.float())
    assert reply(llm) == reply(LLM(twin))  # This reply does not think, so every draft is verified strictly.
