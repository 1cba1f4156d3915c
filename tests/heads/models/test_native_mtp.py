"""Tests a target's own MTP module, loaded from a checkpoint in DeepSeek-V3's layout."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import modeling_layers

from decode import LLM, InputError, MTPDecodingConfig, SamplingParams
from decode.cli import main as decode_cli
from decode.model.checkpoint import ModelCheckpoint
from heads.formats.native import SavedHead
from tests.support import deepseek, learning, tiny
from tests.support.wandb_file import charts
from trainer.checkpoint_file import read_checkpoint
from trainer.cli import main
from trainer.config.multi_head import SINGLE_HEAD

EXPERT = f"{deepseek.PREFIX}mlp.experts.2.up_proj.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return deepseek.save(tmp_path_factory.mktemp("deepseek"))


def released(folder):
    return MTPDecodingConfig().build(ModelCheckpoint(folder).spec).head


@pytest.mark.skipif(not hasattr(modeling_layers, "MtpModel"), reason="this transformers has no MTP of its own")
@torch.no_grad()
def test_it_gives_the_states_that_transformers_gives(folder):
    target, tokens = tiny.load(folder, "float32"), torch.tensor([tiny.PROMPTS[2]])
    hidden_states, rows = tiny.read(target, tokens[:, :-1]), torch.arange(tokens.shape[1] - 1)[None]
    found = learning.readouts(released(folder), target, tokens[0], rows[0], 1)

    model = target.source.load_model()
    model._keys_to_ignore_on_load_unexpected = [deepseek.PREFIX]  # transformers expects the 61 layers of the real one
    stock = modeling_layers.MtpModel.from_pretrained(model)
    expected = stock.forward_layer(0, hidden_states[deepseek.LAYERS], rows + 1, None, input_ids=tokens[:, 1:])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_it_drafts_as_it_is(folder, capsys):
    params = SamplingParams(12, ignore_eos=True)
    plain, drafted = (LLM(folder, speculative_config=config) for config in (None, MTPDecodingConfig(max_draft_len=2)))
    assert drafted.generate([5, 6], params).outputs == plain.generate([5, 6], params).outputs
    assert drafted.engine_thread.engine.drafter.size == 3
    decode_cli.main(["generate", "--model", str(folder), "--drafter", "mtp+ngram", "--max-tokens", "5", "Hi"])
    assert "acceptance length" in capsys.readouterr().err


def test_fp8_weights_are_scaled_block_by_block(tmp_path):
    tensors, scales = deepseek.module_tensors(), torch.tensor([[0.5], [4.0]])
    name = f"{deepseek.PREFIX}self_attn.q_b_proj.weight"  # 96 rows: the second block is cut short
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    config = deepseek.save(tmp_path, tensors) / "config.json"
    quantised = '{"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 128]},'
    config.write_text(config.read_text().replace("{", quantised, 1))
    found, stored = released(tmp_path).layer.stock.self_attn.q_b_proj.weight, tensors[name].float()
    assert torch.equal(found.float(), torch.cat([stored[:64] * 0.5, stored[64:] * 4]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.clear(), "no tensors under model.layers.2,"),
        (lambda tensors: tensors.pop(EXPERT), f"{EXPERT} is missing"),
        (lambda tensors: tensors.update({EXPERT: torch.ones(3)}), r"up_proj.weight is \[3\], not \[16, 64\]"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT].to(torch.float8_e4m3fn)}), f"{EXPERT} is missing"),
        (lambda tensors: tensors.update({f"{deepseek.PREFIX}extra": torch.ones(3)}), "extra is unknown"),
    ],
)
def test_a_damaged_module_is_named(damage, message, tmp_path):
    damage(tensors := deepseek.module_tensors())
    with pytest.raises(InputError, match=message):
        released(deepseek.save(tmp_path, tensors))


def test_embeddings_in_the_module_that_are_not_the_targets_draw_a_warning(folder, tmp_path, caplog):
    released(folder)
    assert "embed_tokens.weight is not a copy" in caplog.text

    caplog.clear()
    own, tensors = load_file(folder / deepseek.SHARDS[0]), deepseek.module_tensors()
    tensors[f"{deepseek.PREFIX}embed_tokens.weight"] = own["model.embed_tokens.weight"]
    tensors[f"{deepseek.PREFIX}shared_head.head.weight"] = own["lm_head.weight"]
    released(deepseek.save(tmp_path, tensors))
    assert "is not a copy" not in caplog.text


def test_a_target_without_one_is_told_how_to_train_one(llama_folder):
    with pytest.raises(InputError, match=r"no MTP module of its own.*head\.native false"):
        released(llama_folder)


def test_the_shipped_recipe_fine_tunes_it(folder, tmp_path):
    small = {
        **{"target.model": folder, "target.dtype": "float32", "data.path": "null", "data.split": "train"},
        **{"data.chats": 24, "data.max_length": 96, "data.max_prompt_tokens": 8, "data.max_reply_tokens": 16},
        **{"train.batch_tokens": 256, "train.accumulate": 1, "train.epochs": 4, "train.lr": 1e-3},
        **{"validation.prompts": 2, "validation.max_tokens": 8, "validation.times": 1, "output": tmp_path},
    }
    main.main(["fit", "--recipe", "mtp_deepseek.yaml", *(f"--{key}={value}" for key, value in small.items())])
    losses = charts(tmp_path)["train/loss"]
    assert losses[-1] < losses[0]
    # A random target accepts no draft, so the saved head is the module as it was. The checkpoint has the trained one.
    before = released(folder).layer.stock.mlp.experts.down_proj
    after = read_checkpoint(tmp_path / "last.ckpt")["heads"][SINGLE_HEAD]["layer.stock.mlp.experts.down_proj"]
    assert 0.002 < (after - before).std() < 0.2 * before.std()
    assert LLM(folder, speculative_config=MTPDecodingConfig(speculative_model=tmp_path)).generate([5]).finished


def tuned(folder, head_folder):
    head = released(folder)
    for weight in head.parameters():
        weight.data = weight.data * 1.25
    SavedHead(head, None, {"depth": 3, "top_k": 1, "tokens": 3}).save(head_folder)
    return head


def test_a_fine_tuned_module_goes_back_into_its_checkpoint(folder, tmp_path, capsys):
    head, exported = tuned(folder, tmp_path / "head"), tmp_path / "model"
    main.main(["export", str(tmp_path / "head"), "--to", str(exported), "--format", "sglang"])
    assert f"--model-path {exported} --speculative-algorithm NEXTN" in capsys.readouterr().out
    before, after = (load_file(place / deepseek.SHARDS[1]) for place in (folder, exported))
    assert before.keys() == after.keys() and torch.equal(after[EXPERT], 1.25 * before[EXPERT])
    assert (exported / deepseek.SHARDS[0]).samefile(folder / deepseek.SHARDS[0])
    torch.testing.assert_close(released(exported).state_dict(), head.state_dict(), atol=0, rtol=0)
    assert LLM(exported, speculative_config=MTPDecodingConfig()).generate([5]).finished


def test_fp8_weights_go_back_as_fp8(tmp_path):
    tensors, name = deepseek.module_tensors(), f"{deepseek.PREFIX}self_attn.q_b_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor([[0.5], [4.0]])}
    config = deepseek.save(tmp_path / "model", tensors) / "config.json"
    quantised = '{"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 128]},'
    config.write_text(config.read_text().replace("{", quantised, 1))
    head = tuned(config.parent, tmp_path / "head")
    main.main(["export", str(tmp_path / "head"), "--to", str(tmp_path / "out")])
    assert load_file(tmp_path / "out" / deepseek.SHARDS[1])[name].dtype == torch.float8_e4m3fn
    found, wanted = (one.layer.stock.self_attn.q_b_proj.weight for one in (released(tmp_path / "out"), head))
    torch.testing.assert_close(found, wanted, rtol=2**-4, atol=1e-3)
