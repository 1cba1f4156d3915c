"""What is trained is what is served."""

from dataclasses import asdict

import lightning as L
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decode import LLM, Eagle3DecodingConfig, InputError, SamplingParams
from decode.tree import TreeShape
from heads.saved import SavedHead
from tests import tiny
from trainer.data.batches import collate
from trainer.data.shards import Sample
from trainer.features import FeatureRecorder, FeatureSource
from trainer.loss import soft_cross_entropy
from trainer.module import DEPTH_DECAY, HeadModule
from trainer.recipe import TrainConfig
from trainer.unroll import unroll
from trainer.validation import serving_copy

PROMPTS = [[10 + n, 50, 90 + n, 7][: 2 + n % 3] for n in range(8)]
PARAMS = SamplingParams(max_tokens=21, ignore_eos=True)


def sample_of(request):
    return Sample.of(request.tokens, [n >= request.prompt_length for n in range(len(request.tokens))])


def own_replies(target):
    return collate(list(range(8)), list(map(sample_of, tiny.decode(target, None, PROMPTS, PARAMS))))


def module_for(target, draft_vocab_size=200, **config):
    head = tiny.head(target, draft_vocab_size)
    return HeadModule(head, target, FeatureSource(target, head.taps, 1), TrainConfig(**{"depth": 4} | config))


def train(module, batches, steps=None, checkpoint=None, **options):
    trainer = L.Trainer(
        accelerator="cpu", max_steps=steps or len(batches), max_epochs=1 + bool(checkpoint), barebones=True, **options
    )
    trainer.fit(module, iter(batches), ckpt_path=checkpoint)
    return trainer


def test_an_overfitted_head_decodes_its_answers_at_full_depth(tmp_path):
    # The head learns the target's odds. A random model's are nearly flat, so sharpen them to a trained one's.
    llama_folder = tiny.save_model(tmp_path / "model", sharpness=4)
    target = tiny.load(llama_folder, "float32")
    module = module_for(target, tiny.VOCAB_SIZE, lr=1e-2)
    train(module, [own_replies(target)] * 250)
    SavedHead(serving_copy(module.head), target.weights_hash, asdict(TreeShape(4, 1, 4))).save(tmp_path)
    llm = LLM(llama_folder, speculative_config=Eagle3DecodingConfig(speculative_model=tmp_path))
    steps = sum(20 / result.avg_decoded_tokens_per_iter for result in llm.generate(PROMPTS, PARAMS))
    assert 8 * 20 / steps > 4.5


def test_a_later_token_changes_no_earlier_prediction(llama):
    head, depth, changed = tiny.head(llama).double(), 4, 8

    def states(token):
        tokens = torch.arange(20, 34).index_fill(0, torch.tensor(changed), token)[None]
        features = llama.read(tokens[:, :-1], head.taps)
        return torch.cat(unroll(head, features, llama.embed(tokens), torch.arange(12)[None], depth))

    moved = (states(5) != states(6)).any(dim=2)
    last_token_read = torch.arange(12) + torch.arange(1, depth + 1)[:, None]
    assert torch.equal(moved, last_token_read >= changed)


def test_the_loss_is_the_plain_one_on_two_replies_of_one_chat(llama):
    module, spans = module_for(llama, depth=3), [[0] * 4 + [1] * 5 + [0] + [1] * 3, [0] + [1] * 6]
    samples = [Sample.of(range(40 * n + 3, 40 * n + 3 + len(span)), span) for n, span in enumerate(spans)]
    head, ids, terms = module.head, module.head.token_ids, []
    for tokens, supervised in samples:
        tokens = tokens[None].long()
        features = llama.read(tokens[:, :-1], head.taps)
        teacher = llama.logits(features[6])[0][:, ids].softmax(1)
        for row in range(tokens.shape[1] - 2):
            for step, state in enumerate(unroll(head, features, llama.embed(tokens), torch.tensor([[row]]), 3)):
                label = row + 2 + step
                if label < len(supervised) and supervised[row + 2 : label + 1].all() and tokens[0, label] in ids:
                    terms.append((DEPTH_DECAY**step, -teacher[label - 1] @ head.logits(state)[0, 0].log_softmax(0)))
    expected = sum(weight * term for weight, term in terms) / sum(weight for weight, _ in terms)
    torch.testing.assert_close(module.loss(collate([0, 1], samples)), expected)


def test_chunked_and_whole_gradients_agree():
    torch.manual_seed(0)
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((3, 23, 8), (50, 8))]
    weights, teacher = torch.rand(3, 23).double() * (torch.rand(3, 23) > 0.3), torch.randn(23, 50).double()
    whole = -((inputs[0] @ inputs[1].T).log_softmax(2) * teacher.softmax(1) * weights[:, :, None]).sum()
    chunked = soft_cross_entropy(*inputs, weights, teacher.__getitem__, chunk_rows=5)
    torch.testing.assert_close(chunked, whole)
    torch.testing.assert_close(torch.autograd.grad(3 * chunked, inputs), torch.autograd.grad(3 * whole, inputs))


def test_no_logits_are_larger_than_a_chunk(tmp_path):
    vocab_size, tallest = 32_000, []
    target = tiny.load(tiny.save_model(tmp_path, vocab_size=vocab_size), "float32")

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            tensors = (x for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            tallest.extend(x.numel() // vocab_size for x in tensors if vocab_size in x.shape)
            return out

    module = module_for(target, vocab_size)
    with Watch():
        module.loss(collate([0, 0], [Sample.of(range(300), [True] * 300)])).backward()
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
    before = module_for(target).head.state_dict()
    for steps in (20, 40):
        module = module_for(target, lr=1e-4)
        trainer = train(module, batches, steps, checkpoint, precision="bf16-mixed")
        trainer.save_checkpoint(checkpoint := tmp_path / "ckpt")
        after = module.head.state_dict()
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
        return module.head.state_dict(), module.skipped_steps

    # The data ends before the schedule does, and the good batch has given the optimizer momentum.
    (expected, _), (found, skipped) = weights_after([good]), weights_after([good, bad])
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert skipped == 1


def test_a_streak_of_bad_steps_ends_the_run(llama):
    module = module_for(llama)
    module.head.fc.weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match="not finite in 10 steps"):
        train(module, [own_replies(llama)] * 30)
