"""Tests the loss against plain formulas, and what a step does to the weights."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.utilities import move_data_to_device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.plain_step import check_same_work, plain_loss
from decode import InputError
from decode.eval.replay import Replay
from spec_kernels import dispatch
from tests.support import tiny
from tests.support.learning import PARAMS, PROMPTS, module_for, own_replies, readouts, train
from trainer.callbacks.checkpoint import Checkpoints
from trainer.callbacks.held_out_loss import held_out_loss
from trainer.config.multi_head import SINGLE_HEAD
from trainer.data.collate import collate
from trainer.data.shards import Sample
from trainer.run_dir import RunDir
from trainer.training import loss as loss_module

DSPARK = {"kind": "dflash", "layers": 1, "block_size": 3, "anchor_predicts": True, "markov_rank": 4, "confidence": True}
WEIGHTS = {"kl": 0.3, "ce": 0.1, "tv": 1.8, "lk_alpha": 0.7, "lk_hybrid": 0.4, "features": 2.0}


def watch_target_output(module, stand_in):
    head_loss = module.objectives[0]
    head_loss.draft_vocabulary = replace(head_loss.draft_vocabulary, target_output=stand_in)


def plain_terms(logits, teacher_logits, ids, label):
    """Returns each loss term, computed as its paper writes it."""
    log_q = logits.log_softmax(0)
    p = teacher_logits[ids].softmax(0)
    kl = F.kl_div(log_q, p, reduction="sum")
    alpha = torch.minimum(teacher_logits.softmax(0)[ids], log_q.exp()).sum()
    share = torch.exp(-3 * alpha.detach())
    hybrid = share * kl + (1 - share) * (1 - alpha)
    return {"kl": kl, "ce": -log_q[ids == label].sum(), "tv": 1 - alpha, "lk_alpha": -alpha.log(), "lk_hybrid": hybrid}


@pytest.mark.parametrize(
    ("head", "loss", "stride"),
    [
        *[({}, {"kl": 0.0, name: 1.0}, 1) for name in WEIGHTS],
        ({"draft_vocab_size": None}, WEIGHTS, 2),
        ({"kind": "hydra", "depth": 3}, WEIGHTS, 1),
        ({"kind": "mtp"}, WEIGHTS, 5),
        (DSPARK, WEIGHTS, 2),
    ],
)
def test_the_chunked_loss_and_its_gradients_are_the_plain_ones(head, loss, stride, llama, monkeypatch):
    monkeypatch.setattr(loss_module, "chunk_rows", lambda *_: 7)
    module = module_for(llama, head, loss | {"depth_decay": 0.6}, depth=3, anchor_stride=stride)
    head = module.heads[SINGLE_HEAD]
    ids = module.heads[SINGLE_HEAD].token_ids
    for weight in head.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    spans = [[0] * 4 + [1] * 5 + [0] + [1] * 3, [0] + [1] * 8]  # two replies of one chat, and a short prompt
    samples = [Sample.of(range(40 * n + 3, 40 * n + 3 + len(span)), span) for n, span in enumerate(spans)]
    starts = [(sample, at) for sample in samples for at in range(2, len(sample.tokens)) if sample.supervised[at]]

    on_logits = []
    on_readouts = []
    for (tokens, supervised), start in starts[1 % stride :: stride]:
        tokens = tokens[None].long()
        hidden_states = tiny.read(llama, tokens[:, :-1])
        for step, readout in enumerate(readouts(head, llama, tokens[0], [start - 2], 3)[:, 0]):
            at = start + step
            if at == len(supervised) or not supervised[at]:
                break
            final_state = hidden_states[6][0, at - 1]
            logits = head.logits(readout, step + 1, llama.output_for(ids, False))
            terms = plain_terms(logits, llama.logits(final_state), ids, tokens[0, at])
            if tokens[0, at] in ids:
                on_logits.append((0.6**step, sum(loss.get(name, 0) * term for name, term in terms.items())))
            term = loss.get("features", 0) * F.smooth_l1_loss(readout[:64], final_state)
            if head.confidence:
                term += F.binary_cross_entropy_with_logits(head.confidence(readout)[0], 1 - terms["tv"].detach())
            on_readouts.append((0.6**step, term))
    assert len(on_logits) < len(on_readouts) or len(ids) == tiny.VOCAB_SIZE
    expected = sum(sum(w * term for w, term in part) / sum(w for w, _ in part) for part in (on_logits, on_readouts))

    (found,) = module.losses(collate(samples, [stride], chain_offset=1))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, list(head.parameters())) for x in (found, expected)))


@pytest.mark.parametrize("head", [{}, {"kind": "hydra", "depth": 3, "bias": True}, {"kind": "mtp"}, DSPARK])
def test_a_step_s_vocabulary_gives_the_loss_of_a_head_that_has_only_those_tokens(head, llama):
    batch = collate([Sample.of([3, 4, 250, 251, 260, 7], [False] + [True] * 5)])
    wanted_ids = torch.tensor([7, 20, 21, 250, 251, 260])  # the labels, and the two most frequent tokens
    large = module_for(llama, head | {"draft_vocab_size": None}, WEIGHTS | {"vocabulary": 6}, depth=3)
    small = module_for(llama, head | {"draft_vocab_size": 6}, WEIGHTS, depth=3)
    large_head, small_head = large.heads[SINGLE_HEAD], small.heads[SINGLE_HEAD]
    large_head.token_counts[20:22] = 9
    for weight, source in zip(small_head.parameters(), large_head.parameters(), strict=True):
        source.data += 0.05 * torch.randn_like(source)
        weight.data = source.data if weight.shape == source.shape else source.data[wanted_ids]
    small_head.d2t = wanted_ids - torch.arange(6)
    small.objectives[0].draft_vocabulary = loss_module.Vocabulary.of(llama, wanted_ids)
    torch.testing.assert_close(large.losses(batch), small.losses(batch))


def test_a_frozen_output_layer_stays_while_the_rest_learns(llama):
    module = module_for(llama, loss={"vocabulary": 100}, freeze_output=True)
    before = {name: weight.clone() for name, weight in module.heads[SINGLE_HEAD].named_parameters()}
    train(module, [own_replies(llama)] * 2)
    after = module.heads[SINGLE_HEAD].named_parameters()
    assert [name for name, weight in after if torch.equal(weight, before[name])] == ["lm_head.weight"]


def test_the_packed_step_equals_the_padded_one_with_whole_logits_and_a_square_mask(llama):
    module = module_for(llama)
    spans = [[0] * 4 + [1] * 5 + [0] + [1] * 3, [0] + [1] * 8, [0] * 20 + [1] * 2]
    samples = [Sample.of(range(40 * n + 3, 40 * n + 3 + len(span)), span) for n, span in enumerate(spans)]
    check_same_work(module.recipes[SINGLE_HEAD])
    expected = plain_loss(module.heads[SINGLE_HEAD], llama.source.load_model(), samples, module.recipes[SINGLE_HEAD])
    (found,) = module.losses(collate(samples))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, list(module.parameters())) for x in (found, expected)))


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"loss": {"vocabulary": 100}}, "--loss.vocabulary null"),
        ({"freeze_output": True}, "--train.freeze_output false"),
        ({"loss": {"ce": 1}}, "forward KL alone"),
    ],
)
def test_the_plain_step_is_not_compared_with_one_that_does_other_work(llama, settings, advice):
    with pytest.raises(InputError, match=advice):
        check_same_work(module_for(llama, **settings).recipes[SINGLE_HEAD])


@pytest.mark.parametrize("head", [{"draft_vocab_size": None}, DSPARK | {"draft_vocab_size": 1000}])
def test_no_logits_are_larger_than_a_chunk(head, tmp_path):
    vocab_size = 32_000
    tallest = []
    target = tiny.load(tiny.save_model(tmp_path, vocab_size=vocab_size), "float32")

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            tensors = (x for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            tallest.extend(x.numel() // vocab_size for x in tensors if vocab_size in x.shape)
            return out

    module = module_for(target, head, WEIGHTS, depth=3)
    with Watch():
        module.losses(collate([Sample.of(range(300), [True] * 300)] * 4)).sum().backward()
    assert max(tallest) == 256 * (1 if "kind" in head else 3)  # of 1,192 labels, at each depth that has them all


def test_cross_entropy_alone_stops_the_target_at_the_deepest_tap_and_makes_none_of_its_logits(llama, monkeypatch):
    module = module_for(llama, loss={"kl": 0, "ce": 1})
    batch = own_replies(llama)
    monkeypatch.setattr(llama.model.model.layers[5], "forward", lambda *_, **__: pytest.fail("the last layer ran"))
    watch_target_output(module, lambda _: pytest.fail("the target's output layer ran"))
    assert module.losses(batch) > 0


def test_the_target_makes_logits_only_for_labels(llama):
    module = module_for(llama, depth=1)
    rows = []
    output = module.objectives[0].draft_vocabulary.target_output(llama.dtype)
    watch_target_output(module, lambda _: lambda states: rows.append(len(states)) or output(states))
    module.losses(collate([Sample.of(range(50), [False] * 43 + [True] * 7)]))
    assert rows == [7]


@pytest.mark.parametrize("head", [{}, DSPARK])
def test_the_kernels_give_the_step_of_their_reference_implementations(head, llama_folder, kernel_device, monkeypatch):
    target = tiny.load(llama_folder, "float32")
    samples = [Sample.of(range(n, 3 * n), [False] * n + [True] * n) for n in (9, 4)]
    batch = move_data_to_device(collate(samples), kernel_device)

    def gradient():
        module = module_for(target, head, WEIGHTS, depth=3).to(kernel_device)
        module.hidden_states.dtype = torch.float32  # or rounding would part the two
        return torch.autograd.grad(module.losses(batch), list(module.parameters()))

    found = gradient()
    monkeypatch.setattr(dispatch, "TRITON_DEVICES", set())
    torch.testing.assert_close(found, gradient(), atol=1e-4, rtol=1e-3)


def test_compiled_passes_give_the_same_gradient_and_serve_batches_of_any_size(llama, monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    plain, compiled = (module_for(llama, compile=on, checkpoint_activations=on) for on in (False, True))
    counts = []
    for lengths in ([21, 9], [30, 12, 7], [14]):
        batch = collate([Sample.of(range(n), [False] * 3 + [True] * (n - 3)) for n in lengths])
        found, expected = (torch.autograd.grad(m.losses(batch), list(m.parameters())) for m in (compiled, plain))
        torch.testing.assert_close(found, expected)
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1]


def test_small_steps_in_bfloat16_move_every_norm_also_after_resuming(llama_folder, tmp_path):
    target = tiny.load(llama_folder, "bfloat16")
    run = RunDir(tmp_path)
    batches = [own_replies(target)] * 20
    checkpoints = Checkpoints(run, 20, "", SimpleNamespace(curves={}, baselines={}))
    before = module_for(target).heads[SINGLE_HEAD].state_dict()
    norms = [name for name in before if "norm" in name]
    for steps in (20, 40):
        module = module_for(target, lr=1e-4)
        if run.checkpoint.exists():
            checkpoints.restore(module, run.checkpoint)
            torch.testing.assert_close(module.heads[SINGLE_HEAD].state_dict(), before, atol=0, rtol=0)
        train(module, batches, steps)
        checkpoints.save(module)
        after = module.heads[SINGLE_HEAD].state_dict()
        assert module.step == steps and min((after[name] != before[name]).float().mean() for name in norms) > 0.9
        moments = filter(torch.is_tensor, tree_leaves(module.optimizer.moments))
        assert {x.dtype for x in [*moments, *module.parameters()]} == {torch.float32}
        before = after


@pytest.mark.parametrize("fault", ["empty mask", "infinity"])
def test_a_bad_batch_changes_no_weight(fault, llama):
    good = own_replies(llama)
    bad = collate([Sample.of(range(9), [fault != "empty mask"] * 9)])

    def weights_after(batches):
        module = module_for(llama)
        if fault == "infinity":
            module.hidden_states.cached = lambda batch: (
                [torch.full((8, 4, 64), torch.inf)] if batch.keys == bad.keys else [None] * 8
            )
        train(module, batches, steps=20)
        return module.heads[SINGLE_HEAD].state_dict(), module.skipped_steps[SINGLE_HEAD]

    # The data ends before the schedule does, and the good batch has given the optimizer momentum.
    (expected, _) = weights_after([good])
    (found, skipped) = weights_after([good, bad])
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert skipped == 1


def test_a_streak_of_bad_steps_ends_the_run(llama):
    module = module_for(llama)
    module.heads[SINGLE_HEAD].fc.weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match="not finite in 10 steps"):
        train(module, [own_replies(llama)] * 30)


def test_the_held_out_loss_is_the_training_loss_of_those_replies(llama):
    module = module_for(llama, batch_tokens=2048)
    head, recipe = module.heads[SINGLE_HEAD], module.recipes[SINGLE_HEAD]
    recipe.train.batch_tokens = 50  # It must not depend on how the replies are batched.
    found = held_out_loss(head, recipe, Replay.generate(llama, PROMPTS, PARAMS, head.taps))
    assert found == pytest.approx(module.losses(own_replies(llama)).item())
