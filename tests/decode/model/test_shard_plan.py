"""What one rank of several plans, refuses, reads and holds. One process stands for it, with no peers."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from decode import InputError
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.merged_loading import load_merged
from decode.model.sharding.cut import Cut
from decode.model.sharding.fake_mesh import fake_mesh
from decode.model.target import Target
from tests.support import tiny
from tests.support.families import SUPPORTED

META = torch.device("meta")
SMOLLM_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}


def checkpoint(folder, family="llama", options=None, **changes):
    """Describes a model that has only its config."""
    tiny.model_config(family, **{"num_hidden_layers": 2} | changes).save_pretrained(folder)
    return ModelCheckpoint(folder, tokenizer=tiny.tokenizer(), **options or {})


@pytest.mark.parametrize(
    ("family", "changes", "options", "size", "reason"),
    [
        ("gpt2", SUPPORTED["gpt2"], {}, 2, "transformers has no plan for its family"),
        ("llama", {}, {}, 5, "number of heads is 4, which 5 ranks .* number of outputs of gate_proj is 96"),
        ("llama", {}, {"devices": [torch.device("cpu"), META]}, 2, "either tensor parallelism or pipeline"),
        ("t5", {}, {}, 2, "it is an encoder-decoder"),
    ],
)
def test_a_refusal_names_the_model_and_the_cause(family, changes, options, size, reason, tmp_path):
    source = checkpoint(tmp_path, family, options, **changes)
    with pytest.raises(InputError, match=rf"{tmp_path.name} \({family}\) cannot be split among {size} .*{reason}"):
        source.plan_shards(size)


@pytest.mark.parametrize(
    ("family", "changes", "size", "block", "reason"),
    [
        ("llama", SMOLLM_HEADS, 2, "self_attn", "number of heads is 9"),
        ("llama", SMOLLM_HEADS | {"num_attention_heads": 6}, 2, "self_attn", "number of KV heads is 3"),
        ("qwen3_moe", SUPPORTED["qwen3_moe"] | {"num_experts": 3}, 2, "mlp.experts", "number of experts is 3"),
    ],
)
def test_a_block_that_does_not_divide_stays_whole(family, changes, size, block, reason, tmp_path):
    plan = checkpoint(tmp_path, family, **changes).plan_shards(size)
    assert list(plan.reasons) == [block] and reason in plan.reasons[block]
    assert not any(block in name for name in plan.cuts)


def test_deepseek_sums_its_routed_and_shared_experts_once(tmp_path):
    blocks = checkpoint(tmp_path, "deepseek_v3", **tiny.DEEPSEEK).plan_shards(2).blocks
    summed = [f"{name}:{part}" for name, block in blocks.items() for part in block.summed if "layers.1.mlp" in name]
    assert summed == ["model.layers.1.mlp:"]


def test_ranks_beyond_the_kv_heads_hold_the_head_that_their_queries_read(tmp_path):
    with fake_mesh(4) as mesh:
        shard = checkpoint(tmp_path, options={"tensor_parallel": mesh}).shard
    cuts = shard.plan.blocks["model.layers.0.self_attn"].cuts
    kv_head_of_query = torch.tensor([0, 0, 1, 1])
    for shard.rank in range(4):
        assert shard.take(kv_head_of_query, cuts["q_proj"]) == shard.take(torch.arange(2), cuts["k_proj"])


def test_each_section_is_split_by_itself():
    assert Cut(0, 2, (1, 2)).take(torch.arange(12), 1).tolist() == [2, 3, 8, 9, 10, 11]


def test_only_a_ranks_own_experts_are_read(tmp_path):
    tiny.save_model(tmp_path, "qwen3_moe", num_hidden_layers=1, **SUPPORTED["qwen3_moe"])
    whole = ModelCheckpoint(tmp_path).load_model()
    with fake_mesh(2) as mesh:
        shard = ModelCheckpoint(tmp_path, tensor_parallel=mesh).shard
        model = shard.reader_of(type(whole), whole.config).from_pretrained(tmp_path)
    read = model.model.layers[0].mlp.experts.gate_up_proj.to_local()
    expected = whole.model.layers[0].mlp.experts.gate_up_proj[:2]
    assert torch.equal(read, expected) and read.untyped_storage().nbytes() == expected.nbytes


def test_a_shard_is_merged_on_the_host_and_moved_to_its_device(llama_folder):
    with fake_mesh(2) as mesh:
        source = ModelCheckpoint(llama_folder, "bfloat16", devices=[META], tensor_parallel=mesh)
        model = load_merged(source)
    merged = model.model.layers[0].self_attn.q_proj.merged.weight
    assert merged.shape == ((4 + 2 + 2) * 16 // 2, 64)
    assert all(tensor.is_meta for tensor in [merged, *model.parameters(), *model.buffers()])


def test_a_shard_is_built_and_read_on_fake_tensors(tmp_path):
    with fake_mesh(4) as mesh:
        source = checkpoint(tmp_path, options={"tensor_parallel": mesh})
        with FakeTensorMode(allow_non_fake_inputs=True):
            target = Target(source, source.build_model())
            hidden_states = target.read(torch.zeros(9, dtype=torch.int64), [4, 5], [2])
    assert hidden_states[2].shape == (9, 64)
    assert target.model.model.layers[0].mlp.down_proj.weight.shape == (64, 96 // 4)
    assert [layer.heads for layer in target.kv_layers] == [1, 1]
