"""Tests the loading path of a GPU, with the meta device or the CPU in its place."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from decode.eval.selftest.decoding import RandomCheckpoint
from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.fused_llama import FusedLlama
from decode.model.loading import loader
from decode.model.loading.merged_loading import can_load_merged, load_merged
from spec_kernels import AttentionOptions
from tests.support import tiny

META = torch.device("meta")
MODELS = [("llama", {}), ("qwen2", {"tie_word_embeddings": True}), ("mistral", {"sliding_window": 20})]


class Allocations(TorchDispatchMode):
    """Adds up the bytes that copies from the host, and joins, allocate on the meta device."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_upload = op is torch.ops.aten._to_copy.default and args[0].is_cpu
        if (is_upload or op is torch.ops.aten.cat.default) and result.is_meta:
            self.bytes += result.nbytes
        return result


@pytest.mark.parametrize(("family", "changes"), MODELS)
def test_loading_and_fusing_allocate_each_weight_once_on_the_device(family, changes, tmp_path):
    folder = tiny.save_model(tmp_path, family, **changes)
    stock = ModelCheckpoint(folder, "bfloat16").load_model()
    source = ModelCheckpoint(folder, "bfloat16", devices=[META])
    assert can_load_merged(source)
    with Allocations() as allocations:
        model = load_merged(source)
        fused = FusedLlama(model.get_decoder(), [AttentionOptions(1.0)] * source.num_layers, None)
    assert allocations.bytes == sum(tensor.nbytes for tensor in [*stock.parameters(), *stock.buffers()])
    assert all(tensor.is_meta for tensor in [*model.parameters(), *model.buffers(), fused.layers[-1].qkv.weight])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "changes"), MODELS)
def test_the_merged_model_is_the_stock_one_and_passes_the_check(family, changes, dtype, tmp_path, monkeypatch):
    source = ModelCheckpoint(tiny.save_model(tmp_path, family, **changes), dtype)
    tokens = torch.tensor([tiny.PROMPTS[2]])
    torch.testing.assert_close(load_merged(source)(tokens).logits, source.load_model()(tokens).logits)

    monkeypatch.setattr(loader, "can_load_packed", lambda source: False)
    monkeypatch.setattr(loader, "can_load_merged", lambda source: True)
    target = loader.load_target(source)
    assert target.fused and target.dtype == source.dtype


def test_an_adapter_is_merged_before_the_projections_are(llama_folder, tmp_path):
    adapters = pytest.importorskip("tests.support.adapters")
    adapted = adapters.save_adapter(tmp_path, llama_folder)
    model = load_merged(ModelCheckpoint(llama_folder, "float32", adapter=tmp_path))
    torch.testing.assert_close(model(adapters.TOKENS).logits, adapted(adapters.TOKENS).logits, atol=1e-3, rtol=0)


def test_a_model_without_files_is_built_on_its_device(llama):
    assert not can_load_merged(RandomCheckpoint(llama.source.config, torch.bfloat16, META))
