"""After the warm-up, no traffic makes an engine capture a graph or compile a kernel."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from decode import KvCacheConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.drafters.model_free.ngram import NGramDrafter
from decode.engine import cuda_graphs
from decode.engine.config import EngineConfig
from decode.engine.drafter_update import update_drafter
from decode.engine.engine import Engine
from tests.support import tiny
from tests.support.engines import ErraticBudget, assert_no_page_leaks
from tests.support.tape import Tape
from tests.support.triton_variants import triton_variants


def random_params(rng):
    options = {
        "max_tokens": rng.choice([1, 2, 3, 9]),
        "seed": rng.randrange(99),
        "temperature": rng.choice([0, 0, 0.7]),
    }
    extras = {
        "top_k": rng.randint(1, 200),
        "top_p": rng.uniform(0.1, 1),
        "min_p": 0.05,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.3,
        "logit_bias": dict.fromkeys(rng.sample(range(300), rng.randint(1, 40)), 1.0),
        "stop_token_ids": rng.sample(range(300), rng.randint(1, 20)),
        "logprobs": rng.randint(0, 20),
        "min_tokens": 1,
    }
    return SamplingParams(**options, **{name: value for name, value in extras.items() if rng.random() < 0.1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("with_ngram", "dtype", "num_requests"),
    [(False, "float32", 2000), (True, "bfloat16", 300)],
    ids=["head", "head+ngram"],
)
def test_mixed_traffic_captures_and_compiles_nothing(
    with_ngram, dtype, num_requests, tmp_path, graph_device, monkeypatch
):
    if graph_device.type != "cpu":
        pytest.skip("The kernels' variants are recorded for the CPU's tensors.")
    captures = []
    monkeypatch.setitem(cuda_graphs.CAPTURES, "cpu", lambda device: lambda run: captures.append(1) or Tape.capture(run))
    target = tiny.load(tiny.save_model(tmp_path, num_hidden_layers=1), dtype)
    drafter = HeadDrafter(tiny.head(target, taps=[0, 1]), TreeShape(3, 3, 11))
    if with_ngram:
        drafter = MergedDrafter([drafter, NGramDrafter(4, 2)])
    config = EngineConfig(
        kv_cache=KvCacheConfig(max_tokens=1200, tokens_per_block=8),
        max_seq_len=60,
        max_num_tokens=128,
        adaptive_draft=True,
        overlap=True,
    )
    rng = random.Random(0)

    with triton_variants() as variants:
        engine = Engine(target, drafter, config, draft_size_policy=ErraticBudget(drafter.size, 0))
        num_captures, compiled = len(captures), set(variants)
        eager = Counter()
        for name, stage in (("target", engine.graphs.target), ("drafter", engine.graphs.drafter)):

            def counted(function, inputs, stage=stage, name=name, run=stage.run):
                eager[name] += cuda_graphs.signature(inputs) not in stage.captured
                return run(function, inputs)

            monkeypatch.setattr(stage, "run", counted)

        requests = []
        while len(requests) < num_requests or engine.busy:
            # Bursts and lulls take the batch through every size.
            for _ in range(rng.choice([1, 2, 5, 40]) if rng.random() < 0.25 and len(requests) < num_requests else 0):
                prompt = [rng.randrange(4) for _ in range(rng.choice([1, 2, 3, 5, 8, 20, 50]))]
                requests.append(engine.request(prompt, random_params(rng)))
                engine.submit(requests[-1])
            engine.step()

    assert len(captures) == num_captures and variants and not variants - compiled
    assert len(engine.graphs.captured) <= 64
    assert eager == {"target": 0, "drafter": 0} and engine.graphs.drafter.replays > num_requests / 30
    assert {request.finish_reason for request in requests} == {"length", "stop"}
    assert_no_page_leaks(engine)


@pytest.mark.parametrize("name", [None, "ngram"])
def test_without_graphs_the_first_draft_or_prediction_compiles_nothing(name, tmp_path, reference_only):
    target = tiny.load(tiny.save_model(tmp_path, num_hidden_layers=1), "float32")
    (plain,) = tiny.decode(target, None, [[5, 9, 5]], SamplingParams(9, ignore_eos=True))
    config = EngineConfig(max_batch_size=2, max_seq_len=30, max_num_tokens=16, warm_up=True)
    with triton_variants() as variants:
        engine = Engine(target, name and tiny.drafter(name, target), config)
        compiled = set(variants)
        (request,) = engine.complete([engine.request([5, 9, 5], replace(plain.params, prediction=plain.reply))])
    assert request.acceptance.accepted
    assert [variant.kernel for variant in variants - compiled] == []


def test_new_weights_get_every_graph_even_after_a_step_ran_out_of_memory(tmp_path, graph_device):
    target = tiny.load(tiny.save_model(tmp_path, num_hidden_layers=2), "float32")
    config = EngineConfig(max_batch_size=4, max_seq_len=20, max_num_tokens=8)
    engine = Engine(target, tiny.drafter("head", target), config)
    graphs = set(engine.graphs.captured)
    engine.token_budget.record_out_of_memory(num_rows=20)
    update_drafter(engine, lambda: None)
    assert set(engine.graphs.captured) == graphs
