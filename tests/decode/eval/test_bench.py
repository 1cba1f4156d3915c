"""Tests the benchmark's report, its peers, and the files of questions."""

import json

import numpy as np
import pytest

from benchmarks.serve_load import KEY
from decode import LLM, GuidedDecodingParams, InputError
from decode.cli.main import main
from decode.constants import QUESTIONS
from decode.engine.draft_size.budget import VerifyBudget
from decode.engine.draft_size.cost_model import PassCost
from decode.eval.bench import first_difference
from decode.eval.bench.metrics import interval
from decode.eval.prompts import Question, by_task, read_questions, take_evenly, write_questions
from decode.model.loading.loader import load_target
from tests.support import tiny
from tests.support.serving import serving
from tests.support.wandb_file import charts


@pytest.fixture
def bench(llama_folder, tmp_path):
    write_questions(tmp_path / "q.jsonl", [Question("a", ("One", "Two")), Question("$b$", ("ababab",), "Be brief")])
    files = ["--questions", tmp_path / "q.jsonl", "--json", tmp_path / "out.json"]

    def run(*flags):
        main(list(map(str, ["bench", "--model", llama_folder, "--max-tokens", 12, *files, *flags])))
        return json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.fixture(scope="module")
def url(llama_folder):
    with LLM(llama_folder) as llm, serving(llm) as (address, _):
        yield address


def test_every_drafter_and_peer_is_reported(bench, llama_folder, head_folder, capsys):
    names = [str(head_folder), f"{head_folder}+ngram"]
    peers = ["--transformers", "--transformers", "lookup:3", "--transformers", llama_folder]
    report = bench("--drafter", names[0], "--drafter", names[1], *peers)
    assert [row["name"] for row in report["drafters"]] == names and len(report["peers"]) == 3
    for row in report["drafters"] + report["peers"]:
        assert row["identical"] == 1 and row["acceptance_length"] >= 1
        assert row["speedup"] == pytest.approx(row["tokens_per_second"] / report["plain"]["tokens_per_second"])
    assert "Speed-up" in capsys.readouterr().out


def test_a_question_brings_its_constraint_and_its_prediction(bench, tmp_path, capsys):
    questions = [
        Question("forced", ("Hi",), guided_decoding=GuidedDecodingParams(choice=["fixed text"])),
        Question("predicted", ("Hi",), guided_decoding=GuidedDecodingParams(regex="a{9,}"), prediction="a" * 20),
        Question("free", ("Hi",)),
    ]
    write_questions(tmp_path / "q.jsonl", questions)
    assert read_questions(tmp_path / "q.jsonl") == questions
    report = bench("--drafter", "external")
    (row,) = report["drafters"]
    assert row["acceptance_by_category"] == {"forced": 10, "predicted": pytest.approx(10, abs=1), "free": 1}
    assert row["identical"] == report["plain"]["acceptance_length"] == 1
    assert report["unconstrained_step_seconds"] > 0 and "Without the constraints" in capsys.readouterr().out
    with pytest.raises((InputError, SystemExit)):
        bench("--transformers")


def test_the_stages_add_up_to_the_step_and_the_limit_is_the_weights(bench, head_folder):
    report = bench("--drafter", head_folder)
    (row,), limit = report["drafters"], report["limit"]
    assert min(row["stage_seconds"].values()) > 0 == report["plain"]["stage_seconds"]["propose"]
    assert sum(row["stage_seconds"].values()) <= row["step_seconds"]
    assert limit["step_seconds"] == limit["weight_bytes"] / limit["bytes_per_second"]
    assert bench("--weights", "int8")["limit"]["weight_bytes"] < limit["weight_bytes"] * 0.6


def test_a_batch_generates_what_its_prompts_generate_alone(bench, head_folder):
    report = bench("--drafter", head_folder, "--transformers", "--batch-size", 2, "--dtype", "float64")
    assert [row["identical"] for row in report["drafters"] + report["peers"]] == [1, 1]


def test_an_adaptive_draft_is_pruned_as_in_serving(bench, head_folder, monkeypatch):
    pruned = []
    monkeypatch.setattr(PassCost, "of", lambda target: PassCost([1, 512], [11, 522]))
    select = VerifyBudget.select
    monkeypatch.setattr(VerifyBudget, "select", lambda budget, tree: pruned.append(tree) or select(budget, tree))
    assert not bench("--drafter", head_folder)["adaptive_draft"] and not pruned
    report = bench("--drafter", head_folder, "--adaptive-draft", "--dtype", "float64")
    assert report["adaptive_draft"] and pruned and report["drafters"][0]["identical"] == 1


def test_a_server_is_timed_on_the_same_prompts(bench, url, monkeypatch):
    monkeypatch.setattr("decode.eval.bench.openai_backend.SETTLE_SECONDS", 0)
    with pytest.raises(InputError, match="Set OPENAI_API_KEY"):
        bench("--server", f"ours={url}")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (row,) = bench("--server", f"ours={url}")["peers"]
    assert (row["name"], row["identical"], row["acceptance_length"]) == ("ours", 1, None)


def test_it_is_drawn_and_logged(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    report = bench("--drafter", "ngram", "--plot", tmp_path / "plot.png", "--wandb", "tests")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert charts(tmp_path)["ngram/speedup"] == [report["drafters"][0]["speedup"]]


@pytest.mark.filterwarnings("error:Glyph")
def test_a_category_stays_text_in_the_tables_and_the_plot(bench, tmp_path, capsys):
    write_questions(tmp_path / "q.jsonl", [Question("$\\no$[b]\x1b[2J\u4e2d", ("Hi",))])
    bench("--drafter", "ngram", "--plot", tmp_path / "plot.svg")
    assert "$\\no$[b]\\x1b[2J\u4e2d" in capsys.readouterr().out
    assert "$\\no$[b]\\x1b[2J\\u4e2d" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-size", 3], "number of questions, 2"),
        (["--adaptive-draft"], "Add --drafter"),
        (["--plot", "plot.txt"], "End its name"),
        (["--server", "nameless"], "needs a name and a URL"),
        (["--transformers", "lookup:0"], "no length above 0"),
        (["--transformers", "lookup", "--batch-size", 2], "only at batch size 1"),
        (["--transformers", "--tensor-parallel-size", 2], "runs the whole model in one process"),
        (["--transformers", "--transformers"], "2 rows would be named transformers"),
    ],
)
def test_a_bad_flag_is_refused_before_the_weights_load(flags, message, bench, monkeypatch):
    monkeypatch.delattr("decode.engine.runner.tensor_parallel.load_target")
    with pytest.raises(InputError, match=message):
        bench(*flags)


def test_the_interval_holds_the_speedup_and_needs_enough_batches():
    base = np.linspace(10, 20, 12)
    low, high = interval(base * np.tile([1.5, 2.5], 6), base, 1)
    assert 1.5 < low < 2 < high < 2.5
    assert interval(2 * base, base, 1) == pytest.approx([2, 2]) and interval(2 * base, base, 4) is None


def test_spec_benchs_categories_are_its_six_tasks():
    names = "writing roleplay reasoning math coding extraction stem humanities translation summarization qa"
    questions = [Question(name, ("Hi",)) for name in [*names.split(), "math_reasoning", "rag"]]
    assert len({question.category for question in by_task(questions)}) == 6


def test_bench_shows_where_a_text_differs(llama_folder, monkeypatch, capsys):
    def load_then_break_the_cache(source):
        target = load_target(source)  # The check at load would refuse a cache that is already broken.
        monkeypatch.setattr("decode.kv_cache.cache.KVStore.move", lambda *args: None)
        return target

    monkeypatch.setattr("decode.engine.runner.tensor_parallel.load_target", load_then_break_the_cache)
    monkeypatch.setattr("decode.cli.main._drafter", lambda *args: tiny.RandomDrafter(200))
    main(["bench", "--model", str(llama_folder), "--drafter", "broken", "--limit", "2", "--max-tokens", "120"])
    assert "broken first differs from plain decoding at question" in capsys.readouterr().out


def test_a_difference_comes_with_its_logit_gap(llama):
    logits = llama.source.load_model()(tiny.torch.tensor([[5, 9, 7]])).logits[0, -1]
    found = first_difference(llama, [5, 9], [7, 20, 1], [7, 30, 1])
    assert found == {"token": 2, "logit_gap": pytest.approx((logits[20] - logits[30]).item(), abs=1e-5)}


def test_a_limit_takes_evenly_from_the_categories():
    questions = [Question(category, (str(n),)) for n, category in enumerate("aaaabcc")]
    assert [question.turns[0] for question in take_evenly(questions, 5)] == ["0", "4", "5", "1", "6"]
    assert len(take_evenly(read_questions(QUESTIONS), None)) == 16


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file at"),
        ("\n", "no questions"),
        ('\n{"turns": "a"}', "line 2: turns is not a list"),
        ("{", "line 1: it is not JSON"),
    ],
)
def test_a_bad_question_file_is_explained(content, message, tmp_path):
    if content:
        (tmp_path / "q").write_text(content)
    with pytest.raises(InputError, match=message):
        read_questions(tmp_path / "q")
