"""A target whose layers are split between two ranks computes what a whole one does."""

import json
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GraniteMoeHybridConfig

from tests.support import hybrids, quantised, shards, tiny
from tests.support.families import SUPPORTED
from tests.support.processes import started

pytestmark = pytest.mark.slow

RANKS = 2
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}  # Half of each has whole groups of int8 weights.
QUANTISERS = {"block FP8": quantised.as_block_fp8, "NVFP4": partial(quantised.as_modelopt, algorithm="NVFP4")}
# Each case has a family, changes to its config, and arguments of `ModelCheckpoint`.
CASES = {
    "fused": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
    "int8": ("qwen3", WIDE, {"weights": "int8"}),
    "fused with a window": ("qwen3", SUPPORTED["qwen3"], {}),
    "llama4_text": ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 32, "use_qk_norm": False}, {}),
    "one KV head": ("qwen2", {"num_key_value_heads": 1}, {}),
    "odd heads": ("llama", {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1}, {}),
    "odd MLP": ("llama", {"intermediate_size": 47}, {}),
    **{
        family: (family, SUPPORTED[family], {})
        for family in ("qwen3_moe", "deepseek_v3", "gpt_oss", "phi3", "gpt_neox", "gemma4", "mistral3")
    },
    **{family: (family, {}, {}) for family in ("qwen3_5", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2")},
    **dict.fromkeys(QUANTISERS, ("deepseek_v3", quantised.DEEPSEEK, {})),
}
if not GraniteMoeHybridConfig.base_model_tp_plan:  # transformers 5.17 has none
    del CASES["granitemoehybrid"]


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
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


@pytest.fixture(scope="module")
def observed(folder):
    """Returns what one process and each of two ranks observed, by case."""
    cases = {
        name: {"folder": save(folder / str(index), family, changes), **options}
        for index, (name, (family, changes, options)) in enumerate(CASES.items())
    }
    for name, quantise in QUANTISERS.items():
        quantise(Path(cases[name]["folder"]))
    if find_spec("peft"):
        adapters = import_module("tests.support.adapters")
        adapters.save_adapter(folder / "adapter", cases["fused"]["folder"])
        cases["adapter"] = cases["fused"] | {"adapter": str(folder / "adapter")}
    for rank in range(RANKS):
        tiny.save_model(folder / f"only on rank {rank}", seed=rank, num_hidden_layers=1)
    (folder / "cases.json").write_text(json.dumps(cases))
    with ExitStack() as stack:
        ranks = [stack.enter_context(started("-m", shards.__name__, folder, rank, RANKS)) for rank in range(RANKS)]
        whole = {name: shards.observe(**case) for name, case in cases.items()}
        for rank in ranks:
            status, output = rank.finish()
            assert status == 0, output
    parts = [torch.load(folder / f"rank{rank}.pt") for rank in range(RANKS)]
    return {name: (whole[name], *(part[name] for part in parts)) for name in cases}


@pytest.mark.parametrize("case", [*CASES, "adapter"])
def test_two_ranks_compute_what_one_does(case, observed):
    if case == "adapter":
        pytest.importorskip("peft")
    whole, first, second = observed[case]
    torch.testing.assert_close(first["results"], second["results"], atol=0, rtol=0)
    tolerance = 0.05 if case == "int8" else 2e-4  # An input that lies between two int8 values may go either way.
    torch.testing.assert_close(first["results"], whole["results"], atol=tolerance, rtol=1e-4)
    assert first["identity"] == second["identity"] == whole["identity"]
    assert first["weight bytes"] == second["weight bytes"] < whole["weight bytes"]


@pytest.mark.parametrize(
    ("case", "kv_heads"), [("fused", 1), ("one KV head", 1), ("odd heads", 1), ("gpt_oss", 1), ("deepseek_v3", 2)]
)
def test_a_rank_caches_only_its_own_heads(case, kv_heads, observed):
    _, first, second = observed[case]
    assert first["kv heads"] == second["kv heads"] == [kv_heads] * 2


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_next", "nemotron_h", "lfm2"])
def test_a_rank_keeps_half_of_each_recurrent_state(case, observed):
    whole, first, _ = observed[case]
    assert [RANKS * channels for channels in first["recurrent channels"]] == whole["recurrent channels"] != []


@pytest.mark.parametrize("rank", range(RANKS))
def test_ranks_with_different_models_are_refused(rank, observed, folder):
    assert "ranks get different logits" in (folder / f"refusal{rank}.txt").read_text()
