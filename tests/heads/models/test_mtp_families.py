"""Tests the MTP modules that Qwen3.5, Qwen3-Next and GLM ship."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from decode import LLM, InputError, MTPDecodingConfig, SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from heads.formats.mtp_checkpoint import ships_module
from heads.formats.native import SavedHead
from tests.support import exports, learning, mtp_modules, tiny
from trainer.cli import main

CHAIN = {"depth": 3, "top_k": 1, "tokens": 3}


@pytest.fixture(scope="module", params=mtp_modules.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return mtp_modules.save(tmp_path_factory.mktemp(family), family)


def released(folder):
    return MTPDecodingConfig().build(ModelCheckpoint(folder).spec).head


def export_scaled(folder, to):
    """Exports the module with every weight a quarter larger, as if it had been fine-tuned."""
    head = released(folder)
    for weight in head.parameters():
        weight.data = weight.data * 1.25
    SavedHead(head, None, CHAIN).save(to.with_name("head"))
    main.main(["export", str(to.with_name("head")), "--to", str(to), "--format", "vllm"])


@torch.no_grad()
def test_it_gives_the_states_of_a_model_that_has_only_its_layer(family, folder):
    target = tiny.load(folder, "float32")
    tokens = torch.tensor([tiny.PROMPTS[2]])
    found = learning.readouts(released(folder), target, tokens[0], range(tokens.shape[1] - 1), 1)

    stock = AutoModelForCausalLM.from_pretrained(folder.with_name("layer")).model
    stored = load_file(folder / "model.safetensors")
    embedding_gain, hidden_gain, projection = (stored[f"{part}.weight"] for part in mtp_modules.parts_of(family)[:3])

    def norm(x, gain):
        return torch.func.functional_call(stock.norm, {"weight": gain}, x)

    hidden_states = tiny.read(target, tokens[:, :-1])[mtp_modules.LAYERS]
    joined = torch.cat([norm(target.embed(tokens[:, 1:]), embedding_gain), norm(hidden_states, hidden_gain)], dim=2)
    expected = stock(inputs_embeds=joined @ projection.T, use_cache=False).last_hidden_state
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_it_drafts_a_tree_without_changing_the_text(folder):
    params = SamplingParams(12, ignore_eos=True)
    tree = MTPDecodingConfig(max_draft_len=2, max_total_draft_tokens=5)
    plain, drafted = (LLM(folder, speculative_config=config, adaptive_draft=False) for config in (None, tree))
    assert drafted.generate([5, 6], params).outputs == plain.generate([5, 6], params).outputs


def test_an_export_changes_the_module_and_nothing_else(family, folder, tmp_path, capsys):
    export_scaled(folder, tmp_path / "out")
    assert '"method": "mtp"' in capsys.readouterr().out
    before, after = (load_file(place / "model.safetensors") for place in (folder, tmp_path / "out"))
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        is_trained = name.startswith(mtp_modules.parts_of(family)) and not name.endswith("e_score_correction_bias")
        assert torch.equal(after[name], 1.25 * tensor if is_trained else tensor), name


def test_experts_are_read_and_written_in_either_of_qwens_two_layouts(tmp_path):
    experts = "mtp.layers.0.mlp.experts"
    folder = mtp_modules.save(tmp_path, "qwen3_5_moe_text")
    expected = released(folder).state_dict()

    def stack(tensors):
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{index}.{name}_proj.weight") for index in range(4)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], dim=1), f"{experts}.down_proj": down}

    exports.edit_tensors(folder, stack)
    torch.testing.assert_close(released(folder).state_dict(), expected, atol=0, rtol=0)
    export_scaled(folder, tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")[f"{experts}.down_proj"]
    assert torch.equal(exported, 1.25 * expected["layer.stock.mlp.experts.down_proj"])


def test_a_checkpoint_that_dropped_its_module_is_told_apart(family, folder):
    assert ships_module(ModelCheckpoint(folder).spec)
    assert not ships_module(ModelCheckpoint(folder.with_name("layer")).spec)
    with pytest.raises(InputError, match="Fine-tunes and conversions often drop it"):
        released(folder.with_name("layer"))


def test_a_module_in_another_quantisation_is_refused_by_its_name(tmp_path):
    folder = mtp_modules.save(tmp_path, "qwen3_5_text")
    exports.edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "awq"}))
    assert released(folder).config.native  # Such checkpoints often leave the module unquantised.
    exports.edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.qweight": torch.ones(3, dtype=torch.int32)}))
    with pytest.raises(InputError, match="is quantised with awq"):
        released(folder)
