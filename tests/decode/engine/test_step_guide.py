"""Grammars and predictions edit a step's drafts, in any kind of engine, and never change the text."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from scipy.stats import chi2_contingency

from decode import GuidedDecodingParams, KvCacheConfig, RejectionSampling, SamplingParams, TypicalAcceptance
from decode.core.plain_data import signature
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from tests.support import hybrids, schemas, tiny
from tests.support.engines import Erratic, ErraticBudget, assert_no_page_leaks

SCHEMAS = schemas.varied_schemas(24)[-6:]
DIGITS = GuidedDecodingParams(regex="[0-9]{20}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return schemas.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def target(folder):
    return tiny.load(folder)


def run(target, drafter, prompts, params, policy=None, **options):
    config = EngineConfig(**{"max_seq_len": 128, "adaptive_draft": bool(policy)} | options)
    engine = Engine(target, drafter, config, draft_size_policy=policy and policy(drafter.size, 0))
    requests = list(map(engine.request, prompts, params))
    list(engine.run(requests))
    assert_no_page_leaks(engine)
    return engine, requests


def edited(tokens, seed):
    """Returns the tokens with one replaced, a few removed and a few inserted."""
    rng = random.Random(seed)
    tokens = list(tokens)
    for num_removed, num_inserted in ((1, 1), (3, 0), (0, 3)):
        place = rng.randrange(len(tokens) + 1)
        tokens[place : place + num_removed] = rng.choices(range(2, 250), k=num_inserted)
    return tokens


def mixed_requests(target):
    """Returns prompts, their parameters and plain decoding's replies. Some have a grammar, a prediction, or both."""
    constraints = [None, *(GuidedDecodingParams(json=schema) for schema in SCHEMAS), None, None]
    options = [{}, {"temperature": 0.8, "top_p": 0.9}, {"frequency_penalty": 0.5, "logprobs": 1}]
    params = [
        SamplingParams(30 + index, seed=index, guided_decoding=constraint, **options[index % 3])
        for index, constraint in enumerate(constraints)
    ]
    prompts = (tiny.PROMPTS * 2)[: len(params)]
    _, plain = run(target, None, prompts, params, cuda_graphs=None)
    for index in (2, 3, 7):
        params[index] = replace(params[index], prediction=edited(plain[index].reply, index))
    return prompts, params, [request.reply for request in plain]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("name", "policy"),
    [(None, None), ("head", None), ("head", Erratic), ("head", ErraticBudget), ("ngram", ErraticBudget)],
)
def test_a_mixed_batch_in_a_small_cache_gives_plain_text(target, name, policy, overlap):
    prompts, params, expected = mixed_requests(target)
    cache = KvCacheConfig(max_tokens=200, tokens_per_block=4)
    drafter = name and tiny.drafter(name, target)
    engine, found = run(target, drafter, prompts, params, policy, overlap=overlap, kv_cache=cache, max_num_tokens=40)
    assert [request.reply for request in found] == expected
    assert engine.scheduler.preemptions


@pytest.mark.parametrize(("name", "policy"), [("head", None), ("head", ErraticBudget), (None, None)])
def test_every_pass_stays_on_a_graph(folder, graph_device, name, policy):
    target = tiny.load(folder)
    prompts, params, expected = mixed_requests(target)
    if name is None:  # Without a drafter, the graphs have no mask for a prediction's nodes.
        params = [replace(own, prediction=None) for own in params]
    drafter = name and tiny.drafter(name, target)
    config = EngineConfig(
        max_seq_len=96, max_batch_size=3, max_num_tokens=16, adaptive_draft=bool(policy), overlap=True
    )
    engine = Engine(target, drafter, config, draft_size_policy=policy and policy(drafter.size, 0))
    step = engine.runner.step
    plans = []
    engine.runner.step = lambda plan, *guide: plans.append(plan) or step(plan, *guide)
    replays = engine.graphs.target.replays, engine.graphs.drafter.replays
    requests = list(map(engine.request, prompts, params))
    list(engine.run(requests))
    assert [request.reply for request in requests] == expected
    assert engine.graphs.target.replays - replays[0] == len(plans)
    assert engine.graphs.drafter.replays - replays[1] == sum(plan.propose is not None for plan in plans)
    assert "decode.grammar" not in repr(list(map(signature, plans)))


@pytest.mark.parametrize("name", [None, "ngram"])
def test_added_nodes_fit_the_records_of_recurrent_layers(target, tmp_path, name):
    hybrids.save(tmp_path, "qwen3_5_text")
    target.source.tokenizer.save_pretrained(tmp_path)
    hybrid = tiny.load(tmp_path)
    prompts, params, expected = mixed_requests(hybrid)
    _, found = run(hybrid, name and tiny.drafter(name, hybrid), prompts, params, max_batch_size=3, max_num_tokens=16)
    assert [request.reply for request in found] == expected


def test_forbidden_nodes_get_no_row(target):
    digits = set(target.source.tokenizer.convert_tokens_to_ids([*"0123456789", "10"]))
    drafter = tiny.RandomDrafter(nodes=60)
    verified = []
    drafter.on_target_logits = lambda batch, nodes, logits: verified.append(nodes.packing.pack(nodes.tree.tokens))
    run(target, drafter, tiny.PROMPTS, [SamplingParams(30, guided_decoding=DIGITS)] * len(tiny.PROMPTS))
    assert set().union(*(tokens.tolist() for tokens in verified)) <= digits
    assert max(map(len, verified)) > len(tiny.PROMPTS)


def test_forced_tokens_are_drafted_in_one_step_and_only_with_a_drafter(target):
    params = [SamplingParams(40, guided_decoding=GuidedDecodingParams(choice=["The name is fixed."]))]
    _, (plain,) = run(target, None, [[5]], params)
    _, (drafted,) = run(target, tiny.drafter("ngram", target), [[5]], params)
    assert plain.text == drafted.text == "The name is fixed."
    assert plain.acceptance.length == 1
    assert drafted.acceptance.steps == {len(plain.reply) - 1: 1}


def test_forced_characters_may_be_spelled_in_another_way(target):
    """After `x`, the grammar forces `a`. The draft has that token, and the target prefers `ab`."""
    joined = target.source.tokenizer.convert_tokens_to_ids("ab")
    params = [SamplingParams(guided_decoding=GuidedDecodingParams(regex="xa[b-d]"), logit_bias={joined: 100})]
    _, (request,) = run(target, tiny.drafter("ngram", target), [[5]], params)
    assert request.acceptance.drafted and request.reply[1] == joined


def test_rejection_sampling_keeps_the_constrained_distribution(target):
    options = {"guided_decoding": GuidedDecodingParams(regex="x[ -~]+"), "temperature": 0.6}
    options["logit_bias"] = {target.source.tokenizer.convert_tokens_to_ids("z"): 4}
    params = [SamplingParams(3, seed=seed, **options) for seed in range(300)]
    drafter = tiny.drafter(target.source.name, target)  # It samples the same logits, without grammar or bias.
    counts = []
    for engine in ({"drafter": None}, {"drafter": drafter, "verifier": RejectionSampling()}):
        _, requests = run(target, prompts=[[5, 9]] * len(params), params=params, **engine)
        counts.append(Counter(request.reply[1] for request in requests))
    common = [token for token, count in (counts[0] + counts[1]).items() if count >= 12]
    assert len(common) > 1 and tiny.acceptance(requests).accepted > 5
    assert chi2_contingency([[count[token] for token in common] for count in counts]).pvalue > 0.001


def test_only_an_edited_draft_loses_its_probabilities(target):
    sums = []

    class Watched(RejectionSampling):
        def accept(self, batch, nodes, logits):
            if nodes.tree.draft_probs is not None and len(batch.rows) == 2:
                sums.append(nodes.tree.draft_probs[:, 0].sum(dim=1).tolist())
            return super().accept(batch, nodes, logits)

    free = SamplingParams(12, temperature=1, seed=0, ignore_eos=True)
    constrained = SamplingParams(12, temperature=1, seed=0, guided_decoding=DIGITS)
    run(target, tiny.drafter(target.source.name, target), [[5], [9]], [free, constrained], verifier=Watched())
    assert sums and all(pair == pytest.approx([1, 0]) for pair in sums)


def test_a_lossy_verifier_stays_within_the_grammar(target):
    params = [SamplingParams(30, temperature=5, seed=seed, guided_decoding=DIGITS) for seed in range(4)]
    _, requests = run(target, tiny.RandomDrafter(60), [[5]] * 4, params, verifier=TypicalAcceptance())
    assert all(request.text.isdigit() and len(request.text) == 20 for request in requests)


@pytest.mark.parametrize("name", [None, "head"])
def test_a_prediction_of_any_length_realigns_after_edits(target, name):
    params = SamplingParams(280, temperature=1, seed=1, ignore_eos=True)
    _, (plain,) = run(target, None, [[5]], [params], max_seq_len=300)
    prediction = edited(plain.reply, seed=0) + [7] * 5000
    drafter = name and tiny.drafter(name, target)
    _, (found,) = run(target, drafter, [[5]], [replace(params, prediction=prediction)], max_seq_len=300)
    assert found.reply == plain.reply
    assert found.acceptance.length > 8


def test_a_prediction_may_be_text(target):
    params = SamplingParams(30, guided_decoding=GuidedDecodingParams(regex="[f-h]{20}"))
    _, (plain,) = run(target, None, [[5]], [params])
    _, (found,) = run(target, None, [[5]], [replace(params, prediction=plain.text + "\ud800")])
    assert found.text == plain.text and found.acceptance.length > 8


def test_a_draft_limit_of_zero_holds_for_predictions(target):
    params = SamplingParams(20, ignore_eos=True)
    _, (plain,) = run(target, None, [[5]], [params])
    params = replace(params, prediction=plain.reply)
    _, (found,) = run(target, tiny.drafter("ngram", target), [[5]], [params], draft_limit=lambda batch_size: 0)
    assert found.reply == plain.reply and not found.acceptance.drafted
