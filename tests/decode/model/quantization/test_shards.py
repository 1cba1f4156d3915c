"""A rank holds its part of each quantised weight. `test_sharding.py` runs such parts on two real ranks."""

from functools import partial

import pytest
import torch

from decode import InputError
from decode.model.checkpoint import ModelCheckpoint
from decode.model.sharding.fake_mesh import fake_mesh
from tests.support import hybrids, quantised, tiny
from tests.support.quantised import as_block_fp8, as_compressed_tensors, as_modelopt
from tests.support.quantised_kernels import imitate_gpu


def last_shards(folder, twin, dtype="float32"):
    """Returns the second of two ranks' part of a quantised model, and the same part cut from its whole twin."""
    expected = ModelCheckpoint(twin, dtype).load_model()
    with fake_mesh(2) as mesh:
        source = ModelCheckpoint(folder, dtype, tensor_parallel=mesh)
        source.shard.rank = 1
        source.shard.keep_parts(expected)
        return source.load_model(keep_quantized=True), expected


@pytest.mark.parametrize(
    ("save", "write"),
    [
        (
            partial(tiny.save_model, family="qwen2", **quantised.LLAMA),
            partial(as_compressed_tensors, preset="W4A16_ASYM"),
        ),
        (
            partial(hybrids.save, family="lfm2"),
            partial(as_modelopt, algorithm="FP8"),
        ),  # Its in_proj has three sections.
    ],
)
def test_scales_and_zero_points_are_cut_with_their_values(save, write, tmp_path):
    save(tmp_path / "model")
    twin = write(tmp_path / "model")
    found, expected = last_shards(tmp_path / "model", twin)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_a_part_goes_to_its_kernel(tmp_path, monkeypatch):
    imitate_gpu(monkeypatch, (10, 0))
    folder = tiny.save_model(tmp_path / "model", "deepseek_v3", **quantised.DEEPSEEK)
    twin = as_modelopt(folder, "NVFP4")
    found, expected = (model.model.layers[1] for model in last_shards(folder, twin, "bfloat16"))
    assert found.mlp.experts.num_experts == 2
    for name in ("self_attn.q_b_proj", "self_attn.o_proj"):
        weight = found.get_submodule(name).method.dense_weight()
        torch.testing.assert_close(weight, expected.get_submodule(name).weight, atol=1e-3, rtol=0.02)


def test_a_cut_through_a_block_is_refused(tmp_path):
    folder = tiny.save_model(tmp_path / "model", **quantised.LLAMA | {"intermediate_size": 384})
    twin = as_block_fp8(folder)
    message = "down_proj.weight is in block FP8, where 128 of its 384 columns share a scale.* parts of 192"
    with pytest.raises(InputError, match=message):
        last_shards(folder, twin)
