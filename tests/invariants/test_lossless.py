"""Speculation never changes the text."""

from collections import Counter

import pytest
import torch
from scipy import stats

from decode import KvCacheConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.drafters.model_free.ngram import NGramDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from tests.support import tiny
from tests.support.reference import SMALL_PAGES, hf_generate

GREEDY = SamplingParams(max_tokens=21, ignore_eos=True)
DRAFTERS = {
    "plain": lambda target, known: None,
    "random tree": lambda target, known: tiny.RandomDrafter(),
    "oracle chain": lambda target, known: tiny.Oracle(known),
    "oracle tree": lambda target, known: tiny.Oracle(known, depth=10, decoys=True),
    "head chain": lambda target, known: HeadDrafter(tiny.head(target), TreeShape(3, 1, 3)),
    "head tree": lambda target, known: HeadDrafter(tiny.head(target), TreeShape(4, 3, 7)),
    "ngram": lambda target, known: NGramDrafter(5, 3),
    "merged": lambda target, known: MergedDrafter(
        [HeadDrafter(tiny.head(target), TreeShape(2, 4, 12)), NGramDrafter(3, 2), tiny.Oracle(known)]
    ),
}


@pytest.fixture(scope="module", params=["llama", "mistral with a window of 8"])
def known(request, llama, tmp_path_factory):
    target = llama
    if request.param != "llama":
        target = tiny.load(tiny.save_model(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=8))
    return target, tiny.decode(target, None, tiny.PROMPTS, GREEDY), hf_generate(target, tiny.PROMPTS, 21)


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("name", DRAFTERS)
def test_greedy_text_equals_generate(name, batch, known):
    target, plain, expected = known
    drafter = DRAFTERS[name](target, plain)
    found = tiny.decode(target, drafter, tiny.PROMPTS, GREEDY, max_batch_size=batch, kv_cache=SMALL_PAGES)
    assert [request.tokens for request in found] == expected
    if lengths := {"plain": 1, "oracle chain": 5, "oracle tree": 10}.get(name):
        assert tiny.acceptance(found).length == lengths


@pytest.mark.parametrize("name", DRAFTERS)
def test_one_seed_gives_one_text_in_any_batch(name, llama):
    options = [{"temperature": 1.5}, {"top_k": 5}, {}, {"top_p": 0.6}, {"temperature": 0.5, "top_k": 9, "top_p": 0.9}]
    params = [SamplingParams(16, seed=2**40 + n, ignore_eos=True, **o) for n, o in enumerate(options)]
    alone = tiny.decode(llama, None, tiny.PROMPTS, params, max_batch_size=1)
    together = tiny.decode(llama, DRAFTERS[name](llama, alone), tiny.PROMPTS, params, max_batch_size=3)
    assert [request.tokens for request in together] == [request.tokens for request in alone]


def test_sampled_pairs_follow_the_exact_probabilities(tmp_path):
    target = tiny.load(tiny.save_model(tmp_path, num_hidden_layers=1, hidden_size=16, head_dim=4))
    model, prompt, count = target.source.load_model(), [5, 9], 20_000

    def allowed(tokens):
        """Applies temperature 0.8, top-k 6, then top-p 0.8."""
        top = (model(torch.tensor([tokens])).logits[0, -1] / 0.8).topk(6)
        probs = top.values.softmax(0)
        kept = probs.cumsum(0) - probs < 0.8
        return zip(top.indices[kept].tolist(), (probs[kept] / probs[kept].sum()).tolist(), strict=True)

    # The first token comes from the prefill. A draft could bias only the pair after it.
    exact = {
        (a, b, c): p * q * r
        for a, p in allowed(prompt)
        for b, q in allowed([*prompt, a])
        for c, r in allowed([*prompt, a, b])
    }

    class LikeliestPair(tiny.Drafter):
        size = num_lookahead_slots = 2
        best = {a: b for a, b, _ in sorted(exact, key=exact.get)}  # noqa: RUF012

        def propose(self, batch):
            tokens = torch.tensor([[root, self.best.get(root, 0)] for root in batch.last_token_ids.tolist()])
            return tiny.Tree.chain(tokens, torch.zeros(tokens.shape))

    params = [SamplingParams(3, 0.8, 6, 0.8, seed=seed, ignore_eos=True) for seed in range(count)]
    done = tiny.decode(target, LikeliestPair(), [prompt] * count, params, max_batch_size=500, max_seq_len=8)
    seen = Counter(tuple(request.reply) for request in done)
    assert set(seen) <= set(exact)
    assert tiny.acceptance(done).steps[2] > count / 10
    assert stats.chisquare([seen[key] for key in exact], [p * count for p in exact.values()]).pvalue > 1e-3


def test_a_long_prompt_gives_the_same_result_with_chunked_prefill(llama):
    def run(chunk):
        engine = Engine(
            llama,
            HeadDrafter(tiny.head(llama), TreeShape(2, 2, 3)),
            EngineConfig(max_batch_size=5, max_num_tokens=chunk),
        )
        requests = [engine.request(prompt, GREEDY) for prompt in tiny.PROMPTS]
        list(engine.run(requests))
        return [request.tokens for request in requests], engine.drafter.states

    (tokens, states), (expected_tokens, expected_states) = run(7), run(1000)
    assert tokens == expected_tokens
    torch.testing.assert_close(states, expected_states)


def test_requests_queue_for_a_small_cache_and_give_every_page_back(llama):
    plain = tiny.decode(llama, None, tiny.PROMPTS, GREEDY)
    engine = Engine(
        llama, tiny.Oracle(plain, decoys=True), EngineConfig(kv_cache=KvCacheConfig(max_tokens=80, tokens_per_block=4))
    )
    abandoned = engine.run(engine.request(prompt, GREEDY) for prompt in tiny.PROMPTS)
    next(abandoned)
    abandoned.close()
    done = engine.complete(engine.request(prompt, GREEDY) for prompt in tiny.PROMPTS)
    assert sorted(request.tokens for request in done) == sorted(request.tokens for request in plain)
    assert sorted([*engine.cache.pool.empty, *engine.cache.pool.idle]) == list(range(1, 21))


def test_a_head_of_nans_is_only_slow(llama):
    head = tiny.head(llama)
    head.fc.weight.data[:] = torch.nan
    found = tiny.decode(llama, HeadDrafter(head, TreeShape(3, 3, 6)), tiny.PROMPTS, GREEDY)
    assert [r.tokens for r in found] == [r.tokens for r in tiny.decode(llama, None, tiny.PROMPTS, GREEDY)]


@pytest.mark.gpu
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_whole_engine_decodes_on_the_triton_kernels(temperature, tmp_path, request, monkeypatch):
    folder = tiny.save_model(tmp_path, "gemma2", num_hidden_layers=2, sliding_window=8, attn_logit_softcapping=2.0)
    prompts, params = tiny.PROMPTS[::3], SamplingParams(10, temperature, seed=3, ignore_eos=True)
    on_reference = tiny.decode(tiny.load(folder, "float32"), None, prompts, params)

    request.getfixturevalue("kernel_device")
    launched = set()
    launch = pytest.importorskip("triton").runtime.KernelInterface.__getitem__
    spy = lambda kernel, grid: launched.add(kernel.fn.__name__) or launch(kernel, grid)  # noqa: E731
    monkeypatch.setattr("triton.runtime.KernelInterface.__getitem__", spy)
    target = tiny.load(folder, "float32")
    head = HeadDrafter(tiny.head(target, taps=[0, 1, 2]), TreeShape(2, 2, 4))
    on_kernels = tiny.decode(target, MergedDrafter([head, tiny.Oracle(on_reference, decoys=True)]), prompts, params)

    assert [r.tokens for r in on_kernels] == [r.tokens for r in on_reference]
    assert tiny.acceptance(on_kernels).length > 2
    assert launched >= {"attend_split", "find_path", "pack_batch", "move_entries", *["best_of_block"] * temperature}
