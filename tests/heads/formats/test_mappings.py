"""Pins each engine's tensor names, shapes and config keys, as its source has them. tests/engines runs the engines."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from decode import InputError
from heads.formats.export import write_head
from heads.formats.load import SIDECAR, load_head
from tests.support import exports, tiny
from tests.support.exports import edit_config, export, read_config, read_tensors

D = 64
V = 300


def layer(prefix, inputs=D, inner=96, norms=("input_layernorm", "post_attention_layernorm"), qk_norm=False):
    shapes = {"self_attn.q_proj": [D, inputs], "self_attn.k_proj": [32, inputs], "self_attn.v_proj": [32, inputs]}
    shapes |= {"self_attn.o_proj": [D, D], "mlp.gate_proj": [inner, D], "mlp.up_proj": [inner, D]}
    shapes |= {"mlp.down_proj": [D, inner]} | {norm: [D] for norm in norms}
    if qk_norm:
        shapes |= {"self_attn.q_norm": [16], "self_attn.k_norm": [16]}
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def linear(name, outputs, inputs):
    return {f"{name}.weight": [outputs, inputs], f"{name}.bias": [outputs]}


def eagle3(prefix, fc_norms=3):
    norms = ("input_layernorm", "post_attention_layernorm", "hidden_norm")
    own = {"fc.weight": [D, 3 * D], "norm.weight": [D]} | {f"fc_norm.{n}.weight": [D] for n in range(fc_norms)}
    return layer(prefix, 2 * D, 80, norms) | own | MAPPED


def hydra(first, second, output):
    shapes = {}
    for n in range(3):
        for part in ("linear", "res_connection"):
            shapes |= linear(f"hydra_mlp.{n}.{first}.{part}", D, (n + 2) * D)
        shapes |= linear(f"hydra_mlp.{n}.{second}.linear", D, D) | linear(f"hydra_lm_head.{n}{output}", V, D)
    return shapes


def medusa(block, output):
    shapes = {}
    for depth in range(3):
        shapes |= linear(block.format(depth), D, D) | {output.format(depth): [V, D]}
    return shapes


MAPPED = {"lm_head.weight": [200, D], "d2t": [200], "t2d": [V]}
EAGLE = layer("layers.0.", norms=["post_attention_layernorm"]) | linear("fc", D, 2 * D)
DFLASH = layer("layers.0.", qk_norm=True) | layer("layers.1.", qk_norm=True)
DFLASH |= {"fc.weight": [D, 3 * D], "hidden_norm.weight": [D], "norm.weight": [D]}
DSPARK = DFLASH | MAPPED | linear("confidence_head.proj", 1, D + 8)
DSPARK |= {"markov_head.markov_w1.weight": [V, 8], "markov_head.markov_w2.weight": [200, 8]}
DFLASH2 = DFLASH | {f"candidate_selector.{name}_codebook": [V, 8] for name in ("predecessor", "successor")}
DFLASH2["candidate_selector.hidden_projection.weight"] = [8, D]
for convolution in ("0.attention_conv", "0.mlp_conv", "1.attention_conv", "1.mlp_conv"):
    DFLASH2[f"layers.{convolution}.base_kernel"] = [2, 2, D]
    DFLASH2[f"layers.{convolution}.kernel_projection.weight"] = [2 * 2 * D // 8, D]
PREFIX = layer("prefix_embeding_layer.layers.0.") | {"prefix_embeding_layer.norm.weight": [D]}

LLAMA = {
    **{"hidden_size": D, "vocab_size": V, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu"},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}
EAGLE3_SWITCHES = {"fc_norm": True, "norm_output": True, "norm_before_fc": False, "norm_before_residual": False}
EAGLE3_KEYS = {
    **LLAMA,
    **EAGLE3_SWITCHES,
    **{"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1},
    **{"draft_vocab_size": 200, "intermediate_size": 80, "eagle_aux_hidden_state_layer_ids": [1, 3, 5]},
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 4], "use_aux_hidden_state": True},
}
EAGLE_KEYS = LLAMA | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "bias": False}
DFLASH_KEYS = {
    **LLAMA,
    **{"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2, "block_size": 4},
    **{"num_target_layers": 8, "layer_types": ["full_attention"] * 2, "draft_vocab_size": None},
    "dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 2, 4]},
}
DFLASH2_KEYS = DFLASH_KEYS | {
    "architectures": ["DFlash2DraftModel"],
    "dflash_config": {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 4},
}
BLOCK_KEYS = {
    **{"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [1, 3, 5], "draft_vocab_size": 200},
    **{"block_size": 4, "mask_token_id": 7, "sample_from_anchor": False},
    "transformer_layer_config": LLAMA | {"model_type": "qwen3", "num_hidden_layers": 2},
}
DSPARK_KEYS = BLOCK_KEYS | {"speculators_model_type": "dspark", "sample_from_anchor": True, "markov_rank": 8}
HYDRA_KEYS = {"hydra_num_heads": 3, "hydra_num_layers": 2, "grounded_heads": True, "hidden_state_offset": 0}

PINNED = {
    **{(engine, "eagle3"): (eagle3("midlayer."), EAGLE3_KEYS) for engine in ("vllm", "sglang", "trtllm")},
    **{(engine, "dflash"): (DFLASH, DFLASH_KEYS) for engine in ("sglang", "trtllm")},
    **{(engine, "dspark"): (DSPARK, DSPARK_KEYS) for engine in ("vllm", "speculators")},
    **{(engine, "dflash2"): (DFLASH2, DFLASH2_KEYS) for engine in ("vllm", "sglang")},
    ("vllm", "dflash"): (DFLASH | MAPPED, DFLASH_KEYS | {"draft_vocab_size": 200}),
    ("vllm", "eagle"): (EAGLE, EAGLE_KEYS),
    ("vllm", "medusa"): (
        medusa("blocks.{}.layers.0", "lm_heads.{}.weight"),
        {"architectures": ["MedusaModel"], "model_type": "medusa", "num_heads": 3, "num_hidden_layers": 1}
        | {"medusa_fc_bias": True, "original_lm_head": False, "num_attention_heads": None, "vocab_size": V},
    ),
    ("sglang", "eagle"): (EAGLE, EAGLE_KEYS | {"architectures": ["LlamaForCausalLMEagle"]}),
    ("speculators", "eagle3"): (
        eagle3("layers.0.") | {"embed_tokens.weight": [V, D]},
        {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": [1, 3, 5], **EAGLE3_SWITCHES}
        | {
            "transformer_layer_config": LLAMA | {"model_type": "llama", "num_aux_hidden_states": 3},
            "speculators_config": {"algorithm": "eagle3"},
        },
    ),
    ("speculators", "dflash"): (DFLASH | MAPPED, BLOCK_KEYS),
    ("eagle", "eagle3"): (eagle3("midlayer.", fc_norms=0), LLAMA | {"draft_vocab_size": 200, "rope_scaling": None}),
    ("eagle", "eagle"): (EAGLE, EAGLE_KEYS | {"bias": True}),
    ("medusa", "medusa"): (
        medusa("{}.0.linear", "{}.1.weight"),
        {"medusa_num_heads": 3, "medusa_num_layers": 1, "model_type": None},
    ),
    ("hydra", "hydra"): (hydra(0, 1, ""), HYDRA_KEYS | {"hydra_head_arch": "mlp"}),
    ("hydra", "hydra++"): (hydra(1, 3, ".1") | PREFIX, HYDRA_KEYS | {"hydra_head_arch": "prefix-mlp"}),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


def part_of(config, wanted):
    """Returns the config's values for the keys of `wanted`. A key that must be absent is pinned as None."""
    return {
        key: part_of(config[key], value) if isinstance(value, dict) else config.get(key)
        for key, value in wanted.items()
    }


@pytest.mark.parametrize(("engine", "method"), exports.PAIRS)
def test_names_shapes_and_keys_are_the_engines(engine, method, target, tmp_path):
    shapes, keys = PINNED[engine, method]
    export(tmp_path, target, engine, method)
    tensors = read_tensors(tmp_path)
    assert {name: list(tensor.shape) for name, tensor in tensors.items()} == shapes
    assert {tensor.dtype for name, tensor in tensors.items() if "." in name} == {torch.bfloat16}
    assert part_of(read_config(tmp_path), keys) == keys


@pytest.mark.parametrize(
    ("engine", "method", "changes", "message"),
    [
        ("vllm", "hydra", {}, "no vllm export for hydra heads. Choose hydra"),
        ("sglang", "medusa", {}, "Choose vllm or medusa"),
        ("trtllm", "eagle", {}, "no trtllm export"),
        ("vllm", "eagle", {"kind": "mtp"}, "did not come with its target. Serve it with"),
        ("vllm", "eagle", {"bias": True}, "head.bias false"),
        ("vllm", "eagle3", {"taps": [0, 3, 5]}, "head.taps from 1 to 7"),
        ("sglang", "dflash", {"taps": [3, 8]}, "head.taps from 1 to 7"),
        ("trtllm", "eagle3", {"taps": [3]}, "two or more"),
        ("sglang", "eagle3", {"norm_before_residual": True}, "SGLang cannot run.*norm_before_residual"),
        ("trtllm", "dflash", {"own_lm_head": True}, "own_lm_head false"),
        ("eagle", "eagle", {"kind": "eagle3"}, r"fc_norm false.*head.taps \[2, 4, 5\]"),
        ("speculators", "dflash", {"anchor_predicts": True}, "anchor_predicts false"),
        ("vllm", "dspark", {"markov_rank": 0}, "markov_rank above 0"),
        ("medusa", "medusa", {"blocks": 2}, "head.blocks 1"),
        ("hydra", "hydra++", {"blocks": 4}, "head.blocks 2"),
    ],
)
def test_a_pair_that_the_engine_cannot_run_is_refused(engine, method, changes, message, target, tmp_path):
    with pytest.raises(InputError, match=message):
        export(tmp_path, target, engine, method, **changes)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("engine", "method", "message"), [("hydra", "hydra", "only targets"), ("vllm", "eagle", "scale")]
)
def test_a_target_that_the_engine_would_misread_is_refused(engine, method, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(tmp_path / "out", tiny.load(tiny.save_model(tmp_path, "gemma2")), engine, method)


@pytest.fixture(scope="module")
def six_heads(tmp_path_factory):
    """Returns a target whose hidden size is not a multiple of its head count. Qwen3 allows that, but not Llama."""
    return exports.save_target(tmp_path_factory.mktemp("qwen3"), family="qwen3", num_attention_heads=6)


@pytest.mark.parametrize(("engine", "method"), [pair for pair in exports.PAIRS if pair[1].startswith(("eagle", "d"))])
def test_transformers_reads_an_exports_layer_or_the_export_is_refused(engine, method, six_heads, tmp_path):
    if method.startswith("eagle"):
        with pytest.raises(InputError, match="not a multiple of the number of attention heads"):
            export(tmp_path, six_heads, engine, method)
        return
    export(tmp_path, six_heads, engine, method)
    config = read_config(tmp_path)
    assert AutoConfig.for_model(**config.get("transformer_layer_config", config)).num_attention_heads == 6


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite", "kimi_k2"])
def test_sglang_is_told_the_taps_of_a_deepseek_like_target_in_its_own_way(family, target, tmp_path, caplog):
    spec = replace(target.source.spec, family=family)

    def written(engine, taps):
        saved = exports.saved_head(target, engine, "eagle3", taps=taps)
        saved.head.target = spec
        write_head(saved, engine, tmp_path, target.source.load_model)
        return read_config(tmp_path)["eagle_config"]["eagle_aux_hidden_state_layer_ids"]

    with pytest.raises(InputError, match=r"train with head.taps \[2, 3, 5\]"):
        written("sglang", [1, 3, 5])
    for engine, taps, ids in [("sglang", [2, 4], [1, 3]), ("sglang", [3, 5], [3, 5]), ("vllm", [1, 3], [0, 2])]:
        assert written(engine, taps) == ids
        (tmp_path / SIDECAR).unlink()
        edit_config(tmp_path, lambda config: config.pop("eagle_aux_hidden_state_layer_ids"))
        assert load_head(tmp_path, spec).head.taps == taps
    assert "SGLang" not in caplog.text
