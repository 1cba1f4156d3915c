"""The commands print plain text and short errors, and their help matches the code."""

import math
import re
import subprocess
import sys

import pytest
from rich.table import Table

from decode import InputError, KvCacheConfig, SamplingParams
from decode.cli import args as decode_flags
from decode.cli.main import main
from decode.cli.verifier_flags import VERIFIER_SETTINGS, VERIFIERS
from decode.constants import BUILT_IN_DRAFTERS, KV_CACHE_FRACTION
from decode.drafters.registry import BUILT_IN
from decode.engine.engine import Engine
from decode.eval.drafted_text import drafted_pieces
from decode.eval.selftest.model_sizes import MODELS
from heads.formats.engines import FORMATS, OURS
from spec_common.console import out
from tests.support import tiny
from trainer.cli import args as trainer_flags


def test_generate_streams_the_same_reply_with_any_drafter(llama, llama_folder, head_folder, capsys):
    prompt = llama.source.chat.ids([{"role": "user", "content": "[bold]Hi"}])
    (expected,) = tiny.decode(llama, None, [prompt], SamplingParams(40, 0.7, seed=5))
    for drafter in ([], ["--drafter", f"{head_folder}+ngram", "--draft-tokens", "5"]):
        options = ["--dtype", "float64", "--max-tokens", "40", "--temperature", "0.7", "--seed", "5", *drafter]
        main(["generate", "--model", str(llama_folder), *options, "[bold]Hi"])
        assert capsys.readouterr().out == expected.text + "\n"


@pytest.mark.slow
def test_an_error_is_one_line_without_a_traceback(llama_folder):
    command = [sys.executable, "-m", "decode", "generate", "--model", llama_folder, "a" * 400]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: The prompt has") and result.stderr.count("\n") == 1


def test_generate_ends_with_an_error_if_the_logits_are_not_finite(llama_folder, monkeypatch, capsys):
    target = tiny.load(llama_folder)
    target.model.get_input_embeddings().weight.data.fill_(math.nan)
    monkeypatch.setattr("decode.engine.runner.tensor_parallel.load_target", lambda source: target)
    with pytest.raises(InputError, match="not finite"):
        main(["generate", "--model", str(llama_folder), "Hi"])
    assert not capsys.readouterr().out.strip()


def test_color_marks_the_tokens_that_were_drafted(llama, llama_folder, capsys):
    (plain,) = tiny.decode(llama, None, [[5, 9]], SamplingParams(9, logit_bias={260: 99.0}))
    engine = Engine(llama, tiny.Oracle([plain], depth=3))
    pieces = list(drafted_pieces(engine, engine.request([5, 9], plain.params)))
    assert pieces == [("word2", False), *[("word2" * 3, True), ("word2", False)] * 2]
    flags = ["--drafter=self", "--fixed-draft", "--color", "--max-tokens=99"]
    main(["generate", "--model", str(llama_folder), *flags, "Hi"])
    assert "\x1b[32m" in capsys.readouterr().out


def test_a_users_escape_codes_and_markup_stay_text(capsys):
    table = Table("[red]\x1b[2J")
    out.print("[bold]a\x1b]0;x\x07 :smile:", table)
    shown = capsys.readouterr().out
    assert "[bold]a\\x1b]0;x\\x07 :smile:" in shown and "[red]\\x1b[2J" in shown and "\x1b" not in shown


@pytest.mark.parametrize("words", ["decode --help", "decode serve --help", "trainer fit --help"])
def test_help_imports_no_library(words):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", *words.split()], capture_output=True, text=True)
    assert result.returncode == 0 and "usage:" in result.stdout
    assert not re.search(r"\| +(torch|transformers|numpy|rich|yaml)$", result.stderr, re.MULTILINE)


def test_every_flag_is_explained_and_its_choices_match_the_code():
    commands = {}
    for flags in (decode_flags, trainer_flags):
        commands |= flags.build_parser()._actions[1].choices
    actions = {(name, action.dest): action for name, parser in commands.items() for action in parser._actions}
    assert all(len(action.help.split()) > 2 for action in actions.values())
    assert BUILT_IN_DRAFTERS.split(", ") == list(BUILT_IN)
    assert actions["export", "format"].choices == (*FORMATS, OURS)
    assert actions["selftest", "shapes"].choices == tuple(MODELS)
    assert actions["serve", "acceptance"].choices == ("match", *VERIFIERS)
    assert KvCacheConfig.free_gpu_memory_fraction == KV_CACHE_FRACTION
    assert all(
        f"(default: {field.default})" in actions["serve", name].help for name, (_, field) in VERIFIER_SETTINGS.items()
    )


def test_serve_has_flags_for_graphs_overlap_and_the_token_budget(llama_folder, monkeypatch, graph_device):
    configs = []
    monkeypatch.setattr("decode.llm.Engine", lambda target, drafter, config: configs.append(config) or 1 / 0)
    for flags in ([], ["--no-cuda-graphs", "--no-overlap", "--max-num-tokens", "77"]):
        with pytest.raises(ZeroDivisionError):
            main(["serve", "--model", str(llama_folder), "--port", "0", *flags])
    found = [(config.cuda_graphs is None, config.overlap, config.max_num_tokens) for config in configs]
    assert found == [(False, None, None), (True, False, 77)]
