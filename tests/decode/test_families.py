"""A model either decodes exactly as it does in transformers, or is refused by name."""

from contextlib import ExitStack

import pytest
import torch

from decode import InputError, SamplingParams
from decode.drafters.head import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.tree import TreeShape
from tests import tiny
from tests.decode.test_lossless import stock_generate

NO_GQA = {"num_key_value_heads": None, "head_dim": None}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SUPPORTED = {
    "qwen2": {},
    "qwen3": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {"sliding_window": 8},
    "phi3": {},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 2.0},
    "cohere": {},
    "gpt2": NO_GQA,
    "gpt_neox": NO_GQA,
    "gpt_bigcode": NO_GQA,
    "opt": {"ffn_dim": 96, **NO_GQA},
    "deepseek_v3": tiny.DEEPSEEK,
}
REFUSED = {
    "bloom": NO_GQA,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1},  # attention sinks
    "mamba": NO_GQA,
}


@pytest.mark.parametrize("family", SUPPORTED)
def test_family_decodes_as_generate_does(family, tmp_path):
    target = tiny.load(tiny.save_model(tmp_path, family, num_hidden_layers=2, **SUPPORTED[family]), "float32")
    prompts, params = tiny.PROMPTS[1:3], SamplingParams(14, ignore_eos=True)
    plain = tiny.decode(target, None, prompts, params)
    head = HeadDrafter(tiny.head(target, taps=[0, 1, 2]), TreeShape(2, 2, 4))
    drafted = tiny.decode(target, MergedDrafter([head, tiny.Oracle(plain, decoys=True)]), prompts, params)
    assert [r.tokens for r in plain] == [r.tokens for r in drafted] == stock_generate(target, prompts, 14)

    texts, stock = [torch.tensor(r.tokens) for r in plain], target.source.load_model(attn_implementation="eager")
    packed = target.logits(target.read(torch.cat(texts), list(map(len, texts)), [2])[2])
    torch.testing.assert_close(packed, torch.cat([stock(text[None]).logits[0] for text in texts]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", REFUSED)
def test_family_is_refused_by_name(family, tmp_path):
    with pytest.raises(InputError, match=rf"(?i)\({family.replace('_', '')}ForCausalLM\) cannot be decoded"):
        tiny.load(tiny.save_model(tmp_path, family, num_hidden_layers=2, **REFUSED[family]), "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_catches_a_wrong_mask(dtype, llama_folder, monkeypatch):
    tiny.load(llama_folder, dtype)
    causal = property(lambda tree: torch.ones(1, tree.size, tree.size, dtype=torch.bool).tril())
    monkeypatch.setattr(tiny.Tree, "ancestors", causal)
    with pytest.raises(InputError, match="logits in a tree differ"):
        tiny.load(llama_folder, dtype)


def test_context_stays_inside_a_chunk_that_only_the_mask_knows(tmp_path):
    sizes = {"attention_chunk_size": 24, "intermediate_size_mlp": 32, "num_local_experts": 2}
    folder = tiny.save_model(tmp_path, "llama4_text", num_hidden_layers=2, **sizes)
    assert tiny.load(folder, "float32").max_positions == 24


def test_taps_are_the_hidden_states_of_transformers(llama):
    tokens = torch.tensor([tiny.PROMPTS[2]])
    model, outputs = llama.source.load_model(), {}
    for index, module in enumerate([model.model.embed_tokens, *model.model.layers[:-1], model.model.norm]):
        module.register_forward_hook(lambda module, args, out, index=index: outputs.update({index: out}))
    hidden_states = model(tokens, output_hidden_states=True).hidden_states
    features = tiny.read(llama, tokens, range(7))
    torch.testing.assert_close(features, outputs)
    torch.testing.assert_close(features, dict(enumerate(hidden_states)))


def test_reading_runs_no_layer_past_the_deepest_tap(llama):
    tokens, ran = torch.tensor(tiny.PROMPTS[2]), []
    expected = tiny.read(llama, tokens[None], [1, 3])
    with ExitStack() as hooks:
        for index, layer in enumerate(llama.model.model.layers):
            hooks.enter_context(layer.register_forward_hook(lambda *_, index=index: ran.append(index)))
        features = llama.read(tokens, [len(tokens)], [1, 3])
    assert ran == [0, 1, 2]
    torch.testing.assert_close(features, {tap: expected[tap][0] for tap in (1, 3)})
