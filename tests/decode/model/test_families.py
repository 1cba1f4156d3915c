"""A model either decodes exactly as it does in transformers, or is refused by name."""

import json
from contextlib import ExitStack

import pytest
import torch
from transformers.models.gemma import modeling_gemma

from decode import InputError, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.lm.layer_skip import SelfSpeculativeDrafter
from decode.drafters.merged import MergedDrafter
from decode.engine.engine import Engine
from decode.kv_cache.cache import KVStore
from decode.model.checkpoint import ModelCheckpoint
from heads.formats.llama_config import write_layer_keys
from tests.support import tiny
from tests.support.families import NO_GQA, SUPPORTED
from tests.support.reference import hf_generate

REFUSED = [
    ("bloom", NO_GQA, "only 0 of its 2 layers use our attention"),
    ("mamba", NO_GQA, "layers of the type|only 0 of its 2 layers"),
    ("lfm2", {"layer_types": ["conv", "conv"]}, "none of its layers has attention"),
    ("qwen3_next", {"full_attention_interval": 2, "hidden_act": "gelu"}, "convolutions have the activation gelu"),
    ("olmo_hybrid", {}, "layers of the type linear_attention"),
    ("falcon_h1", {}, "layers of the type hybrid"),
    ("deepseek_v32", tiny.DEEPSEEK, r"sparse attention \(`index_topk`\)"),
    ("glm_moe_dsa", tiny.DEEPSEEK, r"sparse attention \(`index_topk`\)"),
    ("bert", {"is_decoder": True}, "does not read tokens as a decoder does"),
    ("doge", {}, "builds its own attention mask"),
    ("llama", {"is_causal": False}, "not causal"),
    ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
    ("llama", {"per_layer_config": {1: {"max_position_embeddings": 9}}}, "layers differ in max_position"),
]
LLAMA_4 = {"intermediate_size_mlp": 32, "num_local_experts": 2}


def save_config(folder, family, **changes):
    """Saves a model without its weights."""
    tiny.model_config(family, **{"num_hidden_layers": 2} | changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", SUPPORTED)
def test_family_decodes_as_generate_does(family, tmp_path):
    target = tiny.load(tiny.save_model(tmp_path, family, num_hidden_layers=2, **SUPPORTED[family]), "float32")
    prompts, params = tiny.PROMPTS[1:3], SamplingParams(14, ignore_eos=True)
    plain = tiny.decode(target, None, prompts, params)
    head = HeadDrafter(tiny.head(target, taps=[0, 1, 2]), TreeShape(2, 2, 4))
    drafters = [head, SelfSpeculativeDrafter([0], 2, 0), tiny.Oracle(plain, decoys=True)]
    drafted = tiny.decode(target, MergedDrafter(drafters), prompts, params)
    assert [r.tokens for r in plain] == [r.tokens for r in drafted] == hf_generate(target, prompts, 14)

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


@pytest.mark.parametrize(("family", "changes", "reason"), REFUSED, ids=[case[0] for case in REFUSED])
def test_family_is_refused_by_name_without_its_weights(family, changes, reason, tmp_path):
    save_config(tmp_path, family, **changes)
    for dtype in ("float32", "bfloat16"):
        with pytest.raises(InputError, match=rf"(ForCausalLM|LMHeadModel)\) cannot be decoded here: .*({reason})"):
            ModelCheckpoint(tmp_path, dtype)


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ({"indices": torch.zeros(1)}, r"sparse attention \(`indices`\)"),
        ({"position_bias": torch.zeros(1)}, "`position_bias`"),
        ({"is_causal": False}, "not causal"),
        ({"brand_new": 0}, r"unknown attention option \(`brand_new`\)"),
    ],
)
def test_an_attention_option_is_refused_before_and_after_loading(option, reason, tmp_path, monkeypatch):
    source = ModelCheckpoint(tiny.save_model(tmp_path, "gemma", num_hidden_layers=1), "bfloat16")
    forward = modeling_gemma.GemmaAttention.forward
    monkeypatch.setattr(modeling_gemma.GemmaAttention, "forward", lambda *args, **rest: forward(*args, **rest | option))
    with pytest.raises(InputError, match=reason):
        ModelCheckpoint(tmp_path)
    with pytest.raises(InputError, match=reason):
        tiny.load_target(source)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("hyperclovax", {"logits_scaling": 1.05}), ("llama", {"final_logit_softcapping": 30.0})],
    ids=["a scale that we would invert", "a cap that the model ignores"],
)
def test_a_slight_difference_after_the_output_layer_is_refused(family, changes, dtype, tmp_path):
    with pytest.raises(InputError, match="transforms its logits around lm_head"):
        tiny.load(tiny.save_model(tmp_path, family, num_hidden_layers=1, **changes), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_catches_a_path_that_is_not_committed(dtype, llama_folder, monkeypatch):
    monkeypatch.setattr(KVStore, "move", lambda *_: None)
    with pytest.raises(InputError, match="logits after an accepted path differ"):
        tiny.load(llama_folder, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_catches_a_wrong_mask(dtype, llama_folder, monkeypatch):
    tiny.load(llama_folder, dtype)
    causal = property(lambda tree: torch.ones(1, tree.size, tree.size, dtype=torch.bool).tril())
    monkeypatch.setattr(tiny.Tree, "ancestors", causal)
    with pytest.raises(InputError, match="logits in a tree differ"):
        tiny.load(llama_folder, dtype)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama4_text", {"attention_chunk_size": 24, **LLAMA_4}),
        ("olmoe", {"sliding_window": 24, "num_experts": 2, "num_experts_per_tok": 1}),
    ],
    ids=["only in the mask", "only in the option"],
)
def test_context_stays_inside_a_window_on_which_mask_and_option_disagree(family, changes, tmp_path):
    folder = tiny.save_model(tmp_path, family, num_hidden_layers=2, **changes)
    assert tiny.load(folder, "float32").max_positions == 24


def test_packed_texts_are_read_rightly_where_queries_are_scaled_by_row(tmp_path):
    sizes = {"floor_scale": 24, "no_rope_layers": [0, 1], **LLAMA_4}
    target = tiny.load(tiny.save_model(tmp_path, "llama4_text", num_hidden_layers=2, **sizes), "float32")
    assert target.max_positions == 24
    text = torch.tensor(tiny.PROMPTS[4])
    packed = target.read(text.repeat(3), [len(text)] * 3, [2])[2]
    torch.testing.assert_close(packed, target.hidden_states_of_one(text, 2).repeat(3, 1), atol=1e-4, rtol=0)


def test_a_head_takes_the_rope_of_the_full_attention_layers(tmp_path):
    full = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
    ropes = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}, "full_attention": full}
    save_config(tmp_path, "gemma3_text", rope_parameters=ropes, layer_types=list(ropes))
    assert ModelCheckpoint(tmp_path).spec.rope == full


def test_a_head_takes_the_largest_size_of_layers_that_differ(tmp_path):
    sizes = {"vocab_size_per_layer_input": tiny.VOCAB_SIZE, "num_kv_shared_layers": 0, "intermediate_size": [32, 128]}
    listed = save_config(tmp_path / "listed", "gemma3n_text", activation_sparsity_pattern=[0.0] * 2, **sizes)
    overridden = save_config(tmp_path / "overridden", "llama", per_layer_config={1: {"intermediate_size": 128}})
    assert [ModelCheckpoint(folder).spec.intermediate_size for folder in (listed, overridden)] == [128, 128]


def test_longrope_limits_decoding_but_not_the_context_that_an_export_states(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    sizes = {"rope_parameters": rope, "original_max_position_embeddings": 64, "num_hidden_layers": 2}
    target = tiny.load(tiny.save_model(tmp_path, "phi3", **sizes), "float32")
    assert target.max_positions == 64
    assert write_layer_keys(tiny.head(target, taps=[0, 1, 2]))["max_position_embeddings"] == 320


def test_an_invalid_config_is_refused_with_its_field(tmp_path):
    path = save_config(tmp_path, "llama") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": [32, 64]}))
    with pytest.raises(InputError, match=r"is not valid: .*intermediate_size"):
        ModelCheckpoint(tmp_path)


def test_a_config_from_which_transformers_cannot_build_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"transformers cannot build .* \(TypeError"):
        ModelCheckpoint(save_config(tmp_path, "ministral", head_dim=None))


def test_a_model_that_ignores_positions_is_refused_in_half_precision_too(tmp_path):
    sizes = {"decoder_layers": 2, "encoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, **NO_GQA}
    with pytest.raises(InputError, match="ignores `position_ids`"):
        tiny.load(tiny.save_model(tmp_path, "plbart", num_hidden_layers=2, **sizes), "bfloat16")


def test_taps_are_the_hidden_states_of_transformers(llama):
    tokens = torch.tensor([tiny.PROMPTS[2]])
    model, outputs = llama.source.load_model(), {}
    for index, module in enumerate([model.model.embed_tokens, *model.model.layers[:-1], model.model.norm]):
        module.register_forward_hook(lambda module, args, out, index=index: outputs.update({index: out}))
    expected = model(tokens, output_hidden_states=True).hidden_states
    hidden_states = tiny.read(llama, tokens, range(7))
    torch.testing.assert_close(hidden_states, outputs)
    torch.testing.assert_close(hidden_states, dict(enumerate(expected)))


def test_reading_runs_no_layer_past_the_deepest_tap(llama):
    tokens, ran = torch.tensor(tiny.PROMPTS[2]), []
    expected = tiny.read(llama, tokens[None], [1, 3])
    with ExitStack() as hooks:
        for index, layer in enumerate(llama.model.model.layers):
            hooks.enter_context(layer.register_forward_hook(lambda *_, index=index: ran.append(index)))
        hidden_states = llama.read(tokens, [len(tokens)], [1, 3])
    assert ran == [0, 1, 2]
    torch.testing.assert_close(hidden_states, {tap: expected[tap][0] for tap in (1, 3)})
