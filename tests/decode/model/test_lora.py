"""A target with a LoRA adapter gives what PEFT serves."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from decode import LLM, HeadDecodingConfig, InputError, SamplingParams
from decode.cli.main import main
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from tests.support import tiny
from tests.support.adapters import TOKENS, change_config, logits, save_adapter
from tests.support.devices import CPUS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def lora(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return str(folder), save_adapter(folder, llama_folder)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_dora": True},
        {"init_lora_weights": "pissa"},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [10, 11]},
    ],
    ids=str,
)
def test_merging_changes_nothing_even_with_tied_embeddings(options, tmp_path):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True, num_hidden_layers=2)
    served = save_adapter(tmp_path / "lora", base, **options)
    target = load_target(ModelCheckpoint(base, "float32", str(tmp_path / "lora")))
    assert not any("lora" in name for name, _ in target.model.named_parameters())
    torch.testing.assert_close(logits(target), served(TOKENS).logits, atol=1e-3, rtol=0)


def test_a_head_warns_of_an_adapter_and_the_text_is_the_adapters(lora, llama, llama_folder, head_folder, caplog):
    (folder, served), params = lora, SamplingParams(12, ignore_eos=True)
    llm = LLM(llama_folder, adapter=folder, speculative_config=HeadDecodingConfig(speculative_model=head_folder))
    assert "other weights" in caplog.text
    expected = served.generate(TOKENS, do_sample=False, max_new_tokens=12, eos_token_id=None)[0, -12:].tolist()
    assert llm.generate(tiny.PROMPTS[2], params).outputs[0].token_ids == expected
    assert tiny.decode(llama, None, tiny.PROMPTS[2:3], params)[0].reply != expected


def test_an_adapter_may_be_named_as_the_model_lie_in_its_folder_or_be_spread(
    lora, llama_folder, tmp_path, weights_stay
):
    folder, served = lora
    for part in (llama_folder, folder):
        shutil.copytree(part, tmp_path, dirs_exist_ok=True)
    sources = [
        ModelCheckpoint(folder),
        ModelCheckpoint(tmp_path),
        ModelCheckpoint(llama_folder, adapter=folder, devices=CPUS),
    ]
    for source in sources:
        torch.testing.assert_close(logits(load_target(source)), served(TOKENS).logits, atol=1e-3, rtol=0)
    assert len({source.weights_hash for source in sources}) == 1


def test_an_adapter_in_the_models_folder_does_not_hide_a_missing_weight(lora, llama_folder, tmp_path):
    for part in (llama_folder, lora[0]):
        shutil.copytree(part, tmp_path, dirs_exist_ok=True)
    tensors = load_file(llama_folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"missing: model\.norm\.weight"):
        ModelCheckpoint(tmp_path).load_model()


def test_an_adapted_model_does_not_change_with_the_adapters_file(llama_folder, tmp_path):
    save_adapter(tmp_path, llama_folder, modules_to_save=["norm"])
    target = load_target(ModelCheckpoint(llama_folder, "float32", str(tmp_path)))
    before, path = logits(target), tmp_path / "adapter_model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(logits(target), before)


def test_the_command_line_takes_an_adapter(lora, llama_folder, capsys):
    texts = []
    for model in ([str(llama_folder)], [str(llama_folder), "--adapter", lora[0]], [lora[0]]):
        main(["generate", "--max-tokens", "12", "--model", *model, "--", "Hi"])
        texts.append(capsys.readouterr().out)
    assert texts[0] != texts[1] == texts[2]


def test_an_adapters_own_chat_template_is_used(lora, llama_folder, tmp_path):
    shutil.copytree(lora[0], tmp_path, dirs_exist_ok=True)
    tiny.tokenizer("Q: {{ messages[0].content }}").save_pretrained(tmp_path)
    assert ModelCheckpoint(llama_folder, adapter=str(tmp_path)).chat.text([{"role": "user", "content": "a"}]) == "Q: a"


def test_the_smallest_adapter_changes_the_hash(llama, llama_folder, tmp_path):
    def adapted(**options):
        save_adapter(tmp_path, llama_folder, target_modules=["v_proj"], layers_to_transform=[4], **options)
        return ModelCheckpoint(llama_folder, adapter=str(tmp_path)).weights_hash

    assert len({llama.weights_hash, adapted(size=1e-6), adapted(size=2e-6), adapted(size=1e-6, lora_alpha=3)}) == 4


def drop_a_tensor(folder):
    path = folder / "adapter_model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path)


def setting(**changes):
    return lambda folder: change_config(folder / "adapter_config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no adapter at"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "not a JSON object"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("cut"), "files are complete"),
        (drop_a_tensor, "missing adapter keys"),
        (setting(peft_type="PREFIX_TUNING"), "PREFIX_TUNING, not plain LoRA"),
        (setting(alora_invocation_tokens=[5]), "activated LoRA, not plain"),
        (setting(target_modules=["c_attn"]), "c_attn"),
    ],
)
def test_a_bad_adapter_is_refused_before_the_weights_load(damage, message, lora, llama_folder, tmp_path):
    damage(shutil.copytree(lora[0], tmp_path / "lora"))
    with pytest.raises(InputError, match=message):
        ModelCheckpoint(llama_folder, adapter=str(tmp_path / "lora"))


@pytest.mark.parametrize(
    ("sizes", "message"), [({"hidden_size": 32}, "size mismatch"), ({"num_hidden_layers": 4}, "unexpected adapter")]
)
def test_an_adapter_of_another_model_is_refused_before_the_weights_load(sizes, message, lora, tmp_path):
    with pytest.raises(InputError, match=f"cannot be applied to .*{message}.*that it was trained on"):
        ModelCheckpoint(tiny.save_model(tmp_path, **sizes), adapter=lora[0])


def test_an_adapter_as_the_model_needs_its_base_and_no_second_adapter(lora, tmp_path):
    with pytest.raises(InputError, match="is an adapter, and so is"):
        ModelCheckpoint(lora[0], adapter=lora[0])
    setting(base_model_name_or_path="/gone")(shutil.copytree(lora[0], tmp_path / "lora"))
    with pytest.raises(InputError, match=r"no model at the base that it names \(/gone\)"):
        ModelCheckpoint(tmp_path / "lora")


def test_an_adapter_may_bring_only_a_chat_template(llama_folder, tmp_path):
    save_adapter(tmp_path, llama_folder)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert ModelCheckpoint(llama_folder, adapter=str(tmp_path)).chat.text([{"role": "user", "content": "a"}]) == "Q: a"
