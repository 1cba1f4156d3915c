"""A prompt's logprobs equal those of transformers, however the prompt is chunked, cached or preempted."""

import pytest
import torch

from decode import LLM, InputError, KvCacheConfig, SamplingParams
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.engine.runner import prompt_logprobs
from tests.support import tiny, tiny_t5


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.load(tiny.save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2))


def assert_equal_to_transformers(target, tokens, found, num_top):
    """`tokens` are the prompt and the reply's first token."""
    logprobs = target.source.load_model()(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    for row, token, entries in zip(logprobs, tokens[1:], found, strict=True):
        assert set(entries) == {token, *row.topk(num_top).indices.tolist()}
        for other, entry in entries.items():
            assert entry.logprob == pytest.approx(row[other].item(), abs=1e-5)
            assert entry.rank == 1 + (row > row[other]).sum()


@pytest.mark.parametrize(("name", "overlap"), [(None, False), ("head", True), ("external", False)])
def test_they_equal_those_of_transformers(target, name, overlap, monkeypatch):
    monkeypatch.setattr(prompt_logprobs, "ROWS_AT_ONCE", 5)
    cache = KvCacheConfig(max_tokens=88, tokens_per_block=4)
    config = EngineConfig(kv_cache=cache, max_num_tokens=12, overlap=overlap)
    engine = Engine(target, name and tiny.drafter(name, target), config)
    draft = [3, 4] if name == "external" else None
    wanted = [None, 2, 0, 3, None, 1, 1, 2, None, 0]  # Each prompt comes twice, so it may be in the prefix cache.
    params = [SamplingParams(24, ignore_eos=True, prompt_logprobs=top, draft_tokens=draft) for top in wanted]
    requests = list(map(engine.request, tiny.PROMPTS * 2, params))
    list(engine.run(requests))
    assert engine.scheduler.preemptions
    for request, num_top in zip(requests, wanted, strict=True):
        if num_top is None:
            assert not request.prompt_logprobs
        else:
            tokens = request.tokens[: request.prompt_length + 1]
            assert_equal_to_transformers(target, tokens, request.prompt_logprobs, num_top)


def test_each_reply_of_an_llm_has_them(target):
    with LLM(target.source.name, dtype="float64") as llm:
        result = llm.generate(tiny.PROMPTS[2], SamplingParams(1, temperature=1, seed=0, n=2, prompt_logprobs=1))
    for output in result.outputs:
        assert_equal_to_transformers(target, tiny.PROMPTS[2] + output.token_ids, output.prompt_logprobs, 1)


def test_an_encoder_refuses_them(tmp_path):
    engine = Engine(tiny.load(tiny_t5.save_model(tmp_path)))
    with pytest.raises(InputError, match="Remove prompt_logprobs"):
        engine.request([5, 9], SamplingParams(prompt_logprobs=0))
