"""Encoder-decoder targets decode as in transformers. test_draft_model.py covers their draft models."""

import json

import pytest
import torch
from transformers import AutoConfig

from decode import LLM, HeadDecodingConfig, InputError, MTPDecodingConfig, SamplingParams
from decode.cli.main import main
from decode.drafters.lm.layer_skip import SelfSpeculativeDrafter
from decode.eval.bench import first_difference
from decode.eval.prompts import Question, write_questions
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.t5 import T5Target
from tests.support import tiny, tiny_t5
from tests.support.devices import CPUS
from tests.support.reference import SMALL_PAGES
from trainer.cli import main as trainer_cli

PARAMS = SamplingParams(21, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_t5.save_model(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def t5(folder):
    return tiny.load(folder)


@pytest.fixture(scope="module")
def plain(t5):
    return tiny.decode(t5, None, tiny.PROMPTS, PARAMS)


def test_a_tree_gets_the_position_bias_of_its_paths(t5, plain):
    found = tiny.decode(t5, tiny.Oracle(plain, depth=10, decoys=True), tiny.PROMPTS, PARAMS, kv_cache=SMALL_PAGES)
    assert [r.tokens for r in found] == [r.tokens for r in plain] == tiny_t5.hf_generate(t5, tiny.PROMPTS, 21)
    assert tiny.acceptance(found).length == 10


def test_the_prompt_is_projected_once(t5):
    calls = []
    with t5._cross_projections[1][0].register_forward_hook(lambda _, args, out: calls.append(out.shape[1])):
        tiny.decode(t5, None, tiny.PROMPTS[:1], PARAMS)
    assert calls == [3]


def test_a_spread_t5_decodes_as_a_whole_one(folder, plain, weights_stay):
    spread = load_target(ModelCheckpoint(folder, "float64", devices=CPUS))
    found = tiny.decode(spread, SelfSpeculativeDrafter([1], 2, 0), tiny.PROMPTS[:1], PARAMS)
    assert found[0].tokens == plain[0].tokens


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_decodes(dtype, folder):
    (request,) = tiny.decode(tiny.load(folder, dtype), None, tiny.PROMPTS[:1], SamplingParams(3, ignore_eos=True))
    assert len(request.reply) == 3


def test_the_self_check_covers_cross_attention(folder, monkeypatch):
    monkeypatch.setattr(T5Target, "encode", lambda *_: None)
    with pytest.raises(InputError, match="logits in a tree differ"):
        tiny.load(folder)


def test_other_encoder_decoders_pass_or_are_refused_by_name(tmp_path):
    mt5 = tiny.load(tiny_t5.save_model(tmp_path / "mt5", family="mt5"))
    assert [r.tokens for r in tiny.decode(mt5, None, [[5, 9]], PARAMS)] == tiny_t5.hf_generate(mt5, [[5, 9]], 21)
    with pytest.raises(InputError, match=r"\(UMT5ForConditionalGeneration\) cannot be decoded.*own position bias"):
        ModelCheckpoint(tiny_t5.save_model(tmp_path / "umt5", family="umt5"), "bfloat16")
    AutoConfig.for_model("bart").save_pretrained(tmp_path / "other")
    tiny.tokenizer().save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="is a bart model"):
        ModelCheckpoint(tmp_path / "other")


def test_heads_are_refused_before_weights_load(folder, head_folder, tmp_path, no_weights):
    for config in (HeadDecodingConfig(speculative_model=head_folder), MTPDecodingConfig()):
        with pytest.raises(InputError, match="is an encoder-decoder"):
            LLM(folder, speculative_config=config)
    fit = [
        "fit",
        "--recipe",
        "eagle3_smollm135m.yaml",
        "--target.model",
        str(folder),
        "--output",
        str(tmp_path / "run"),
    ]
    for flags in ([], ["--dry-run"]):
        with pytest.raises(InputError, match="is an encoder-decoder"):
            trainer_cli.main([*fit, *flags])


def test_the_commands_work(t5, folder, tmp_path, capsys):
    model = ["--model", str(folder), "--dtype", "float64", "--max-tokens", "9"]
    (expected,) = tiny.decode(t5, None, [t5.source.tokenizer.encode("Hi")], SamplingParams(9))
    main(["generate", *model, "Hi"])
    assert capsys.readouterr().out == expected.text + "\n"

    write_questions(tmp_path / "q.jsonl", [Question("a", ("One", "Two"))])
    files = ["--questions", str(tmp_path / "q.jsonl"), "--json", str(tmp_path / "out.json")]
    main(["bench", *model, *files, "--drafter", "ngram", "--transformers"])
    report = json.loads((tmp_path / "out.json").read_text())
    assert [row["identical"] for row in report["drafters"] + report["peers"]] == [1, 1]


def test_a_difference_is_reported_with_its_logit_gap(t5, plain):
    prompt, reply = tiny.PROMPTS[0], plain[0].reply
    logits = t5.source.load_model()(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *reply[:2]]])).logits
    gap = (logits[0, -1, reply[2]] - logits[0, -1, 7]).item()
    assert first_difference(t5, prompt, reply, [*reply[:2], 7]) == {"token": 3, "logit_gap": pytest.approx(gap, 1e-5)}
