import json
import subprocess
import sys

import pytest

from decode import InputError, SamplingParams
from decode.bench import first_difference
from decode.cli import main
from decode.questions import BUILT_IN, Question, read_questions, take_evenly, write_questions
from tests import tiny


def test_generate_streams_the_same_reply_with_any_drafter(llama, llama_folder, head_folder, capsys):
    prompt = llama.source.chat_ids([{"role": "user", "content": "[bold]Hi"}])
    (expected,) = tiny.decode(llama, None, [prompt], SamplingParams(40, 0.7, seed=5))
    for drafter in ([], ["--drafter", f"{head_folder}+ngram", "--draft-tokens", "5"]):
        options = ["--dtype", "float64", "--max-tokens", "40", "--temperature", "0.7", "--seed", "5", *drafter]
        main(["generate", "--model", str(llama_folder), *options, "[bold]Hi"])
        assert capsys.readouterr().out == expected.text + "\n"


def test_bench_reports_every_drafter(llama_folder, head_folder, tmp_path, capsys):
    write_questions(tmp_path / "q.jsonl", [Question("a", ("One", "Two")), Question("b", ("ababab",), "Be brief")])
    names = [str(head_folder), f"{head_folder}+ngram"]
    files = ["--questions", str(tmp_path / "q.jsonl"), "--json", str(tmp_path / "out.json")]
    drafters = [word for name in names for word in ("--drafter", name)]
    main(["bench", "--model", str(llama_folder), *drafters, *files, "--max-tokens", "12", "--transformers"])
    report = json.loads((tmp_path / "out.json").read_text())
    assert [row["name"] for row in report["drafters"]] == names
    for row in report["drafters"] + report["peers"]:
        assert row["identical"] == 1 and row["acceptance_length"] >= 1
        assert row["speedup"] == pytest.approx(row["tokens_per_second"] / report["plain"]["tokens_per_second"])
    assert "Speed-up" in capsys.readouterr().out


def test_bench_shows_where_a_text_differs(llama_folder, monkeypatch, capsys):
    monkeypatch.setattr("decode.cache.KVStore.move", lambda *args: None)
    monkeypatch.setattr("decode.cli._drafter", lambda *args: tiny.RandomDrafter(200))
    main(["bench", "--model", str(llama_folder), "--drafter", "broken", "--limit", "2", "--max-tokens", "120"])
    assert "broken first differs from plain decoding at question" in capsys.readouterr().out


def test_a_difference_comes_with_its_logit_gap(llama):
    logits = llama.source.load_model()(tiny.torch.tensor([[5, 9, 7]])).logits[0, -1]
    found = first_difference(llama, [5, 9], [7, 20, 1], [7, 30, 1])
    assert found == {"token": 2, "logit_gap": pytest.approx((logits[20] - logits[30]).item(), abs=1e-5)}


def test_a_limit_takes_evenly_from_the_categories():
    questions = [Question(category, (str(n),)) for n, category in enumerate("aaaabcc")]
    assert [question.turns[0] for question in take_evenly(questions, 5)] == ["0", "4", "5", "1", "6"]
    assert len(take_evenly(read_questions(BUILT_IN), None)) == 16


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), ("\n", "no questions"), ('\n{"turns": "a"}', "line 2 has no list"), ("{", "line 1 is not")],
)
def test_a_bad_question_file_is_explained(content, message, tmp_path):
    if content:
        (tmp_path / "q").write_text(content)
    with pytest.raises(InputError, match=message):
        read_questions(tmp_path / "q")


def test_an_error_is_one_line_without_a_traceback(llama_folder):
    command = [sys.executable, "-m", "decode", "generate", "--model", llama_folder, "a" * 400]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: The prompt has") and result.stderr.count("\n") == 1
