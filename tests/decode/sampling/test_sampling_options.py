"""Every option holds at every node of a tree, on that node's own path, whatever else is in the batch."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import generation

from decode import InputError, KvCacheConfig, SamplingParams
from decode.core.packing import Packing
from decode.core.request import Request
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.sampling.logits_processors import RepetitionPenalties, ScoredNodes
from spec_kernels import gumbel_noise
from tests.support import tiny
from tests.support.sampling_options import PARAMS, PROMPTS


def reference_decode(model, prompt, params):
    """Returns the reply and each token's logprobs, computed with transformers' processors where it has them."""
    reply, logprobs, temperature = [], [], params.effective_temperature
    processors = [
        generation.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_tokens or 0, tiny.EOS),
        generation.TemperatureLogitsWarper(temperature or 1.0),
        generation.TopKLogitsWarper(params.top_k or tiny.VOCAB_SIZE),
        generation.MinPLogitsWarper(params.min_p or 0),
    ]
    while len(reply) < params.max_tokens and tiny.EOS not in reply:
        ids = torch.tensor([prompt + reply])
        logits = model(ids).logits[:, -1].detach()
        logprobs.append(logits[0].log_softmax(0))
        for token, bias in (params.logit_bias or {}).items():
            logits[0, token] += bias
        logits = generation.RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)(ids, logits)
        for token, count in Counter(reply).items():
            logits[0, token] -= (params.presence_penalty or 0) + count * (params.frequency_penalty or 0)
        logits = generation.LogitsProcessorList(processors)(ids, logits)
        noise = gumbel_noise(torch.tensor([params.seed]), torch.tensor([ids.shape[1]]), torch.arange(tiny.VOCAB_SIZE))
        reply.append(int((logits + noise * bool(temperature)).argmax()))
    return reply, logprobs


@pytest.fixture(scope="module")
def expected(llama):
    model = llama.source.load_model(attn_implementation="eager")
    return [reference_decode(model, prompt, params) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize("case", ["alone", "oracle tree", "head, overlapped", "pre-empted"])
def test_options_equal_a_reference_implementation(case, llama, expected):
    if case == "alone":
        drafter, options = None, {"max_batch_size": 1, "overlap": True}
    elif case == "head, overlapped":
        drafter, options = HeadDrafter(tiny.head(llama), TreeShape(3, 2, 6)), {"overlap": True, "max_num_tokens": 16}
    else:
        drafter = tiny.Oracle(tiny.decode(llama, None, PROMPTS, PARAMS), depth=5, decoys=True)
        options = {"kv_cache": KvCacheConfig(max_tokens=88, tokens_per_block=4)} if case == "pre-empted" else {}
    found = tiny.decode(llama, drafter, PROMPTS, PARAMS, **options)
    assert [request.reply for request in found] == [reply for reply, _ in expected]
    assert case != "oracle tree" or tiny.acceptance(found).length > 4

    for request, (reply, logprobs) in zip(found, expected, strict=True):
        top = request.params.logprobs
        assert len(request.logprobs) == (0 if top is None else len(reply))
        for token, entries, exact in zip(reply, request.logprobs, logprobs, strict=False):
            assert set(entries) == {token, *exact.topk(top).indices.tolist()}
            for other, entry in entries.items():
                assert entry.logprob == pytest.approx(exact[other].item(), abs=1e-5)
                assert entry.rank == 1 + (exact > exact[other]).sum()


def test_an_encoders_text_is_not_penalized():
    request = Request([1, 2, 3], SamplingParams(repetition_penalty=2), None, set(), 99)
    request.encoder_len = 2
    nodes = ScoredNodes(tiny.Tree.root(torch.tensor([3])), Packing.dense(1, 1, torch.device("cpu")), torch.tensor([2]))
    logits = torch.ones(1, 4)
    RepetitionPenalties.of([request]).apply(logits, nodes)
    assert logits.tolist() == [[1, 1, 1, 0.5]]


def test_only_real_penalties_count_tokens():
    assert [params.penalizes for params in PARAMS] == [False] + [True] * 4 + [False] * 4
    assert not SamplingParams(repetition_penalty=1, presence_penalty=0).penalizes


def test_extreme_values_spoil_nothing_for_the_batch(llama):
    extremes = [
        {"max_tokens": 10**30, "min_tokens": 10**30, "top_k": 10**30, "seed": -(10**30), "pad_id": 10**30},
        {"temperature": 1000, "repetition_penalty": 100, "logit_bias": {np.int64(299): np.float32(-100)}},
        {"min_tokens": 3, "ignore_eos": True, "stop": "\ud800", "stop_token_ids": np.arange(0)},
        {"temperature": 1e-300, "min_p": 1e-300},
        {"top_p": 1e-300},
        {"min_p": 1},
        {},
    ]
    params = [replace(SamplingParams(6), **options) for options in extremes]
    found = tiny.decode(llama, tiny.RandomDrafter(), [[5, 9]] * len(params), params, max_seq_len=8)
    assert all(request.finish_reason for request in found)
    assert all(request.reply == found[-1].reply for request in found[3:])


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [None, 1.5, "3", True, -(10**5000)],
        "temperature": [float("inf"), 10**400, "hot"],
        "top_k": [-1, 2.5],
        "min_p": [1.1, float("nan")],
        "seed": [0.5],
        "n": [0, None, 10**9],
        "logprobs": [-1, 21, True],
        "min_tokens": [-1, 33],
        "end_id": [-1, 300],
        "repetition_penalty": [0, float("nan")],
        "presence_penalty": [2.5],
        "frequency_penalty": [-3],
        "ignore_eos": ["no"],
        "stop": [5, [5], b"x", [["x"]]],
        "stop_token_ids": [5, [-1], [10**30], ["a"], [1] * 257],
        "logit_bias": [[1], {"1": 1}, {300: 1}, {1: 101}, {1: float("nan")}],
        "draft_tokens": ["ab", [1.0], [300]],
        "draft_logits": [
            *("x", [[1], [1, 2]], torch.zeros(300), torch.zeros(2, 300), torch.zeros(1, 299)),
            *(torch.full((1, 300), value) for value in (torch.nan, torch.inf, -torch.inf)),
        ],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_refused_by_name(name, values):
    for value in values:
        with pytest.raises(InputError, match=name):
            SamplingParams(**{"draft_tokens": [7], name: value}).check(300)
