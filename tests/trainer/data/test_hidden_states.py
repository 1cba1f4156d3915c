"""Tests that training reads the target through the fused layers, and gets the model's own hidden states from them."""

from dataclasses import replace

import pytest
import torch

from spec_kernels.training.varlen_attention import VarlenMetadata
from tests.support import tiny
from tests.support.guards import NoCopies, NoValueDependence
from trainer.data.collate import collate
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.shards import Sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy warns on masked lanes.

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 80}
TEXTS = [[5, 9, 77], list(range(10, 22)), [8, 3] * 3]
TAPS = [0, 1, 2]


def two_layers(folder, family="llama", **changes):
    return tiny.load(tiny.save_model(folder, family, num_hidden_layers=2, **changes), "float32")


def assert_training_reads_the_models_own_states(target):
    batch = collate([Sample.of(text, [True] * len(text)) for text in TEXTS])
    batch = replace(batch, tokens=batch.tokens.to(target.device))
    source = HiddenStateSource(target, TAPS)
    source.dtype = torch.float32  # Rounding to half precision would hide a small error.
    with target.model.model.register_forward_pre_hook(lambda *_: pytest.fail("transformers' layers ran")):
        found = source.complete(batch, source.cached(batch), torch.float32)
    model = target.source.load_model()
    by_text = [model(batch.tokens.new_tensor([text[:-1]]), output_hidden_states=True).hidden_states for text in TEXTS]
    expected = {tap: torch.cat([hidden_states[tap][0] for hidden_states in by_text]) for tap in TAPS}
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"rope_parameters": YARN}),
    ],
)
def test_each_family(family, changes, tmp_path):
    assert_training_reads_the_models_own_states(two_layers(tmp_path, family, **changes))


def test_each_kind_of_kernel(any_device, tmp_path):
    assert_training_reads_the_models_own_states(two_layers(tmp_path, "qwen3"))


def test_no_layer_runs_past_the_deepest_tap_and_none_waits_for_the_device(reference_only, tmp_path):
    target = two_layers(tmp_path)
    tokens = torch.tensor(TEXTS[1])
    expected = target.read(tokens, [len(tokens)], [1])
    target.fused.layers[1] = replace(target.fused.layers[1], qkv=None)
    metadata = VarlenMetadata.causal([len(tokens)], tokens.device)
    with NoCopies(), NoValueDependence():
        found = target.fused.read(tokens, metadata, [1], target.kv_layers[0].heads)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
