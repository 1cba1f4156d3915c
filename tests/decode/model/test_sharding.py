"""A target whose layers are split between two ranks computes what a whole one does."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._subclasses import FakeTensorMode

from decode.model.checkpoint import ModelCheckpoint
from decode.model.sharding.fake_mesh import fake_mesh
from decode.model.target import Target
from tests.support import hybrids, quantised, shards, tiny
from tests.support.families import SUPPORTED
from tests.support.processes import started

RANKS = 2
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}  # Half of each has whole groups of int8 weights.
QUANTISERS = {"block FP8": quantised.as_block_fp8, "NVFP4": partial(quantised.as_modelopt, algorithm="NVFP4")}
# Each case has a family, changes to its config, and arguments of `ModelCheckpoint`.
CASES = {
    "fused": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
    "int8": ("qwen3", WIDE, {"weights": "int8"}),
    "fused with a window": ("qwen3", SUPPORTED["qwen3"], {}),
    "one KV head": ("qwen2", {"num_key_value_heads": 1}, {}),
    "odd heads": ("llama", {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1}, {}),
    "odd MLP": ("llama", {"intermediate_size": 47}, {}),
    **{
        family: (family, SUPPORTED[family], {})
        for family in ("qwen3_moe", "deepseek_v3", "gpt_oss", "phi3", "gpt_neox", "gemma4", "qwen3_vl")
    },
    **{family: (family, {}, {}) for family in ("qwen3_5", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2")},
    **dict.fromkeys(QUANTISERS, ("deepseek_v3", quantised.DEEPSEEK, {})),
}


def save(folder, family, changes):
    """Biases start at zero, which would hide one that both ranks add."""
    if {family, f"{family}_text"} & set(hybrids.FAMILIES):
        hybrids.save(folder, family, **changes)
    else:
        tiny.save_model(folder, family, **{"num_hidden_layers": 2} | changes)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("bias"):
            weight.normal_(std=0.3)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    """Returns what one process and each of two ranks observed, by case."""
    folder = tmp_path_factory.mktemp("shards")
    cases = {
        name: {"folder": save(folder / str(index), family, changes), **options}
        for index, (name, (family, changes, options)) in enumerate(CASES.items())
    }
    for name, quantise in QUANTISERS.items():
        quantise(Path(cases[name]["folder"]))
    (folder / "cases.json").write_text(json.dumps(cases))
    with ExitStack() as stack:
        ranks = [stack.enter_context(started("-m", shards.__name__, folder, rank, RANKS)) for rank in range(RANKS)]
        whole = {name: shards.observe(**case) for name, case in cases.items()}
        for rank in ranks:
            status, output = rank.finish()
            assert status == 0, output
    parts = [torch.load(folder / f"rank{rank}.pt") for rank in range(RANKS)]
    return {name: (whole[name], *(part[name] for part in parts)) for name in cases}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_compute_what_one_does(case, observed):
    whole, first, second = observed[case]
    torch.testing.assert_close(first["results"], second["results"], atol=0, rtol=0)
    tolerance = 0.05 if case == "int8" else 2e-4  # An input that lies between two int8 values may go either way.
    torch.testing.assert_close(first["results"], whole["results"], atol=tolerance, rtol=1e-4)
    assert first["identity"] == second["identity"] == whole["identity"]
    assert first["weight bytes"] == second["weight bytes"] < whole["weight bytes"]


def test_a_shard_is_built_and_read_on_fake_tensors(tmp_path):
    tiny.save_model(tmp_path, num_hidden_layers=2)
    with fake_mesh(4) as mesh:
        source = ModelCheckpoint(tmp_path, tensor_parallel=mesh)
        with FakeTensorMode(allow_non_fake_inputs=True):
            target = Target(source, source.build_model())
            hidden_states = target.read(torch.zeros(9, dtype=torch.int64), [4, 5], [2])
    assert hidden_states[2].shape == (9, 64)
    assert target.model.model.layers[0].mlp.down_proj.weight.shape == (64, 96 // 4)
    assert [layer.heads for layer in target.kv_layers] == [1, 1]
