"""The installed `headstart` program has the commands of both packages."""

import re
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from decode.cli.main import COMMANDS as DECODE_COMMANDS
from tests.support.processes import free_port, started
from trainer.cli import headstart
from trainer.cli.args import COMMANDS as TRAINER_COMMANDS

PROGRAM = Path(sysconfig.get_path("scripts"), "headstart")


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        ("--version", 0, f"headstart {version('headstart')}"),
        ("--help", 0, "usage: headstart [-h] [--version] COMMAND"),
        ("fit --help", 0, "usage: headstart fit --recipe"),
        ("fitt", 2, "headstart: error: argument COMMAND: invalid choice: 'fitt'"),
        ("serve --model m --prot\x1b", 2, "headstart: error: unrecognized arguments: --prot\\x1b"),
    ],
)
def test_help_and_typos_are_answered_without_torch(words, status, expected):
    command = [sys.executable, "-X", "importtime", PROGRAM, *words.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status
    assert expected in result.stdout + result.stderr
    assert not re.search(r"\| +(torch|transformers|numpy)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("command", [*TRAINER_COMMANDS, *DECODE_COMMANDS])
def test_each_usage_line_names_the_program(command, capsys):
    with pytest.raises(SystemExit):
        headstart.build_parser().parse_args([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: headstart {command} ")


@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("trainer", "fit --recipe r --train.lr 1"),
        ("trainer", "data --recipe r"),
        ("trainer", "export head --to folder"),
        ("decode", "generate --model m Hi"),
    ],
)
def test_a_command_reaches_its_package_with_all_its_arguments(package, words, monkeypatch):
    calls = []
    monkeypatch.setattr(f"{package}.cli.main.main", calls.append)
    monkeypatch.setattr("spec_common.console.run_command", lambda main: main(sys.argv[1:]))
    monkeypatch.setattr("sys.argv", ["headstart", *words.split()])
    headstart.main()
    assert calls == [words.split()]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_fit_starts_further_ranks(llama_folder, tmp_path):
    flags = (
        "--recipe eagle3_smollm135m --parallel.ranks 2 --target.dtype float32 --head.draft_vocab_size 200 "
        "--data.chats 24 --data.max_prompt_tokens 8 --data.max_reply_tokens 8 --train.epochs 1 "
        "--validation.prompts 2 --validation.max_tokens 8 --validation.times 1 --validation.timed_prompts 1"
    )
    paths = ["--target.model", llama_folder, "--output", tmp_path / "run"]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WANDB_MODE": "disabled"}
    with started(PROGRAM, "fit", *flags.split(), *paths, **variables) as process:
        status, output = process.finish()
    assert status == 0, output
    assert "Starting 2 ranks" in output
    assert (tmp_path / "run" / "head" / "model.safetensors").exists()
