"""Counts a hybrid's recurrent memory on fake tensors, at the sizes of released models."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM

from decode.kv_cache.recurrent_store import RecurrentStore
from decode.model.layers.recurrent_layers import RecurrentLayers

BATCH_SIZE = 32


@pytest.mark.parametrize(
    ("hidden_size", "value_heads", "state_mib"),
    [(1024, 16, 1), (4096, 32, 2), (4096, 64, 4)],
    ids=["0.8B", "9B", "397B"],
)
def test_a_tree_of_16_nodes_adds_less_than_a_third_to_the_state_of_qwen3_5(hidden_size, value_heads, state_mib):
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    widths = {"hidden_size": hidden_size, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, **heads, **widths)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        store = RecurrentStore(RecurrentLayers(config, model.model.layers).layout, BATCH_SIZE)
        store.reserve(BATCH_SIZE)
        plain = store.nbytes
        store.reserve(16 * BATCH_SIZE)
    assert store.layers[0].states[0].nbytes == state_mib * 2**20
    assert plain < store.nbytes < 1.3 * plain
