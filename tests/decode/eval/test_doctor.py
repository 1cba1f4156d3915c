"""The doctor names each way of breaking a head, and passes the sound one."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch

from decode import InputError, SamplingParams
from decode.cli import main
from decode.core.tree import TreeShape
from decode.eval.doctor import measures
from decode.eval.prompts import Question, write_questions
from heads.formats.native import SavedHead
from tests.support import exports, learning, tiny
from tests.support.exports import edit_config, edit_tensors
from trainer.config.multi_head import SINGLE_HEAD
from trainer.data.collate import collate
from trainer.training.precision import serving_copy

QUESTIONS, MAX_TOKENS = [Question("all", (text,)) for text in ("a", "Why", "7?", "so")], 24


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def sound(target, tmp_path_factory):
    """Saves a head that has memorised the replies to QUESTIONS."""
    prompts = [target.source.chat.ids(question.messages()) for question in QUESTIONS]
    requests = tiny.decode(target, None, prompts, SamplingParams(MAX_TOKENS))
    module = learning.module_for(target, {"taps": [2, 4, 6], "draft_vocab_size": 250}, lr=1e-2, depth=2)
    head, generated = module.heads[SINGLE_HEAD], torch.tensor([token for one in requests for token in one.reply])
    counts = torch.bincount(generated, minlength=tiny.VOCAB_SIZE)
    head.start_from(counts + torch.arange(300) / 300, target.embed, target.output_matrix, target.hidden_states_of_one)
    module = type(module)(module.heads, module.recipes, module.hidden_states, module.ranks, 1)
    learning.train(module, [collate(list(map(learning.sample_of, requests)))] * 25)
    folder = tmp_path_factory.mktemp("head")
    SavedHead(serving_copy(head), target.weights_hash, asdict(TreeShape(2, 1, 2))).save(folder)
    return folder


@pytest.fixture
def head(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "head")


@pytest.fixture
def doctor(target, head, tmp_path, monkeypatch):
    write_questions(tmp_path / "questions.jsonl", QUESTIONS)

    def examine(model=target.source.name, drafter=head, cost=1.2, **more_flags):
        monkeypatch.setattr(measures, "step_costs", lambda *_: [cost])
        flags = {"model": model, "drafter": drafter, "max-tokens": MAX_TOKENS}
        flags |= {"questions": tmp_path / "questions.jsonl", "json": tmp_path / "report.json"} | more_flags
        try:
            main.main(["doctor", *(f"--{key}={value}" for key, value in flags.items())])
            status = 0
        except SystemExit as exit:
            status = exit.code
        findings = json.loads((tmp_path / "report.json").read_text())["findings"]
        assert status == bool(findings)
        return {finding["cause"]: f"{finding['evidence']} {finding['advice']}" for finding in findings}

    return examine


def test_the_sound_head_passes(doctor, capsys):
    assert doctor() == {}
    assert "Nothing is wrong" in capsys.readouterr().out


@pytest.mark.parametrize("taps", [[1, 3, 5], [3, 5, 7]])
def test_shifted_taps(taps, doctor, head):
    edit_config(head, lambda config: config["head"].update(taps=taps))
    findings = doctor()
    assert list(findings) == ["wrong taps"] and "Set taps to [2, 4, 6]" in findings["wrong taps"]


def test_a_dropped_vocabulary_map(doctor, head):
    edit_tensors(head, lambda tensors: tensors["d2t"].zero_())
    assert list(doctor()) == ["vocabulary map lost"]
    edit_tensors(head, lambda tensors: tensors.pop("d2t"))
    assert "d2t is missing" in doctor()["it does not load"]


@pytest.mark.parametrize("fingerprint", [{}, {"target_weights_hash": None}])
def test_a_wrong_rope_base(fingerprint, doctor, head):
    edit_config(head, lambda config: (config["target"]["rope"].update(rope_theta=2.0), config.update(fingerprint)))
    assert list(doctor()) == ["wrong rope"]


def test_a_lost_switch(doctor, head):
    edit_config(head, lambda config: config["head"].update(norm_before_residual=True))
    assert "norm_before_residual to false" in doctor()["wrong norm_before_residual"]


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 8, "seed": 5}, {"num_hidden_layers": 7}])
def test_another_target(changes, doctor, tmp_path):
    assert "another target" in doctor(model=tiny.save_model(tmp_path / "other", **changes))


def test_a_published_head_is_known_by_the_embeddings_that_it_carries(doctor, target, tmp_path):
    exports.export(folder := tmp_path / "published", target, "vllm", "eagle3", as_published=True)
    for rows, other in ((target.embed.weight.half(), False), (target.embed.weight.flip(0), True)):
        edit_tensors(folder, lambda tensors, rows=rows: tensors.update({"embed_tokens.weight": rows}))
        assert ("another target" in doctor(drafter=folder)) == other


def test_untrained_or_broken_weights(doctor, head, target):
    fresh = serving_copy(tiny.head(target, scramble=False, taps=[2, 4, 6], draft_vocab_size=250)).state_dict()
    edit_tensors(head, lambda tensors: tensors.update(fresh | {"d2t": tensors["d2t"]}))
    assert list(doctor()) == ["untrained weights"]
    edit_tensors(head, lambda tensors: tensors["fc.weight"][0].fill_(torch.nan))
    assert list(doctor()) == ["broken weights"]


@pytest.mark.parametrize(
    ("recorded", "served", "differs"),
    [
        ([{"enable_thinking": False}], {}, True),
        ([{}, {"enable_thinking": False}], {"enable_thinking": False}, False),
        ([{"enable_thinking": True}], {}, False),  # That is the template's default.
        (None, {"enable_thinking": False}, True),  # An earlier release trained it, with no variables.
        ([], {"enable_thinking": False}, False),
    ],
)
def test_other_template_variables(recorded, served, differs, doctor, head, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(tiny.CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}")
    training = {"acceptance_length": 1.0, "recipe": {"target": {}, "train": {}}}
    if recorded is not None:
        training["chat_template_kwargs"] = recorded
    edit_config(head, lambda config: config.update(training=training))
    findings = doctor(**{"chat-template": template, "chat-template-kwargs": json.dumps(served)})
    assert ("other chat_template_kwargs" in findings) == differs


def test_a_costly_step_is_told_from_low_acceptance(doctor):
    assert list(doctor(cost=5)) == ["costly step"]


def test_contexts_grow_as_far_as_the_model_allows(target, monkeypatch):
    monkeypatch.setattr(measures, "LONG_CONTEXTS", (100, 200, 400))
    prompts = measures._long_prompts(target, QUESTIONS, ["a reply"] * 4, SamplingParams(MAX_TOKENS))
    assert [len(prompt) // 100 for prompt in prompts] == [1, 1, 2, 2]


@pytest.mark.parametrize(("name", "message"), [("ngram", "not a single head"), ("no/such", "no head at")])
def test_what_is_no_head_is_an_error_and_no_finding(name, message, doctor):
    with pytest.raises(InputError, match=message):
        doctor(drafter=name)
