"""Tests that a draft model starts as its pretrained model, and exports as an ordinary one."""

import json
from dataclasses import asdict

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainer
from decode import InputError, SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.engine.engine import Engine
from heads.formats.native import SavedHead
from tests.support import exports, tiny
from trainer import export
from trainer.config.loader import load_multi_head_config
from trainer.training.head_init import first_head
from trainer.training.precision import serving_copy

SMALL = {"hidden_size": 48, "num_hidden_layers": 3}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": None},
    "qwen2": {"vocab_size": tiny.VOCAB_SIZE + 20},
    "qwen3": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}},
}


@pytest.fixture(scope="module")
def target(llama_folder):
    return tiny.load(llama_folder, "float32")


def new_head(target, model, **keys):
    overrides = {"target.model": target.source.name, "head.model": str(model)} | keys
    return first_head(load_multi_head_config("smollm1_7b.yaml", overrides).shared, target.source.spec)


def logits_of(folder):
    """Returns a model's logits at the rows of `exports.logits`. A head never sees a text's first token."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(exports.TEXT[None, 1:-1]).logits[0, :, : tiny.VOCAB_SIZE].detach()


@pytest.mark.parametrize("family", MODELS)
def test_it_starts_as_the_pretrained_model(family, target, tmp_path):
    tiny.save_model(tmp_path, family, **SMALL | MODELS[family])
    AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).save_pretrained(tmp_path / "rounded")
    head = tiny.head(target, False, kind="draft_model", model=str(tmp_path / "rounded"), draft_vocab_size=None)
    found = exports.logits(head, target, depth=1)[0]
    torch.testing.assert_close(found, logits_of(tmp_path / "rounded"), atol=1e-4, rtol=0)


def test_the_layers_that_are_kept_include_the_first_and_the_last(target, tmp_path):
    tiny.save_model(tmp_path, **SMALL | {"num_hidden_layers": 5})
    layers = AutoModelForCausalLM.from_pretrained(tmp_path).model.layers
    head = new_head(target, tmp_path, **{"head.layers": 3})
    for ours, index in zip(head.layers, (0, 2, 4), strict=True):
        torch.testing.assert_close(ours.state_dict(), layers[index].state_dict())


@pytest.mark.parametrize("family", MODELS)
def test_transformers_runs_the_export_as_we_run_the_head(family, target, tmp_path):
    tiny.save_model(tmp_path / "small", family, **SMALL | MODELS[family])
    head = serving_copy(tiny.head(target, kind="draft_model", model=str(tmp_path / "small"), layers=2))
    export.export(SavedHead(head, None, asdict(TreeShape(3, 2, 6))), "transformers", tmp_path / "export")

    assert json.loads((tmp_path / "export/config.json").read_text())["vocab_size"] == target.vocab_size
    found = logits_of(tmp_path / "export")
    wanted = exports.logits(head, target, depth=1)[0]
    torch.testing.assert_close(found[:, head.token_ids], wanted[:, head.token_ids], atol=1e-4, rtol=0)
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "export").get_vocab().items() >= tiny.tokenizer().get_vocab().items()
    )


def test_a_cpu_drafts_the_same_tree_in_c_as_in_python(target, monkeypatch):
    def acceptance(drafter):
        return [request.acceptance.steps for request in tiny.decode(target, drafter, tiny.PROMPTS, SamplingParams(24))]

    def drafter():
        head = tiny.head(target, scramble=False, kind="draft_model", model=target.source.name, draft_vocab_size=None)
        return HeadDrafter(head, TreeShape(4, 3, 10))

    native = drafter()
    Engine(target, native)
    assert native.native is not None
    found = acceptance(native)
    monkeypatch.setattr("decode.drafters.head.drafter.native_head", lambda *_: None)
    assert found == acceptance(drafter())
    assert max(max(steps) for steps in found) > 2


@pytest.mark.parametrize(
    ("family", "changes", "keys", "message"),
    [
        ("gemma", {}, {}, "is a gemma model"),
        ("llama", {"attention_bias": True}, {}, "has biases"),
        ("mistral", {"sliding_window": 16}, {}, "has a sliding window"),
        ("llama", {}, {"head.layers": 4}, "head.layers is 4"),
        ("llama", {}, {"train.depth": 3}, "train.depth and loss.features do not apply"),
        ("llama", {}, {"head.model": "no/such-model"}, "cannot be read"),
    ],
)
def test_what_cannot_be_distilled_is_refused_by_name(family, changes, keys, message, target, tmp_path):
    tiny.save_model(tmp_path, family, **SMALL | changes)
    with pytest.raises(InputError, match=message):
        new_head(target, tmp_path, **keys)


def test_another_tokenizer_is_refused(target, tmp_path):
    tiny.save_model(tmp_path, **SMALL)
    tiny.tokenizer(reverse=True).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="another vocabulary"):
        new_head(target, tmp_path)


def test_a_run_distils_it_and_writes_its_exports(target, tmp_path):
    keys = {"target.model": target.source.name, "head.model": str(tiny.small_model_for(target)), "minutes": None}
    keys |= {"data": {"chats": 16, "max_length": 96, "max_prompt_tokens": 8, "max_reply_tokens": 16}}
    keys |= {"train": {"epochs": 8, "batch_tokens": 256, "lr": 1e-2}, "export": ["vllm", "gguf"]}
    keys |= {"validation": {"prompts": 4, "max_tokens": 16, "times": 2}}
    head = trainer.fit("smollm1_7b.yaml", tmp_path, keys)

    metrics = [values for _, values in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())]
    losses = [values["train/loss"] for values in metrics if "train/loss" in values]
    assert losses[-1] < 0.7 * losses[0]
    assert SavedHead.load(head).head.config.layers == 2
    assert '"method": "draft_model"' in (tmp_path / "export/vllm/README.md").read_text()
    assert "--spec-type draft-simple" in (tmp_path / "export/gguf/README.md").read_text()
