"""Tests what a head's sliding window hides, and how each format states it."""

import pytest
import torch

from decode import InputError, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.engine.engine import Engine
from heads.formats.engines import serving_command, support_for
from heads.formats.load import load_head
from tests.support import exports, learning, tiny
from tests.support.exports import edit_config, export, logits, read_config

WINDOW = {"sliding_window": 9}
MIXED = WINDOW | {"full_attention_layers": [0]}
NON_CAUSAL = {"sliding_window_non_causal": True}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("options", "first_seen"),
    [({"kind": "eagle3"}, [12, 12, 12]), ({"kind": "dflash", "layers": 1, "block_size": 4}, [14, 15, 16])],
)
def test_a_draft_depends_on_exactly_the_rows_in_its_window(options, first_seen, target):
    """The anchor is row 20. A block's slot for depth 1 is at position 22, and a chain's states carry the anchor's."""
    head = tiny.head(target, **options, **WINDOW, taps=[3])
    inputs = []

    def track(_, arguments):
        inputs.append(arguments[0].detach().requires_grad_())
        return inputs[-1]

    head.fc.register_forward_pre_hook(track)
    readouts = learning.readouts(head, target, exports.TEXT, [20], 3)
    for readout, first in zip(readouts, first_seen, strict=True):
        (gradient,) = torch.autograd.grad(readout.sum(), inputs[0], retain_graph=True)
        assert gradient[0].any(dim=1).nonzero()[:, 0].tolist() == list(range(first, 21))


@pytest.mark.parametrize(("method", "options"), [("eagle3", WINDOW), ("dflash", MIXED)])
def test_the_fused_layers_draft_as_training_does(method, options, target, monkeypatch):
    monkeypatch.setattr("decode.drafters.head.drafter.can_round_weights", lambda *_: False)
    head = tiny.head(target, **exports.OPTIONS[method] | options, draft_vocab_size=None)
    drafter = HeadDrafter(head, TreeShape(3, 1, 3))
    engine = Engine(target, drafter)
    request = engine.request(exports.TEXT.tolist(), SamplingParams(9, ignore_eos=True))
    next(run := engine.run([request]))
    with torch.inference_mode():
        tree = drafter.propose(tiny.next_draft_batch(engine))
    run.close()
    draft = tree.tokens[0, 1:]
    text = torch.cat([torch.tensor(request.tokens), draft])
    logprobs = logits(head, target, text)[:, -1].log_softmax(1)
    torch.testing.assert_close(tree.cum_logprobs[0, 1:], logprobs[range(3), draft].cumsum(0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, NON_CAUSAL])
def test_only_a_causal_block_drafts_the_same_whatever_its_size(options, target):
    small, large = (tiny.head(target, **exports.DFLASH | WINDOW | options | {"block_size": size}) for size in (4, 7))
    assert torch.allclose(logits(small, target), logits(large, target), atol=1e-4) == (not options)


@pytest.mark.parametrize(
    ("engine", "method", "options", "keys"),
    [
        ("vllm", "eagle3", WINDOW, {"layer_types": ["sliding_attention"], "sliding_window": 9}),
        ("speculators", "eagle3", WINDOW, {"sliding_window": None}),
        ("sglang", "dflash", MIXED, {"layer_types": ["full_attention", "sliding_attention"], "is_causal": None}),
        ("vllm", "dflash2", WINDOW | NON_CAUSAL, {"is_causal": False, "use_sliding_window": True}),
        ("speculators", "dflash", WINDOW, {"sliding_window_non_causal": False}),
        ("vllm", "dspark", MIXED | NON_CAUSAL, NON_CAUSAL),
        ("speculators", "dflash", {}, {"sliding_window_non_causal": None}),  # With false, vLLM would be causal.
    ],
)
def test_a_window_survives_an_export(engine, method, options, keys, target, tmp_path):
    head = export(tmp_path, target, engine, method, as_published=True, draft_vocab_size=None, **options)
    assert {name: read_config(tmp_path).get(name) for name in keys} == keys
    assert torch.equal(logits(load_head(tmp_path, target.source.spec).head, target), logits(head, target))


def test_a_window_that_no_context_reaches_is_dropped_unless_it_makes_a_block_causal(target, tmp_path):
    for method, window in (("eagle3", None), ("dflash", 10**6)):
        export(tmp_path / method, target, "vllm", method, as_published=True, sliding_window=10**6)
        assert load_head(tmp_path / method, target.source.spec).head.config.sliding_window == window


def test_is_causal_outranks_the_key_in_dflash_config(target, tmp_path):
    export(tmp_path, target, "vllm", "dflash", as_published=True, **WINDOW)
    edit_config(tmp_path, lambda config: config["dflash_config"].update(causal=False))
    assert not load_head(tmp_path, target.source.spec).head.causal_layers
    edit_config(tmp_path, lambda config: config.update(is_causal=True))
    assert load_head(tmp_path, target.source.spec).head.causal_layers == [0, 1]


def test_sglang_is_told_an_eagle3_heads_window(target):
    head = exports.saved_head(target, "sglang", "eagle3", **WINDOW).head
    assert "--speculative-draft-window-size 8 " in serving_command(head, "sglang", "./head")


@pytest.mark.parametrize(
    ("engine", "method", "options", "message"),
    [
        *((engine, "eagle3", WINDOW, "head.sliding_window null") for engine in ("trtllm", "gguf", "eagle")),
        ("speculators", "dflash", MIXED, "causal too"),
        ("vllm", "dspark", MIXED, "causal too"),
    ],
)
def test_an_engine_that_would_attend_otherwise_is_refused(engine, method, options, message, target):
    with pytest.raises(InputError, match=message):
        support_for(exports.saved_head(target, engine, method, **options).head, engine)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (exports.DFLASH | {"sliding_window": 4}, "larger than head.block_size"),
        (exports.DFLASH | NON_CAUSAL, "needs a window"),
        (exports.DFLASH | WINDOW | {"full_attention_layers": [2]}, "layers 0 to 1"),
        (exports.DFLASH | WINDOW | {"full_attention_layers": [0, 1]}, "not all"),
        ({"kind": "eagle3", "sliding_window": 2}, "train.depth"),
    ],
)
def test_a_window_that_cannot_work_is_refused(options, message, target):
    with pytest.raises(InputError, match=message):
        logits(tiny.head(target, **options), target)
