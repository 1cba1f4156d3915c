"""Tests the ways in which other people's checkpoints differ from our exports."""

import pytest
import torch
from huggingface_hub import constants

from decode import LLM, Eagle3DecodingConfig, InputError, SamplingParams
from decode.drafters.head.configs import HeadDecodingConfig
from decode.drafters.lm.draft_model import DraftTargetDecodingConfig
from decode.drafters.registry import parse_drafter
from heads.embeddings import is_copy_of
from heads.formats.load import load_head
from tests.support import exports, tiny
from tests.support.exports import edit_config, edit_tensors, export, logits, read_tensors


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def published(target, tmp_path):
    def write(engine, method, **changes):
        return export(tmp_path, target, engine, method, as_published=True, **changes)

    return write


@pytest.fixture
def load(target, tmp_path):
    return lambda: load_head(tmp_path, target.source.spec).head


def as_pickle(folder, **more):
    torch.save(read_tensors(folder) | more, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def test_the_eagle3_authors_file_is_a_pickle_with_no_taps_or_rope(published, load, target, tmp_path):
    head = published("eagle", "eagle3")
    as_pickle(tmp_path, **{"embed_tokens.weight": target.embed.weight.half()})
    kept = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    config = {key: exports.read_config(tmp_path)[key] for key in (*kept, "draft_vocab_size", "model_type")}
    edit_config(tmp_path, dict.clear)
    edit_config(tmp_path, lambda empty: empty.update(config, architectures=["LlamaForCausalLM"]))
    assert torch.equal(logits(load(), target), logits(head, target))
    llm = LLM(target.source.name, speculative_config=Eagle3DecodingConfig(max_draft_len=3, speculative_model=tmp_path))
    assert llm.generate([5, 6], SamplingParams(4)).finished


def test_specforge_numbers_a_layer_by_its_output(published, load, tmp_path):
    published("sglang", "eagle3")
    edit_config(tmp_path, lambda config: config.pop("eagle_aux_hidden_state_layer_ids"))
    assert load().taps == [1, 3, 5]


def test_speculators_without_the_key_norms_the_residual_as_vllm_does(published, load, tmp_path):
    published("speculators", "eagle3")
    edit_config(tmp_path, lambda config: config.pop("norm_before_residual"))
    assert load().config.norm_before_residual


def test_eagle1_keeps_its_biases(published, load, target):
    head = published("eagle", "eagle", bias=True, qkv_bias=True, draft_vocab_size=None)
    assert torch.equal(logits(load(), target), logits(head, target))


def test_medusas_heads_are_counted_from_its_tensors(published, load, target, tmp_path):
    head = published("medusa", "medusa", depth=5, own_lm_head=True, draft_vocab_size=None)
    edit_config(tmp_path, lambda config: config.update(medusa_num_heads=2))
    assert torch.equal(logits(load(), target, depth=5), logits(head, target, depth=5))


def test_a_medusa_for_vllm_may_have_no_biases_and_the_targets_output(published, load, target, tmp_path):
    def strip(tensors):
        for name in [name for name in tensors if name.endswith("bias") or name.startswith("lm_heads")]:
            del tensors[name]

    published("vllm", "medusa")
    edit_config(tmp_path, lambda config: config.update(medusa_fc_bias=False, original_lm_head=True))
    edit_tensors(tmp_path, strip)
    assert not load().own_outputs() and not load().blocks[2][0].linear.bias.any()

    shared = torch.randn(tiny.VOCAB_SIZE, 64)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": shared}))
    assert [torch.equal(output.weight, shared) for output in load().own_outputs()] == [True] * 3


def test_hydra_repeats_one_block_and_carries_the_embeddings(published, load, target, tmp_path):
    def repeat(tensors):
        tensors |= {name.replace(".3.", ".5."): tensor for name, tensor in tensors.items() if ".3.linear" in name}
        tensors["input_embed_fn.weight"] = target.embed.weight.detach()
        tensors["prefix_embeding_layer.embed_tokens.weight"] = torch.ones(3)

    published("hydra", "hydra++")
    edit_config(tmp_path, lambda config: config.update(hydra_num_layers=3))
    edit_tensors(tmp_path, repeat)
    second, third = (block.linear.weight for block in load().blocks[0][1:])
    assert torch.equal(second, third) and second.data_ptr() != third.data_ptr()


def test_dflash_runs_none_of_the_code_that_it_comes_with(published, load, target, tmp_path):
    head = published("sglang", "dflash", taps=[2, 6], draft_vocab_size=None)
    (tmp_path / "dflash.py").write_text("raise SystemExit")
    changes = {"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}, "dflash_config": {"mask_token_id": 7}}
    edit_config(tmp_path, lambda config: config.update(changes))
    assert torch.equal(logits(load(), target), logits(head, target))


def test_a_pickle_that_would_run_code_is_refused(published, load, tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    published("vllm", "eagle3")
    as_pickle(tmp_path, extra=Touches())
    with pytest.raises(InputError, match="would run code"):
        load()
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("engine", "method", "keys", "message"),
    [
        ("vllm", "eagle3", {"num_hidden_layers": 2}, "num_hidden_layers is 2"),
        ("vllm", "eagle3", {"target_hidden_size": 128}, "hidden size is not its target's"),
        ("vllm", "eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 3, 8]}, "before the norm"),
        ("vllm", "eagle3", {"hidden_size": "wide"}, "not a valid head"),
        ("vllm", "dflash", {"layer_types": ["sliding_attention"] * 2}, "gives no size"),
        ("vllm", "dflash", {"layer_types": ["sliding_attention"], "sliding_window": 9}, "2 layers, and 1 layer_types"),
        ("vllm", "dflash", {"layer_types": None, "sliding_window": 9}, "no layer_types"),
        ("vllm", "eagle", {"sliding_window": 4, "use_sliding_window": True}, "sliding_window is 4"),
        ("vllm", "eagle3", {"sliding_window": 4, "max_window_layers": 28}, "max_window_layers"),
        ("speculators", "eagle3", {"sliding_window": 4}, "outside its transformer_layer_config"),
        ("vllm", "dflash", {"is_causal": True}, "is_causal is True"),
        ("vllm", "dflash", {"num_target_layers": 36}, "num_layers 36 against 8"),
        ("vllm", "medusa", {"num_heads": 10**9}, "sets depth to 1000000000, but"),
        ("speculators", "eagle3", {"speculators_model_type": "peagle"}, "type peagle"),
        ("hydra", "hydra", {"hidden_state_offset": 2}, "hidden_state_offset is 2"),
        ("vllm", "eagle3", {"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm is False"),
        ("vllm", "eagle3", {"norm_before_fc": True, "fc_norm": False}, "norm_before_fc and norm_before_fc differ"),
        ("vllm", "eagle3", {"norm_output": "perhaps"}, "norm_output is 'perhaps'"),
        ("vllm", "eagle3", {"draft_vocab_size": None}, "d2t maps a draft vocabulary"),
        ("vllm", "dflash", {"dflash_config": {"projector_type": "domino"}}, "dflash_config.projector_type"),
        ("vllm", "medusa", {"logit_scale": 0.5}, "logit_scale is 0.5"),
        ("vllm", "medusa", {"medusa_fc_bias": False}, "have biases"),
        ("medusa", "medusa", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("hydra", "hydra++", {"sliding_window": 4}, "sliding_window is 4"),
    ],
)
def test_an_unsupported_variant_is_refused(engine, method, keys, message, published, load, tmp_path):
    published(engine, method)
    edit_config(tmp_path, lambda config: config.update(keys))
    with pytest.raises(InputError, match=message):
        load()


def test_an_eagle3_head_may_share_the_targets_output_unless_it_has_a_draft_vocabulary(
    published, load, target, tmp_path
):
    head = published("vllm", "eagle3", draft_vocab_size=None, own_lm_head=False)
    assert torch.equal(read_tensors(tmp_path)["lm_head.weight"], target.output_matrix.bfloat16())
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    assert torch.equal(logits(load(), target), logits(head, target))
    published("vllm", "eagle3")
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(InputError, match=r"lm_head\.weight is missing"):
        load()


def test_a_head_that_trained_its_embeddings_must_have_them(published, load, tmp_path):
    published("speculators", "eagle3")
    edit_config(tmp_path, lambda config: config.update(embed_requires_grad=True))
    assert load().own_embeddings is not None
    edit_tensors(tmp_path, lambda tensors: tensors.pop("embed_tokens.weight"))
    with pytest.raises(InputError, match="trained its own embeddings"):
        load()


def test_a_model_of_one_layer_is_not_taken_for_an_eagle_head(published, tmp_path):
    published("vllm", "eagle")
    model = tiny.save_model(tmp_path / "model", num_hidden_layers=1)
    kinds = [type(parse_drafter(str(folder))[0]) for folder in (tmp_path, model)]
    assert kinds == [HeadDecodingConfig, DraftTargetDecodingConfig]


@pytest.mark.parametrize(("engine", "method"), [("vllm", "eagle"), ("speculators", "dflash"), ("hydra", "hydra")])
def test_a_head_loads_by_its_name_on_the_hub(engine, method, target, tmp_path, monkeypatch):
    """Offline, the Hub's client answers from its cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--acme--head"
    commit = "0" * 40
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    export(repository / "snapshots" / commit, target, engine, method, as_published=True)
    (config,) = parse_drafter("acme/head")
    assert config.build(target.source.spec).head.config.kind == method


def test_keys_that_disagree_are_read_as_transformers_and_vllm_read_them(published, load, tmp_path, caplog):
    published("vllm", "eagle3")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}
    nested = {"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}
    edit_config(tmp_path, lambda config: config.update(rope_scaling=yarn, eagle_config=nested))
    head = load()
    assert (head.taps, head.target.rope) == ([1, 3, 5], yarn | {"rope_theta": 10000})
    assert "should each be one less" in caplog.text


def test_embeddings_that_are_not_the_targets_draw_a_warning(published, target, tmp_path, caplog):
    published("speculators", "eagle3")
    for warned in (False, True):
        HeadDecodingConfig(speculative_model=tmp_path).build(target.source.spec).prepare(target, 1)
        assert ("other weights" in caplog.text) == warned
        edit_tensors(tmp_path, lambda tensors: tensors["embed_tokens.weight"].normal_())


FORMATS_WITH_A_LAYER = [
    ("vllm", "eagle3"),
    ("vllm", "eagle"),
    ("sglang", "dflash"),
    ("speculators", "eagle3"),
    ("vllm", "dspark"),
]
UNSUPPORTED = [
    ({"layer_types": ["linear_attention"]}, "linear_attention"),
    ({"hidden_act": "gelu"}, "hidden_act is gelu"),
    ({"attention_bias": True}, "attention_bias is True"),
    ({"mlp_bias": True}, "mlp_bias is True"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
    ({"rope_parameters": {"rope_type": "default", "interleaved": True}}, "rope has interleaved"),
    ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ({"model_type": "gemma2"}, "model_type is gemma2"),
    ({"use_rope": False}, "use_rope"),
    ({"rms_norm_eps": [1]}, "rms_norm_eps is"),
]
HARMLESS = [
    {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 28},
    {"attention_dropout": 0.1, "_name_or_path": "x", "id2label": {"0": "a"}, "pruned_heads": {}, "top_k": 50},
    {"attn_logit_softcapping": None},
]


@pytest.mark.parametrize(("engine", "method"), FORMATS_WITH_A_LAYER)
def test_every_key_of_the_layer_is_read_harmless_or_refused_by_name(engine, method, published, load, tmp_path):
    head = published(engine, method)
    original = (tmp_path / "config.json").read_text()

    def load_with(keys):
        (tmp_path / "config.json").write_text(original)
        edit_config(tmp_path, lambda config: config.get("transformer_layer_config", config).update(keys))
        return load()

    for keys, message in UNSUPPORTED:
        with pytest.raises(InputError, match=message):
            load_with(keys)
    for keys in HARMLESS:
        assert load_with(keys).target.rope == head.target.rope


def test_yarn_takes_its_original_length_from_the_head_and_not_from_the_target(published, load, tmp_path):
    published("vllm", "eagle3")
    keys = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "max_position_embeddings": 32}
    edit_config(tmp_path, lambda config: config.update(keys))
    assert load().target.rope["original_max_position_embeddings"] == 32


def test_dspark_has_the_speculators_defaults_for_keys_that_it_lacks(published, load, tmp_path):
    head = published("speculators", "dspark")
    edit_config(tmp_path, lambda config: (config.pop("sample_from_anchor"), config.pop("enable_confidence_head")))
    assert load().config.anchor_predicts and load().config.confidence == head.config.confidence


def drafts_of(folder, target):
    """Returns the tokens of every tree that the head proposes in a short reply."""
    drafter = HeadDecodingConfig(speculative_model=folder, max_draft_len=3).build(target.source.spec)
    propose = drafter.propose
    drafts = []

    def recorded(batch):
        tree = propose(batch)
        drafts.append(tree.tokens.tolist())
        return tree

    drafter.propose = recorded
    tiny.decode(target, drafter, [[5, 6, 7]], SamplingParams(6, ignore_eos=True))
    return drafts


@pytest.mark.parametrize(
    ("engine", "method", "table", "readers"),
    [
        ("vllm", "eagle3", "embed_tokens.weight", lambda tensors: [tensors["midlayer.input_layernorm.weight"]]),
        ("vllm", "eagle", "embed_tokens.weight", lambda tensors: [tensors["fc.weight"][:, :64]]),
        (
            "hydra",
            "hydra",
            "input_embed_fn.weight",
            lambda tensors: [tensor[:, 64:] for tensor in tensors.values() if tensor.shape[1:] > (64,)],
        ),
    ],
)
def test_a_head_drafts_with_its_own_embeddings(engine, method, table, readers, published, target, tmp_path):
    """Negating the embeddings and the weights that read them gives the same function."""

    def negate_readers(tensors):
        for weight in readers(tensors):
            weight.neg_()

    published(engine, method)
    original = drafts_of(tmp_path, target)
    edit_tensors(tmp_path, negate_readers)
    assert drafts_of(tmp_path, target) != original
    edit_tensors(tmp_path, lambda tensors: tensors.update({table: -target.embed.weight.detach()}))
    assert drafts_of(tmp_path, target) == original


def test_dflash_fills_its_masks_from_its_own_embeddings(published, target, tmp_path):
    published("vllm", "dflash")
    table = target.embed.weight.detach().clone()
    table[7] = 1
    edit_tensors(tmp_path, lambda tensors: tensors.update({"embed_tokens.weight": table}))
    drafter = HeadDecodingConfig(speculative_model=tmp_path).build(target.source.spec)
    drafter.prepare(target, 1)
    assert torch.equal(drafter.head.mask_embedding, table[7])


def test_a_rounded_table_is_a_copy_and_a_scaled_one_is_not(target):
    table = target.embed.weight.detach()
    assert is_copy_of(table.bfloat16(), target.embed)
    assert not is_copy_of(2 * table, target.embed)


@pytest.mark.parametrize(
    ("name", "message"),
    [("embed_tokens.weight", r"embed_tokens.weight is \[3\]"), ("midlayer.embed_tokens.weight", "is unknown")],
)
def test_embeddings_that_cannot_be_used_are_refused(name, message, published, load, tmp_path):
    published("vllm", "eagle3")
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(3)}))
    with pytest.raises(InputError, match=message):
        load()
