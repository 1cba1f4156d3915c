"""Tests that `eval` gives the acceptance lengths that real decoding has."""

import json

import pytest

from decode.cli.main import main
from decode.eval.acceptance import paired_gain, summarise
from decode.eval.prompts import Question, write_questions
from decode.eval.replay import Step
from decode.model.target import Target
from tests.support import tiny_t5

QUESTIONS = [Question("chat", ("One", "Two")), *(Question("[b]copy", ("ab" * count,)) for count in range(3, 8))]


@pytest.fixture
def run(tmp_path):
    write_questions(tmp_path / "q.jsonl", QUESTIONS)

    def run_command(command, model, drafters, *flags):
        words = [command, "--model", model, "--max-tokens", 24, "--questions", tmp_path / "q.jsonl", *flags]
        words += ["--json", tmp_path / "out.json", *(f"--drafter={name}" for name in drafters)]
        main(list(map(str, words)))
        return json.loads((tmp_path / "out.json").read_text())["drafters"]

    return run_command


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.exhaustive), ["--temperature", 0.3]])
def test_it_agrees_with_bench_over_several_turns(flags, run, llama_folder, head_folder, capsys):
    drafters = [head_folder, f"{head_folder}+ngram", llama_folder, "self", "lookahead"]
    flags = [*flags, "--dtype", "float64"]
    replayed = run("eval", llama_folder, drafters, *flags)
    assert "[b]copy" in capsys.readouterr().out
    for found, live in zip(replayed, run("bench", llama_folder, drafters, *flags), strict=True):
        for key in ("name", "acceptance_length", "acceptance_by_category"):
            assert found[key] == live[key]
        low, high = found["acceptance_interval"]
        assert low - 1e-9 <= found["acceptance_length"] <= high + 1e-9
    assert replayed[2]["acceptance_length"] > 1.3


def test_the_target_runs_no_more_for_more_drafters(run, llama_folder, head_folder, monkeypatch):
    passes = []
    score = Target.score
    monkeypatch.setattr(Target, "score", lambda *args: passes.append(1) or score(*args))
    run("eval", llama_folder, ["ngram"])
    for_one = len(passes)
    run("eval", llama_folder, ["ngram", "suffix", head_folder])
    assert len(passes) == 2 * for_one


def test_a_target_with_an_encoder_is_decoded_live(run, tmp_path):
    model = tiny_t5.save_model(tmp_path / "t5")
    (found,), (live,) = (run(command, model, [model], "--dtype", "float64") for command in ("eval", "bench"))
    assert found["acceptance_length"] == live["acceptance_length"]


def test_the_figures_are_pooled_over_steps_and_few_questions_get_no_interval():
    steps = [Step(0, 100, 1), Step(0, 101, 3), Step(1, 300, 3), Step(1, 303, 2)]
    assert summarise(steps, QUESTIONS) == {
        "acceptance_length": 9 / 4,
        "acceptance_interval": None,
        "steps": 4,
        "acceptance_by_category": {"[b]copy": 2.5, "chat": 2.0},
        "acceptance_by_depth": [3 / 4, 2 / 3],
        "acceptance_by_context": {128: 2.0, 512: 2.5},
    }


def steps_of(lengths):
    """Returns the steps of replies of 60 tokens, each with one acceptance length."""
    return [Step(prompt, 0, length) for prompt, length in enumerate(lengths) for _ in range(60 // length)]


def test_a_small_gain_on_every_question_is_clear_however_much_the_questions_differ():
    gain = paired_gain(steps_of([1, 2, 3, 4, 5, 1]), steps_of([2, 3, 4, 5, 6, 2]))
    assert (gain.before, gain.after) == pytest.approx((360 / 197, 360 / 117))
    assert gain.is_clear and 1 <= gain.interval[0] < gain.after - gain.before < gain.interval[1] < 1.5


def test_a_gain_is_not_clear_on_one_question_or_with_too_few():
    lucky = paired_gain(steps_of([2] * 8), steps_of([2] * 7 + [6]))
    assert lucky.after > lucky.before and lucky.interval[0] == 0 and not lucky.is_clear
    few = paired_gain(steps_of([1] * 4), steps_of([6] * 4))
    assert few.interval is None and not few.is_clear
