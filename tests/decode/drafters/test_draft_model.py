"""A smaller model, or the target less some layers, drafts a chain."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from scipy import stats

from decode import LLM, InputError, KvCacheConfig, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.lm.draft_model import DraftModelDrafter, DraftTargetDecodingConfig
from decode.drafters.lm.layer_skip import SelfSpeculativeDecodingConfig, SelfSpeculativeDrafter
from decode.drafters.merged import MergedDrafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.verify.base import Verifier
from decode.verify.rejection import RejectionSampling
from tests.support import tiny, tiny_t5
from tests.support.guards import NoCopies, NoValueDependence
from tests.support.reference import SMALL_PAGES, hf_generate

GREEDY = SamplingParams(14, ignore_eos=True)
OPTIONS = [{"temperature": 1.5}, {"top_k": 5}, {}, {"top_p": 0.6}, {"temperature": 0.5, "top_k": 9, "top_p": 0.9}]
SAMPLED = [SamplingParams(14, seed=n, ignore_eos=True, **options) for n, options in enumerate(OPTIONS)]
LAYERS = {"num_hidden_layers": 3}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    folders = {
        "llama": tiny.save_model(folder("llama"), sharpness=3, **LAYERS),
        "t5": tiny_t5.save_model(folder("t5")),
        "flan": tiny_t5.save_model(folder("flan"), flan=True),
    }
    return {name: tiny.load(path) for name, path in folders.items()}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("small"), seed=1, num_hidden_layers=1, hidden_size=32)


def texts(requests):
    return [request.tokens for request in requests]


def own_copy(target, depth=3, threshold=0):
    return DraftModelDrafter(target.source.name, depth, threshold)


def own_layers(target, depth=3, threshold=0):
    return SelfSpeculativeDrafter([], depth, threshold)


class Strict(Verifier):
    """Fails on any step that rejects a chain of `depth` or fewer, unless the reply has to end there."""

    def __init__(self, depth=3):
        self.depth, self.drafts = depth, 0

    def accept(self, batch, nodes, logits):
        verified = super().accept(batch, nodes, logits)
        num_nodes = nodes.tree.valid.sum(1).clamp(max=self.depth + 1)
        assert (verified.lengths >= torch.minimum(batch.remaining_tokens, num_nodes)).all()
        self.drafts += nodes.tree.size > 1
        return verified


@contextmanager
def passes_of(model):
    widths = []
    with model.embed.register_forward_hook(lambda _, args, out: widths.append(args[0].shape[1])):
        yield widths


@pytest.mark.parametrize("family", ["llama", "t5", "flan"])
def test_greedy_text_equals_generate(family, targets, small, tmp_path):
    target, spec = targets[family], targets[family].source.spec
    expected = (hf_generate if family == "llama" else tiny_t5.hf_generate)(target, tiny.PROMPTS[1:4], 14)
    assert len({token for text in expected for token in text[-14:]}) > 8  # varied enough to show a fault
    draft = small if family == "llama" else tiny_t5.save_model(tmp_path, seed=1, num_decoder_layers=1, num_heads=2)
    drafters = [
        None,
        DraftTargetDecodingConfig(speculative_model=draft, max_draft_len=2, confidence_threshold=0).build(spec),
        SelfSpeculativeDecodingConfig().build(spec),
        SelfSpeculativeDecodingConfig(skip_layers=[0], exit_layer=2, max_draft_len=2).build(spec),
    ]
    if family == "llama":
        drafters.append(
            MergedDrafter([*drafters[1:3], HeadDrafter(tiny.head(target, taps=[0, 1, 2]), TreeShape(3, 2, 7))])
        )
    for drafter in drafters:
        found = tiny.decode(target, drafter, tiny.PROMPTS[1:4], GREEDY, kv_cache=SMALL_PAGES)
        assert texts(found) == expected


def resting_now_and_then():
    limits = iter([3, 0, 0, 0, 1, 3, 0] * 99)
    return lambda batch_size: next(limits)


TIGHT = KvCacheConfig(max_tokens=80, tokens_per_block=4)
CASES = {
    "short chunks": lambda: {"kv_cache": SMALL_PAGES, "max_num_tokens": 8, "max_batch_size": 3},
    "pre-emption and overlap": lambda: {"kv_cache": TIGHT, "overlap": True},
    "pauses as well": lambda: {"kv_cache": TIGHT, "overlap": True, "draft_limit": resting_now_and_then()},
}


@pytest.fixture(scope="module")
def sampled(targets):
    return {name: tiny.decode(targets[name], None, tiny.PROMPTS, SAMPLED) for name in ("llama", "flan")}


@pytest.mark.parametrize(("twin", "case"), [*((own_copy, case) for case in CASES), (own_layers, "pauses as well")])
@pytest.mark.parametrize("family", ["llama", "flan"])
def test_a_drafter_equal_to_the_target_has_every_draft_accepted(twin, family, case, targets, sampled):
    target, verifier = targets[family], Strict()
    engine = Engine(target, twin(target), EngineConfig(verifier=verifier, **CASES[case]()))
    requests = list(map(engine.request, tiny.PROMPTS, SAMPLED))
    list(engine.run(requests))
    assert texts(requests) == texts(sampled[family]) and verifier.drafts > 4
    assert case == "short chunks" or engine.scheduler.preemptions


@pytest.mark.parametrize("pauses", [False, True])
def test_shared_pages_hold_all_of_the_draft_models_entries(pauses, targets):
    target, limit = targets["llama"], resting_now_and_then() if pauses else None
    engine = Engine(target, own_copy(target), EngineConfig(kv_cache=SMALL_PAGES, verifier=Strict(), draft_limit=limit))
    text = [5, 9, 77, 3]
    # Each turn goes on from the last one's reply, which ends at every offset in a page.
    for tokens in (5, 8, 7, 6, 9):
        (request,) = engine.complete([engine.request(text, SamplingParams(tokens, ignore_eos=True))])
        assert request.num_cached_tokens >= len(text) - 5
        text = [*request.tokens, 11]


@pytest.mark.parametrize("family", ["llama", "flan"])
def test_the_draft_model_follows_a_longer_path_that_another_drafter_proposed(family, targets, sampled):
    class EveryOtherStep(tiny.Oracle):
        def propose(self, batch):
            self.resting = not getattr(self, "resting", True)
            return tiny.Tree.root(batch.last_token_ids) if self.resting else super().propose(batch)

    target = targets[family]
    drafter = MergedDrafter([own_copy(target, 2), EveryOtherStep(sampled[family], depth=5)])
    options = {"kv_cache": KvCacheConfig(tokens_per_block=1), "verifier": Strict(2)}
    found = tiny.decode(target, drafter, tiny.PROMPTS, SAMPLED, **options)
    assert texts(found) == texts(sampled[family]) and tiny.acceptance(found).steps[6]


@pytest.mark.parametrize("twin", [own_copy, own_layers])
def test_a_draft_token_costs_one_pass(twin, targets):
    engine = Engine(targets["llama"], twin(targets["llama"], depth=5))
    run = engine.run([engine.request([5, 9], SamplingParams(40, ignore_eos=True))])
    next(run)
    for size in (6, 3, 2):
        with passes_of(engine.drafter.model) as widths:
            engine.runner.step(tiny.next_plan(engine, size))
        assert len(widths) - (twin is own_layers) == size - 1  # less the pass that verifies


@pytest.mark.parametrize("stops_early", [True, False], ids=["on a CPU", "as on a GPU"])
def test_the_draft_is_as_long_as_the_model_is_sure(stops_early, tmp_path):
    def passes_and_drafts(sharpness):
        target = tiny.load(tiny.save_model(tmp_path / str(sharpness), sharpness=sharpness, num_hidden_layers=1))
        engine = Engine(target, own_copy(target, 5, 0.3), EngineConfig(overlap=True))
        engine.drafter.stops_early = stops_early
        with passes_of(engine.drafter.model) as widths:
            (request,) = engine.complete([engine.request([5, 9], SamplingParams(61, ignore_eos=True))])
        return len(widths) / request.acceptance.drafts, request.acceptance.drafted / request.acceptance.drafts

    passes, drafted = passes_and_drafts(0.1)
    assert drafted == 1 and (passes < 1.1 or not stops_early)
    assert passes_and_drafts(100)[1] > 4.5


def test_proposals_are_the_distributions_that_the_chain_was_sampled_from(targets, small):
    class Keeper(Verifier):
        needs_draft_probs = True

        def accept(self, batch, nodes, logits):
            self.tree = nodes.tree
            return super().accept(batch, nodes, logits)

    target, verifier, count = targets["llama"], Keeper(), 1000
    engine = Engine(
        target, DraftModelDrafter(small, 2, 0), EngineConfig(max_batch_size=count + 1, max_seq_len=8, verifier=verifier)
    )
    params = [SamplingParams(4), *(SamplingParams(4, 0.7, 6, 0.9, seed=seed) for seed in range(count))]
    # A request that has emitted a token before, so that all have one root.
    for request in (requests := [engine.request([5], each) for each in params]):
        request.tokens.append(9)
        engine.submit(request)
    engine.token_budget.max_num_tokens = len(requests)
    engine.step()
    engine.step()

    tokens, draft_probs = verifier.tree.tokens, verifier.tree.draft_probs
    assert draft_probs.shape == (count + 1, 3, tiny.VOCAB_SIZE)
    drawn = draft_probs[:, :2].take_along_dim(tokens[:, 1:, None], dim=2)
    assert (drawn[0] == 1).all() and (drawn > 0).all()
    torch.testing.assert_close(draft_probs[:, :2].sum(2), torch.ones(count + 1, 2))
    seen, support = Counter(tokens[1:, 1].tolist()), draft_probs[1, 0].nonzero()[:, 0].tolist()
    assert 1 < len(support) <= 6
    expected = draft_probs[1, 0, support].double()
    assert stats.chisquare([seen[token] for token in support], count * expected / expected.sum()).pvalue > 1e-3


@pytest.mark.parametrize("family", ["llama", "flan"])
@pytest.mark.parametrize(
    "twin", [own_copy, lambda target, **_: SelfSpeculativeDrafter([1], 3, 0.3)], ids=["model", "self"]
)
def test_step_has_no_host_sync(twin, family, targets, reference_only):
    target, verifier = targets[family], Verifier()
    verifier.needs_draft_probs = True
    engine = Engine(target, twin(target, threshold=0.3), EngineConfig(verifier=verifier))
    engine.drafter.stops_early = False  # as on a GPU
    run = engine.run(map(engine.request, tiny.PROMPTS, SAMPLED))
    next(run)
    plan = tiny.next_plan(engine)
    with NoCopies(), NoValueDependence():
        tree = engine.runner.step(plan).drafts.tree
    assert tree.size == 4


@pytest.mark.parametrize("make", [tiny.save_model, tiny_t5.save_model], ids=["llama", "t5"])
def test_vocabulary_padding_passes_either_way(make, tmp_path):
    folders = [make(tmp_path / str(size), vocab_size=size, num_hidden_layers=1) for size in (300, 600)]
    for served, draft in (folders, folders[::-1]):
        target = tiny.load(served)
        prompts, params = [[5, target.vocab_size - 1]], SamplingParams(12, temperature=9, seed=0, ignore_eos=True)
        drafter = DraftTargetDecodingConfig(speculative_model=draft, confidence_threshold=0).build(target.source.spec)
        assert texts(tiny.decode(target, drafter, prompts, params)) == texts(tiny.decode(target, None, prompts, params))


def test_a_draft_model_with_a_shorter_context_or_with_nans_is_only_slow(targets, sampled, tmp_path):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 16, "num_key_value_heads": None, "head_dim": None}
    engine = Engine(targets["llama"], DraftModelDrafter(tiny.save_model(tmp_path, "gpt2", **sizes), 2, 0))
    engine.drafter.model.embed.weight[::7] = torch.nan
    requests = list(map(engine.request, tiny.PROMPTS, SAMPLED))
    list(engine.run(requests))
    assert texts(requests) == texts(sampled["llama"])


def test_a_draft_model_that_cannot_serve_is_refused_before_weights_load(targets, tmp_path, no_weights):
    llama, t5, other = targets["llama"].source.name, targets["t5"].source.name, tiny.save_model(tmp_path, **LAYERS)
    tiny.tokenizer(reverse=True).save_pretrained(other)
    for model, draft, message in [
        (llama, other, "another vocabulary"),
        (llama, t5, "has an encoder"),
        (t5, llama, "has no encoder"),
        (llama, tmp_path / "missing", "missing"),
    ]:
        with pytest.raises(InputError, match=message):
            LLM(model, speculative_config=DraftTargetDecodingConfig(speculative_model=draft))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"skip_layers": [6]}, "among 0 to 5"),
        ({"skip_layers": [-1]}, "among 0 to 5"),
        ({"skip_layers": [1.5]}, "skip_layers"),
        ({"skip_layers": []}, "leave 6 of the 6"),
        ({"skip_layers": [0, 1], "exit_layer": 2}, "leave 0 of the 6"),
        ({"exit_layer": 0}, "from 1 to 5"),
        ({"exit_layer": 6}, "from 1 to 5"),
        ({"max_draft_len": 0}, "max_draft_len is 0"),
        ({"max_draft_len": 65}, "Lower max_draft_len"),
        ({"confidence_threshold": 1.5}, "from 0 to 1"),
    ],
)
def test_bad_fields_are_refused_before_weights_load(fields, message, llama_folder, no_weights):
    with pytest.raises(InputError, match=message):
        LLM(llama_folder, speculative_config=SelfSpeculativeDecodingConfig(**fields))


def test_self_speculation_keeps_a_spread_targets_pages_with_their_layers(on_fake_gpus):
    # The layers that are skipped are the first on their devices.
    engine = Engine(on_fake_gpus, SelfSpeculativeDrafter([0, 1, 4], 2, 0.3))
    engine.submit(request := engine.request([5, 9], GREEDY))
    engine.scheduler.admit()
    tree = engine.runner.step(tiny.next_plan(engine, 3, [request])).drafts.tree
    assert tree.size == 3 and tree.tokens.device == on_fake_gpus.device


def test_rejection_sampling_accepts_all_of_a_model_equal_to_the_target(targets):
    found = tiny.decode(
        targets["llama"], own_copy(targets["llama"]), tiny.PROMPTS, SAMPLED, verifier=RejectionSampling()
    )
    assert tiny.acceptance(found).steps == {4: 15, 1: 5}
