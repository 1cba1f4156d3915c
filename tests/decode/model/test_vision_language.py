"""A vision-language checkpoint runs as its language model."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from decode import LLM, InputError, SamplingParams
from tests.support import tiny
from tests.support.families import SUPPORTED

FAMILIES = [family for family in SUPPORTED if family in tiny.VISION_LANGUAGE]


def save(folder, family):
    return tiny.save_model(folder, family, num_hidden_layers=2, **SUPPORTED[family])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_towers_are_freed_and_the_logits_are_the_whole_models(family, tmp_path):
    target = tiny.load(save(tmp_path, family), "float32")
    whole = AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    assert list(whole.get_encoder("image").parameters())
    for model in (target.model, target.source.build_model()):
        assert not [name for name, _ in model.named_parameters() if "vision_tower" in name or "visual" in name]
    assert bool(target.fused) == (family in ("mistral3", "qwen3_vl"))
    text = torch.tensor(tiny.PROMPTS[2])
    logits = target.logits(target.read(text, [len(text)], [2], fused=True)[2])
    torch.testing.assert_close(logits, whole(text[None]).logits[0], atol=1e-4, rtol=0)


def test_only_the_language_models_tensors_are_needed(tmp_path):
    path = save(tmp_path, "mistral3") / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items() if "vision_tower" not in key}
    save_file(tensors, path)
    tiny.load(tmp_path)
    save_file({key: tensor for key, tensor in tensors.items() if "layers.1.mlp.up_proj" not in key}, path)
    with pytest.raises(InputError, match=r"missing: .*layers\.1\.mlp\.up_proj"):
        tiny.load(tmp_path)


def test_a_prompt_with_an_image_is_refused(tmp_path):
    with LLM(save(tmp_path, "qwen3_vl"), max_batch_size=1) as llm:
        assert len(llm.generate("Hi", SamplingParams(3, ignore_eos=True)).outputs[0].token_ids) == 3
        with pytest.raises(InputError, match="only text"):
            llm.generate({"prompt": "Hi", "multi_modal_data": {"image": [object()]}})
