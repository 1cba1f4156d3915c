"""What is minimised, and what becomes of a step."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decode import InputError
from tests import tiny
from tests.trainer.learning import PARAMS, PROMPTS, module_for, own_replies, sample_of, train
from trainer import objective
from trainer.data.batches import collate
from trainer.data.shards import Sample
from trainer.features import FeatureRecorder, FeatureSource
from trainer.recipe import SOLE_HEAD
from trainer.unroll import unroll

DSPARK = {"kind": "dflash", "layers": 1, "block_size": 3, "anchor_predicts": True, "markov_rank": 4, "confidence": True}
WEIGHTS = {"kl": 0.3, "ce": 0.1, "tv": 1.8, "lk_alpha": 0.7, "lk_hybrid": 0.4, "features": 2.0}


def plain_terms(logits, teacher_logits, ids, label):
    """Each loss as its paper writes it."""
    log_q, p = logits.log_softmax(0), teacher_logits[ids].softmax(0)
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
    monkeypatch.setattr(objective, "CHUNK_ELEMENTS", 7 * tiny.VOCAB_SIZE)
    module = module_for(llama, head, loss | {"depth_decay": 0.6}, depth=3, anchor_stride=stride)
    head, ids = module.heads[0], module.heads[0].token_ids
    for weight in head.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    spans = [[0] * 4 + [1] * 5 + [0] + [1] * 3, [0] + [1] * 8]  # two replies of one chat, and a short prompt
    samples = [Sample.of(range(40 * n + 3, 40 * n + 3 + len(span)), span) for n, span in enumerate(spans)]
    starts = [(sample, at) for sample in samples for at in range(2, len(sample.tokens)) if sample.supervised[at]]

    on_logits, on_readouts = [], []
    for (tokens, supervised), start in starts[1 % stride :: stride]:
        tokens = tokens[None].long()
        features = tiny.read(llama, tokens[:, :-1], head.taps)
        readouts = unroll(head, features, tokens, llama.embed(tokens), torch.tensor([[start - 2]]), 3)
        for step, readout in enumerate(torch.cat(readouts)[:, 0]):
            if (at := start + step) == len(supervised) or not supervised[at]:
                break
            final_state, logits = features[6][0, at - 1], head.logits(readout, step + 1, llama.output_for(ids, False))
            terms = plain_terms(logits, llama.logits(final_state), ids, tokens[0, at])
            if tokens[0, at] in ids:
                on_logits.append((0.6**step, sum(loss.get(name, 0) * term for name, term in terms.items())))
            term = loss.get("features", 0) * F.smooth_l1_loss(readout[:64], final_state)
            if head.confidence:
                term += F.binary_cross_entropy_with_logits(head.confidence(readout)[0], 1 - terms["tv"].detach())
            on_readouts.append((0.6**step, term))
    assert len(on_logits) < len(on_readouts) or len(ids) == tiny.VOCAB_SIZE
    expected = sum(sum(w * term for w, term in part) / sum(w for w, _ in part) for part in (on_logits, on_readouts))

    found = module.losses(collate([0, 1], samples, [stride], turn=1))[SOLE_HEAD]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, list(head.parameters())) for x in (found, expected)))


@pytest.mark.parametrize("head", [{"draft_vocab_size": None}, DSPARK | {"draft_vocab_size": 1000}])
def test_no_logits_are_larger_than_a_chunk(head, tmp_path):
    vocab_size, tallest = 32_000, []
    target = tiny.load(tiny.save_model(tmp_path, vocab_size=vocab_size), "float32")

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            tensors = (x for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            tallest.extend(x.numel() // vocab_size for x in tensors if vocab_size in x.shape)
            return out

    module = module_for(target, head, WEIGHTS, depth=3)
    with Watch():
        module.losses(collate([0, 0], [Sample.of(range(300), [True] * 300)]))[SOLE_HEAD].backward()
    assert max(tallest) == 2**21 // vocab_size


def test_recorded_features_equal_computed_ones(llama):
    recorded, computed = FeatureSource(llama, tiny.TAPS, 1), FeatureSource(llama, tiny.TAPS, 0)
    recorder = FeatureRecorder(recorded)
    requests = tiny.decode(llama, recorder, PROMPTS, PARAMS)
    for request in requests[1:]:  # one is left to be computed
        recorder.keep(request, sample_of(request))
    batch = collate(list(range(8)), list(map(sample_of, requests)))
    assert len(recorded.kept) == 7
    torch.testing.assert_close(recorded(batch, torch.float64), computed(batch, torch.float64))
    assert (len(recorded.kept), len(computed.kept)) == (8, 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_steps_in_half_precision_move_every_norm_also_after_resuming(dtype, llama_folder, tmp_path):
    target = tiny.load(llama_folder, dtype)
    batches, checkpoint = [own_replies(target)] * 20, None
    before = module_for(target).heads[0].state_dict()
    for steps in (20, 40):
        module = module_for(target, lr=1e-4)
        trainer = train(module, batches, steps, checkpoint, precision="bf16-mixed")
        trainer.save_checkpoint(checkpoint := tmp_path / "ckpt")
        after = module.heads[0].state_dict()
        for name in (name for name in after if "norm" in name):
            assert (after[name] != before[name]).float().mean() > 0.9, name
        moments = [x for x in tree_leaves(list(trainer.optimizers[0].state.values())) if torch.is_tensor(x)]
        assert {x.dtype for x in [*moments, *module.parameters()]} == {torch.float32}
        before = after


@pytest.mark.parametrize("fault", ["empty mask", "infinity"])
def test_a_bad_batch_changes_no_weight(fault, llama):
    good, bad = own_replies(llama), collate([0], [Sample.of(range(9), [fault != "empty mask"] * 9)])

    def weights_after(batches):
        module = module_for(llama)
        if fault == "infinity":
            module.features.offer(bad.keys[0], torch.full((8, 4, 64), torch.inf, dtype=torch.float64))
        train(module, batches, steps=20)
        return module.heads[0].state_dict(), module.skipped_steps[SOLE_HEAD]

    # The data ends before the schedule does, and the good batch has given the optimizer momentum.
    (expected, _), (found, skipped) = weights_after([good]), weights_after([good, bad])
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert skipped == 1


def test_a_streak_of_bad_steps_ends_the_run(llama):
    module = module_for(llama)
    module.heads[0].fc.weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match="not finite in 10 steps"):
        train(module, [own_replies(llama)] * 30)
