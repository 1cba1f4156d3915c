"""Pins the GGUF export to llama.cpp's tensor names, shapes and keys. tests/engines runs llama.cpp itself."""

import math
from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from decode import InputError
from heads.formats import llama_cpp
from heads.formats.engines import serving_command, support_for
from heads.formats.export import ExportMismatchError
from heads.formats.load import load_head
from tests.support import exports
from tests.support.exports import export

gguf = pytest.importorskip("gguf")

D = 64
V = 300


def layer(index, inputs=D, inner=96):
    shapes = {"attn_q": [D, inputs], "attn_k": [32, inputs], "attn_v": [32, inputs], "attn_output": [D, D]}
    shapes |= {"ffn_gate": [inner, D], "ffn_up": [inner, D], "ffn_down": [D, inner], "attn_norm": [D], "ffn_norm": [D]}
    return {f"blk.{index}.{name}.weight": shape for name, shape in shapes.items()}


def qk_norms(index):
    return {f"blk.{index}.attn_q_norm.weight": [16], f"blk.{index}.attn_k_norm.weight": [16]}


COMMON = {"fc.weight": [D, 3 * D], "output_norm.weight": [D]}
DRAFT_VOCAB = {"output.weight": [200, D], "d2t": [200]}
EAGLE3 = COMMON | layer(0, 2 * D, 80) | {"blk.0.attn_norm_2.weight": [D]}
DFLASH = COMMON | layer(0) | qk_norms(0) | layer(1) | qk_norms(1) | {"enc.output_norm.weight": [D]}
MARKOV = {"markov_w1.weight": [V, 8], "markov_w2.weight": [200, 8]}
CONFIDENCE = {"conf_proj.weight": [1, D + 8], "conf_proj.bias": [1]}

COMMON_KEYS = {
    **{"context_length": 320, "vocab_size": V, "embedding_length": D, "target_layers": [1, 3, 5]},
    **{
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": pytest.approx(1e-6),
    },
    **{"attention.key_length": 16, "attention.value_length": 16},
    **{"rope.freq_base": 1e4, "rope.dimension_count": 16, "rope.scaling.attn_factor": 1.0},
}
EAGLE3_KEYS = {"block_count": 1, "feed_forward_length": 80, "target_hidden_size": D}
EAGLE3_KEYS |= {"norm_before_residual": False, "norm_before_fc": False}
DFLASH_KEYS = {"block_count": 2, "feed_forward_length": 96, "block_size": 4}
DFLASH_KEYS |= {"sample_from_anchor": False, "has_confidence_head": False}
DSPARK_KEYS = DFLASH_KEYS | {"sample_from_anchor": True, "has_confidence_head": True}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


def read_tensors(folder):
    return llama_cpp.read_gguf_tensors(folder / "head.gguf")


@pytest.mark.parametrize(
    ("method", "changes", "shapes"),
    [
        ("eagle3", {}, EAGLE3 | DRAFT_VOCAB),
        ("eagle3", {"draft_vocab_size": None}, EAGLE3 | {"output.weight": [V, D]}),
        ("eagle3", {"norm_before_fc": True}, EAGLE3 | DRAFT_VOCAB | {"enc.output_norm.weight": [3 * D]}),
        ("dflash", {}, DFLASH | DRAFT_VOCAB),
        ("dflash", {"draft_vocab_size": None}, DFLASH),
        ("dflash", {"draft_vocab_size": None, "own_lm_head": True}, DFLASH | {"output.weight": [V, D]}),
        ("dspark", {}, DFLASH | DRAFT_VOCAB | MARKOV | CONFIDENCE),
        ("dspark", {"confidence": False}, DFLASH | DRAFT_VOCAB | MARKOV),
    ],
)
def test_tensors_have_llama_cpps_names_shapes_and_types(method, changes, shapes, target, tmp_path):
    export(tmp_path, target, "gguf", method, **changes)
    tensors = gguf.GGUFReader(tmp_path / "head.gguf").tensors
    assert {tensor.name: tensor.shape.tolist()[::-1] for tensor in tensors} == shapes
    types = {name: "BF16" if len(shape) == 2 else "F32" for name, shape in shapes.items()}
    if "d2t" in shapes:
        types["d2t"] = "I64"
    assert {tensor.name: tensor.tensor_type.name for tensor in tensors} == types


@pytest.mark.parametrize(
    ("method", "changes", "keys"),
    [
        ("eagle3", {}, EAGLE3_KEYS),
        ("eagle3", {"norm_before_fc": True}, EAGLE3_KEYS | {"norm_before_fc": True}),
        ("eagle3", {"norm_before_residual": True}, EAGLE3_KEYS | {"norm_before_residual": True}),
        ("dflash", {}, DFLASH_KEYS),
        ("dspark", {}, DSPARK_KEYS),
    ],
)
def test_keys_have_llama_cpps_names_values_and_types(method, changes, keys, target, tmp_path):
    kind = export(tmp_path, target, "gguf", method, **changes).config.kind
    fields = gguf.GGUFReader(tmp_path / "head.gguf").fields
    found = {name: field.contents() for name, field in fields.items() if not name.startswith("GGUF.")}
    assert len(set(found.pop("tokenizer.ggml.tokens"))) == V
    expected = {f"{kind}.{name}": value for name, value in (COMMON_KEYS | keys).items()}
    expected |= {"general.architecture": kind, "tokenizer.ggml.model": "llama"}
    if kind == "dflash":
        expected["tokenizer.ggml.mask_token_id"] = 7
    assert found == expected

    ggml_types = {bool: ["BOOL"], int: ["UINT32"], float: ["FLOAT32"], str: ["STRING"], list: ["ARRAY", "INT32"]}
    for name, value in found.items():
        assert [value_type.name for value_type in fields[name].types] == ggml_types[type(value)], name


def test_eagle3_has_its_queries_and_keys_interleaved_and_nothing_else(target, tmp_path):
    head = export(tmp_path, target, "gguf", "eagle3")
    tensors = read_tensors(tmp_path)
    attention = head.midlayer.self_attn
    order = torch.tensor([0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15])
    for name, weight in [("attn_q", attention.q_proj.weight), ("attn_k", attention.k_proj.weight)]:
        assert torch.equal(tensors[f"blk.0.{name}.weight"], weight.unflatten(0, (-1, 16))[:, order].flatten(0, 1))
    assert torch.equal(tensors["blk.0.attn_v.weight"], attention.v_proj.weight)
    assert torch.equal(tensors["blk.0.attn_norm.weight"], head.midlayer.input_layernorm.weight.float())
    assert torch.equal(tensors["blk.0.attn_norm_2.weight"], head.midlayer.hidden_norm.weight.float())


def test_rotating_neighbours_after_interleaving_equals_rotating_halves():
    channels = torch.randn(16)
    angles = torch.rand(8)
    halves = torch.cat([angles, angles])[None, None]
    query = channels[None, None, None]
    ours, _ = apply_rotary_pos_emb(query, query, halves.cos(), halves.sin())
    pairs = torch.view_as_complex(llama_cpp.interleave_rope_pairs(channels, 16).view(8, 2))
    theirs = torch.view_as_real(pairs * torch.polar(torch.ones(8), angles)).flatten()
    torch.testing.assert_close(theirs, llama_cpp.interleave_rope_pairs(ours.flatten(), 16))


def test_dflash_keeps_its_row_order_and_gets_the_targets_rows_for_its_vocabulary(target, tmp_path):
    head = export(tmp_path, target, "gguf", "dflash")
    tensors = read_tensors(tmp_path)
    assert torch.equal(tensors["blk.1.attn_q.weight"], head.layers[1].self_attn.q_proj.weight)
    assert torch.equal(tensors["blk.1.attn_k.weight"], head.layers[1].self_attn.k_proj.weight)
    assert torch.equal(tensors["d2t"], head.token_ids) and not torch.equal(head.token_ids, head.d2t)
    target_rows = target.source.load_model().lm_head.weight[head.token_ids]
    assert torch.equal(tensors["output.weight"], target_rows.bfloat16())


@pytest.mark.parametrize(
    ("rope", "attention_factor"),
    [
        ({"rope_type": "linear"}, 1),
        ({"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 1),
        ({"rope_type": "yarn"}, 1 + 0.1 * math.log(4)),
    ],
)
def test_a_scaled_rope_becomes_a_divisor_for_each_frequency(rope, attention_factor, tmp_path):
    rope = rope | {"rope_theta": 1e4, "factor": 4.0}
    if rope["rope_type"] != "linear":
        rope["original_max_position_embeddings"] = 80
    target = exports.save_target(tmp_path / "target", rope_parameters=rope)
    export(tmp_path, target, "gguf", "eagle3")
    frequencies = 1e4 ** -(torch.arange(8) / 8) / read_tensors(tmp_path)["rope_freqs.weight"]
    torch.testing.assert_close(frequencies, target.source.load_model().model.rotary_emb.inv_freq, atol=0, rtol=1e-5)
    stored = gguf.GGUFReader(tmp_path / "head.gguf").fields["eagle3.rope.scaling.attn_factor"]
    assert stored.contents() == pytest.approx(attention_factor)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("eagle", {}, "no gguf export for eagle heads. Choose vllm"),
        ("medusa", {}, "no gguf export for medusa heads"),
        ("hydra++", {}, "no gguf export for hydra"),
        ("eagle", {"kind": "mtp"}, "no gguf export for an MTP head"),
        ("eagle3", {"fc_norm": True}, "llama.cpp cannot run this head.*head.fc_norm false"),
        ("eagle3", {"norm_output": True}, "head.norm_output false"),
        ("eagle3", {"qk_norm": True}, "head.qk_norm false"),
        ("eagle3", {"taps": [1, 3, 5, 7]}, "exactly 3 taps"),
        ("eagle3", {"taps": [3, 5, 8]}, "head.taps from 1 to 7"),
        ("dflash", {"anchor_predicts": True}, "head.anchor_predicts false"),
        ("dspark", {"markov_rank": 0}, "head.markov_rank above 0"),
    ],
)
def test_a_head_that_llama_cpp_cannot_run_is_refused_by_name(method, changes, message, target, tmp_path):
    with pytest.raises(InputError, match=message):
        export(tmp_path, target, "gguf", method, **changes)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "phi3"])
def test_a_target_whose_hidden_states_llama_cpp_does_not_expose_is_refused(family, target):
    head = exports.saved_head(target, "gguf", "eagle3").head
    head.target = replace(head.target, family=family)
    with pytest.raises(InputError, match=f"only targets of the families llama.*this one is {family}"):
        support_for(head, "gguf")


@pytest.mark.parametrize(("method", "num_tokens"), [("eagle3", 3), ("dflash", 3), ("dspark", 4)])
def test_the_command_names_the_method_the_file_and_the_draft_size(method, num_tokens, target):
    head = exports.saved_head(target, "gguf", method).head
    for location, draft in [
        (".", "--spec-draft-model ./head.gguf"),
        ("/my heads", "--spec-draft-model '/my heads/head.gguf'"),
        ("acme/head", "--spec-draft-hf acme/head --spec-draft-model head.gguf"),
    ]:
        expected = (
            f"llama-server --model TARGET.gguf --spec-type draft-{method} {draft} --spec-draft-n-max {num_tokens}"
        )
        assert serving_command(head, "gguf", location) == expected


def test_a_file_that_reads_back_differently_is_not_reported_done(target, tmp_path, monkeypatch):
    read = llama_cpp.read_gguf_tensors
    monkeypatch.setattr(llama_cpp, "read_gguf_tensors", lambda path: read(path) | {"d2t": torch.arange(200)})
    with pytest.raises(ExportMismatchError, match="d2t"):
        export(tmp_path, target, "gguf", "eagle3")


def test_loading_a_gguf_as_a_head_says_that_it_is_not_supported(target, tmp_path):
    export(tmp_path, target, "gguf", "eagle3")
    for path in (tmp_path, tmp_path / "head.gguf"):
        with pytest.raises(InputError, match="GGUF format, which Headstart cannot load"):
            load_head(path)
