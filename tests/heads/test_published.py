"""The ways in which other people's checkpoints differ from our exports."""

import pytest
import torch
from huggingface_hub import constants

from decode import LLM, Eagle3DecodingConfig, InputError, SamplingParams
from decode.drafters.draft_model import DraftTargetDecodingConfig
from decode.drafters.head_configs import HeadDecodingConfig
from decode.drafters.names import parse_drafter
from heads.formats.read import load_head
from tests import exports, tiny
from tests.exports import edit_config, edit_tensors, export, logits, read_tensors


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
    edit_config(tmp_path, lambda all: (all.clear(), all.update(config, architectures=["LlamaForCausalLM"])))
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
        tensors["lm_head.weight"] = target.output_matrix

    published("vllm", "medusa")
    edit_config(tmp_path, lambda config: config.update(medusa_fc_bias=False, original_lm_head=True))
    edit_tensors(tmp_path, strip)
    assert not load().own_outputs() and not load().blocks[2][0].linear.bias.any()


def test_hydra_repeats_one_block_and_carries_the_embeddings(published, load, target, tmp_path):
    def repeat(tensors):
        tensors |= {name.replace(".3.", ".5."): tensor for name, tensor in tensors.items() if ".3.linear" in name}
        tensors |= dict.fromkeys(("input_embed_fn.weight", "prefix_embeding_layer.embed_tokens.weight"), torch.ones(3))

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
        ("vllm", "eagle3", {"target_hidden_size": 128}, "not as wide"),
        ("vllm", "eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 3, 8]}, "before the norm"),
        ("vllm", "eagle3", {"hidden_size": "wide"}, "not a whole head"),
        ("vllm", "dflash", {"layer_types": ["sliding_attention"] * 2}, "sliding window"),
        ("vllm", "dflash", {"is_causal": True}, "is_causal is True"),
        ("vllm", "dflash", {"num_target_layers": 36}, "num_layers 36 against 8"),
        ("vllm", "medusa", {"num_heads": 10**9}, "more depth than there are tensors"),
        ("speculators", "eagle3", {"speculators_model_type": "peagle"}, "type peagle"),
        ("speculators", "eagle3", {"embed_requires_grad": True}, "embed_requires_grad"),
        ("hydra", "hydra", {"hidden_state_offset": 2}, "hidden_state_offset is 2"),
    ],
)
def test_a_variant_that_we_lack_is_refused(engine, method, keys, message, published, load, tmp_path):
    published(engine, method)
    edit_config(tmp_path, lambda config: config.update(keys))
    with pytest.raises(InputError, match=message):
        load()


def test_a_model_of_one_layer_is_no_eagle_head(published, tmp_path):
    published("vllm", "eagle")
    model = tiny.save_model(tmp_path / "model", num_hidden_layers=1)
    kinds = [type(parse_drafter(str(folder))[0]) for folder in (tmp_path, model)]
    assert kinds == [HeadDecodingConfig, DraftTargetDecodingConfig]


@pytest.mark.parametrize(("engine", "method"), [("vllm", "eagle"), ("speculators", "dflash"), ("hydra", "hydra")])
def test_a_head_loads_by_its_name_on_the_hub(engine, method, target, tmp_path, monkeypatch):
    """Offline, the Hub's client answers from its cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--acme--head", "0" * 40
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
