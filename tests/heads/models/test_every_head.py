"""Tests what every head must do. A new kind needs a line in CASES, and nothing else."""

from dataclasses import asdict
from functools import partial

import pytest
import torch

from decode import LLM, HeadDecodingConfig, SamplingParams
from decode.core.tree import Tree, TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.engine.engine import Engine
from decode.eval.replay import Replay, Step
from heads import HEADS, ParallelHead
from heads.formats.native import SavedHead
from heads.vocabulary import extend_vocabulary
from tests.support import deepseek, learning, tiny
from tests.support.drafting import chances
from tests.support.guards import NoCopies, NoValueDependence
from trainer.config.multi_head import SINGLE_HEAD
from trainer.data.sampler import rank_batches
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks
from trainer.training.precision import serving_copy

CASES = {
    "medusa": {"kind": "medusa", "blocks": 4},
    "medusa with its own outputs": {"kind": "medusa", "blocks": 2, "own_lm_head": True},
    "hydra": {"kind": "hydra"},
    "hydra++": {"kind": "hydra", "blocks": 4, "prefix_attention": True, "bias": True},
    "eagle": {"kind": "eagle"},
    "eagle3": {"kind": "eagle3", "fc_norm": False, "own_lm_head": False},
    "eagle3.1": {"kind": "eagle3", "taps": [0, 3, 6], "fc_norm": True, "norm_output": True},
    "wide eagle3": {"kind": "eagle3", "attention_heads": 2, "head_dim": 32, "rope_theta": 1e9},
    "published eagle": {"kind": "eagle", "bias": True, "qkv_bias": True},
    "published eagle3": {"kind": "eagle3", "fc_norm": False, "sliding_window": 7}
    | dict.fromkeys(("norm_before_fc", "norm_before_residual", "qk_norm"), True),
    "mtp": {"kind": "mtp"},
    "native mtp": {"kind": "mtp", "native": True},
    "dflash": {"kind": "dflash", "layers": 2, "block_size": 5},
    "dspark": {
        **{"kind": "dflash", "layers": 2, "block_size": 4, "own_lm_head": True},
        **{"anchor_predicts": True, "markov_rank": 8, "confidence": True},
        **{"sliding_window": 9, "full_attention_layers": [1]},
    },
    "dflash2": {"kind": "dflash", "layers": 2, "block_size": 5, "conv_kernel_size": 2, "selector_rank": 8}
    | {"sliding_window": 12, "sliding_window_non_causal": True},
    "draft model": {"kind": "draft_model"},
}
# Overfitting takes long, and these differ little from a case that is overfitted in every run.
VARIANTS = ("medusa with its own outputs", "hydra", "eagle3.1", "wide eagle3", "published eagle", "dflash")
DEPTH = 4
TREES = {"chain": TreeShape(DEPTH, 1, DEPTH), "tree": TreeShape(DEPTH, 3, 12), "static": [[0], [1], [0, 0], [1, 2]]}
PARAMS = {
    "greedy": SamplingParams(20, ignore_eos=True),
    "seeded": SamplingParams(20, temperature=0.7, top_k=40, seed=3, ignore_eos=True),
}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    # A head learns the target's probabilities. A random model's are nearly flat, so sharpen them to a trained one's.
    llama = tiny.save_model(tmp_path_factory.mktemp("llama"), sharpness=4)
    # Grouped experts have no float64.
    return tiny.load(llama), tiny.load(deepseek.save(tmp_path_factory.mktemp("deepseek"), sharpness=4), "float32")


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        long = VARIANTS if "overfitted" in metafunc.fixturenames else ()
        cases = [pytest.param(name, marks=pytest.mark.exhaustive if name in long else ()) for name in CASES]
        metafunc.parametrize("case", cases, indirect=True, scope="module")


@pytest.fixture(scope="module")
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def target(case, targets):
    return targets["native" in case]


@pytest.fixture
def exact_weights(monkeypatch):
    """Keeps heads from drafting in int8, whose rounding would hide a small fault."""
    monkeypatch.setattr("decode.drafters.head.drafter.can_round_weights", lambda *_: False)


@pytest.fixture
def new_head(case, target, exact_weights):
    return lambda: tiny.head(target, **case).to(target.dtype)


@pytest.fixture(scope="module")
def overfitted(case, target, tmp_path_factory):
    """Returns the folder of a head that has memorised eight answers."""
    module = learning.module_for(target, case | {"draft_vocab_size": None}, lr=1e-2)
    learning.train(module, [learning.own_replies(target)] * (300 if "qkv_bias" in case else 200))
    folder = tmp_path_factory.mktemp("head")
    SavedHead(serving_copy(module.heads[SINGLE_HEAD]), target.weights_hash, asdict(TREES["chain"])).save(folder)
    return folder


@torch.no_grad()
def trained_logits(head, target, text, path):
    """Returns the logits and the readout that training gives the children of `path`, drafted after `text`."""
    readout = learning.readouts(head, target, [*text, *path], [len(text) - 2], len(path) + 1)[-1, 0]
    output = target.output_for(head.token_ids, packed=False)
    logits = head.logits(readout, len(path) + 1, output)
    if getattr(head.config, "selector_rank", 0):
        alone = output(readout[: head.target.hidden_size])
        logits[alone < alone.topk(head.config.selector_top_k).values[-1]] = -torch.inf
    return logits, readout


def batch_in_progress(target, drafter):
    """Returns a batch and its requests after long accepted paths, when a head's cache must hold only true states."""
    prompts, params = tiny.PROMPTS[1:3], PARAMS["greedy"]
    oracle = tiny.Oracle(tiny.decode(target, None, prompts, params), decoys=True)
    merged = MergedDrafter([drafter, oracle])
    merged.size = merged.num_lookahead_slots = oracle.size = 48  # room for both trees, however sure the head is
    engine = Engine(target, merged)
    drafter.run = run = engine.run(engine.request(prompt, params) for prompt in prompts)  # kept, or it would end
    for _ in range(3 * len(prompts)):
        next(run)
    assert min(len(request.reply) for request in engine.scheduler.running) > 5
    batch = tiny.next_draft_batch(engine)
    batch.draft_inputs = batch.draft_inputs[0]  # the head's own, of the merged drafter's
    return batch, engine.scheduler.running


def test_every_kind_has_a_case():
    assert {case["kind"] for case in CASES.values()} == set(HEADS)


def test_a_larger_draft_vocabulary_keeps_the_logits_and_can_be_saved(case, target, tmp_path):
    head = tiny.head(target, **case | {"draft_vocab_size": 100}).to(target.dtype)
    head.token_counts = head.token_ids + 1
    extended = extend_vocabulary(head, torch.arange(0, target.vocab_size, 3), target.output_matrix)
    is_old = torch.isin(extended.token_ids, head.token_ids)
    assert extended.token_ids.tolist() == sorted({*head.token_ids.tolist(), *range(0, target.vocab_size, 3)})
    assert torch.equal(extended.token_counts, (extended.token_ids + 1) * is_old)

    SavedHead(extended, None, asdict(TREES["chain"])).save(tmp_path)
    logits = []
    for each in (head, SavedHead.load(tmp_path).head):
        each.copy_embeddings(target.embed)
        readouts = learning.readouts(each, target, [5, 9, 14, 20, 27, 35], [0, 1], 2)[-1]
        logits.append(each.logits(readouts, 2, target.output_for(each.token_ids, packed=False)))
    torch.testing.assert_close(logits[1][:, is_old], logits[0])


def test_an_untrained_head_with_more_tokens_is_a_new_head_with_those_tokens(case, target):
    small, large = (tiny.head(target, scramble=False, **case | {"draft_vocab_size": size}) for size in (60, 100))
    counts = torch.randperm(target.vocab_size, generator=torch.Generator().manual_seed(0))
    for head in (small, large):
        head.start_from(counts, target.embed, target.output_matrix, target.hidden_states_of_one)
    extended = extend_vocabulary(small, large.token_ids, target.output_matrix)
    assert extended.config == large.config
    torch.testing.assert_close(extended.logit_parameters(), large.logit_parameters())


def test_training_and_decoding_give_the_same_logits_at_each_depth(target, new_head):
    head, drafter = new_head(), HeadDrafter(new_head(), TreeShape(DEPTH, 3, 30))
    (batch, requests), paths = batch_in_progress(target, drafter), [()]
    with torch.inference_mode():
        draft_steps = drafter.draft_steps(batch)
        for depth in range(1, DEPTH + 1):
            logits = draft_steps.logits(depth).expand(2, len(paths), -1)
            for row, request in enumerate(requests):
                expected = torch.stack([trained_logits(head, target, request.tokens, path)[0] for path in paths])
                tolerance = 1e-9 if target.dtype == torch.float64 else 1e-3
                torch.testing.assert_close(logits[row], expected, atol=tolerance, rtol=0)
            if depth < DEPTH:  # any tokens, on branches that cross
                parents, tokens = [len(paths) - 1, 0, 0], [10 * depth, 77, 200 + depth]
                draft_steps.advance(torch.tensor([parents] * 2), torch.tensor([tokens] * 2), depth)
                paths = [(*paths[parent], token) for parent, token in zip(parents, tokens, strict=True)]


@pytest.mark.parametrize("tree", ["tree", "static"])
def test_the_tree_holds_the_paths_that_its_method_asks_for(tree, target, new_head):
    head, drafter = new_head(), HeadDrafter(new_head(), TreeShape(DEPTH, 2, 9) if tree == "tree" else TREES[tree])
    (batch, requests), top_k = batch_in_progress(target, drafter), drafter.shape.top_k
    with torch.inference_mode():
        trees = drafter.propose(batch)

    def children(path):
        logits, readout = trained_logits(head, target, requests[1].tokens, path)
        odds, ids = logits.softmax(0).topk(top_k)
        if head.confidence is not None:
            odds = odds / odds[0] * head.confidence(readout).sigmoid()
        return list(zip(head.token_ids[ids].tolist(), odds.tolist(), strict=True))

    def likeliest(paths, count):
        return dict(sorted(paths.items(), key=lambda item: -item[1])[:count])

    if tree == "static":
        by_ranks = {(): ((), 1.0)}
        for *above, rank in TREES[tree]:
            path, chance = by_ranks[tuple(above)]
            token, odds = children(path)[rank]
            by_ranks[*above, rank] = ((*path, token), chance * odds)
        expected = dict(by_ranks.values())
    else:
        # DDTree finds the best of all paths. EAGLE-2 looks only under the top_k best of each depth.
        width = None if isinstance(head, ParallelHead) and head.markov is None else top_k
        expected = frontier = {(): 1.0}
        for _ in range(DEPTH):
            level = {(*path, token): p * q for path, p in frontier.items() for token, q in children(path)}
            expected, frontier = likeliest(expected | level, 10), likeliest(level, width)
    found = Tree(*(x[1, None] for x in (trees.tokens, trees.parents, trees.depths, trees.cum_logprobs)), DEPTH)
    assert chances(found) == pytest.approx(expected, rel=1e-3)


def test_no_label_leaks(target, new_head):
    head, changed, anchors = new_head(), 8, torch.arange(12)

    def readouts(token):
        tokens = torch.arange(20, 38).index_fill(0, torch.tensor(changed), token)
        return learning.readouts(head, target, tokens, anchors, DEPTH)

    # Experts that share a matmul with other rows round differently.
    moved = (readouts(5) - readouts(6)).abs().amax(dim=2) > (1e-5 if head.target.native_mtp else 0)
    labels = anchors + torch.arange(2, DEPTH + 2)[:, None]
    assert not moved[labels <= changed].any()
    assert moved[:, changed:].all()
    if not isinstance(head, ParallelHead):
        assert moved[labels > changed].all()


@pytest.mark.parametrize("options", [{}, {"checkpoint_activations": True}, {"anchor_stride": 3}])
def test_a_packed_step_has_the_gradient_of_its_samples_one_by_one(options, case, target):
    spans = [[0] * 4 + [1] * 5 + [0] + [1] * 3, [0] + [1] * 8, [0] * 6, [0] * 7 + [1]]
    samples = [Sample.of(range(40 * n + 3, 40 * n + 3 + len(span)), span) for n, span in enumerate(spans)]

    def gradient(batches, **options):
        module = learning.module_for(target, case, {"tv": 1, "features": 1}, **options)
        for weight in module.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
        for batch in rank_batches([[[0, 1, 2, 3]]], 0, samples, [1, 3], Ranks(), batches):
            module.losses(batch).sum().backward()
        return [weight.grad for weight in module.parameters()]

    one_by_one = gradient(5, **options | {"checkpoint_activations": False})  # the fifth is a filler
    torch.testing.assert_close(
        gradient(1, **options), one_by_one, **{"atol": 2e-3, "rtol": 0} if "native" in case else {}
    )
    assert all(grad.any() for grad in one_by_one)


def test_eight_overfitted_answers_decode_at_full_depth(target, overfitted, exact_weights):
    config = HeadDecodingConfig(speculative_model=overfitted)
    llm = LLM(target.source.name, speculative_config=config, adaptive_draft=False)
    results = llm.generate(learning.PROMPTS, learning.PARAMS)
    assert 8 * 20 / sum(20 / result.avg_decoded_tokens_per_iter for result in results) > 4.5


@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.parametrize("tree", TREES)
def test_the_text_is_plain_decodings_and_a_replay_takes_the_same_steps(tree, params, target, overfitted):
    prompts, params = learning.PROMPTS[:3] + tiny.PROMPTS[2:4], PARAMS[params]
    live, replayed = (HeadDrafter(SavedHead.load(overfitted).head, TREES[tree]) for _ in range(2))
    engine, steps = Engine(target, live), []
    requests = [engine.request(prompt, params) for prompt in prompts]
    lengths = [len(prompt) + 1 for prompt in prompts]
    for request in engine.run(requests):
        number = requests.index(request)
        if emitted := len(request.tokens) - lengths[number]:
            steps.append(Step(number, lengths[number], emitted))
            lengths[number] += emitted
    assert [r.tokens for r in requests] == [r.tokens for r in tiny.decode(target, None, prompts, params)]
    assert len({step.emitted for step in steps}) > 1

    replay = Replay.generate(target, prompts, params, live.taps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, "forward", partial(pytest.fail, "the target ran"))
        assert replay.steps(replayed) == steps


def test_saving_and_loading_change_nothing(target, new_head, tmp_path):
    made = new_head()
    SavedHead(made, target.weights_hash, asdict(TREES["tree"]), TREES["static"]).save(tmp_path)
    saved = SavedHead.load(tmp_path)
    saved.head.copy_embeddings(target.embed)
    torch.testing.assert_close(saved.head.state_dict(), made.state_dict(), atol=0, rtol=0)
    assert (saved.head.config, saved.head.target, saved.static_paths) == (made.config, made.target, TREES["static"])
    before, after = (trained_logits(head, target, tiny.PROMPTS[2], [7, 8])[0] for head in (made, saved.head))
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.parametrize("tree", ["tree", "static"])
def test_the_step_has_no_host_sync(tree, params, target, new_head, reference_only):
    engine = Engine(target, HeadDrafter(new_head(), TREES[tree]))
    next(run := engine.run(engine.request(prompt, PARAMS[params]) for prompt in tiny.PROMPTS))
    plan = tiny.next_plan(engine)
    with NoCopies(), NoValueDependence():
        verified = engine.runner.step(plan).verified
    run.close()
    assert verified.lengths.min() >= 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_learns_and_drafts_in_half_precision(dtype, case, target):
    target = tiny.load(target.source.name, dtype)
    module, batch = learning.module_for(target, case, loss={"tv": 1, "features": 1}), learning.own_replies(target)
    before = {name: weight.clone() for name, weight in module.named_parameters()}
    learning.train(module, [batch] * 3)
    assert [name for name, weight in module.named_parameters() if torch.equal(weight, before[name])] == []
    drafter = HeadDrafter(serving_copy(module.heads[SINGLE_HEAD]), TREES["tree"])
    assert len(tiny.decode(target, drafter, [[5, 6]], SamplingParams(4, ignore_eos=True))[0].reply) == 4
