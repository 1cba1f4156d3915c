"""A model either decodes exactly as it does in transformers, or is refused by name."""

from contextlib import ExitStack

import pytest
import torch

from decode import InputError, SamplingParams
from decode.drafters.head import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.drafters.self_speculative import SelfSpeculativeDrafter
from decode.engine import Engine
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
    drafters = [head, SelfSpeculativeDrafter([0], 2, 0), tiny.Oracle(plain, decoys=True)]
    drafted = tiny.decode(target, MergedDrafter(drafters), prompts, params)
    assert [r.tokens for r in plain] == [r.tokens for r in drafted] == stock_generate(target, prompts, 14)

    texts, stock = [torch.tensor(r.tokens) for r in plain], target.source.load_model(attn_implementation="eager")
    packed = target.logits(target.read(torch.cat(texts), list(map(len, texts)), [2])[2])
    torch.testing.assert_close(packed, torch.cat([stock(text[None]).logits[0] for text in texts]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2", "opt"])
def test_a_skipped_layer_leaves_the_others_their_own_pages_and_windows(family, tmp_path):
    """A layer that adds nothing can be skipped at no loss, so every draft is accepted."""
    sizes = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]} if "3" in family else {}
    target = tiny.load(tiny.save_model(tmp_path, family, num_hidden_layers=3, **SUPPORTED[family] | sizes))
    for name, weight in target._layers[1].named_parameters():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj", "c_proj", "fc2")):
            weight.zero_()
    engine = Engine(target, SelfSpeculativeDrafter([1], 3, 0))
    (request,) = engine.complete([engine.request(tiny.PROMPTS[2], SamplingParams(13, ignore_eos=True))])
    assert request.acceptance.length == 4


def test_a_layer_whose_keys_others_share_cannot_be_skipped(tmp_path):
    sizes = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1, "activation_sparsity_pattern": [0.0] * 2}
    sizes |= {"vocab_size_per_layer_input": tiny.VOCAB_SIZE, "hidden_size_per_layer_input": 8}
    target = tiny.load(tiny.save_model(tmp_path, "gemma3n_text", num_hidden_layers=2, **sizes), "float32")
    Engine(target, SelfSpeculativeDrafter([1], 2, 0))
    with pytest.raises(InputError, match=r"cannot run without layers \[0\]"):
        Engine(target, SelfSpeculativeDrafter([0], 2, 0))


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
