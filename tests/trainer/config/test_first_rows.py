"""Tests that bad data is reported before torch is imported, and by a dry run."""

import json
import os
import subprocess
import sys

import pytest

from decode import InputError
from trainer.cli import main
from trainer.config.data_config import DataConfig, SourceConfig
from trainer.config.first_rows import FIRST_ROWS, check_first_rows
from trainer.config.loader import load_multi_head_config
from trainer.config.recipe_layers import SHIPPED, data_section, read_layers

GOOD, BAD = '{"prompt": "Hi"}\n', '{"colour": "red"}\n'
# It runs `python -m trainer` on each command line, and prints the errors and the large libraries that were imported.
PROGRAM = """
import json, runpy, sys

errors = []
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        runpy.run_module("trainer", run_name="__main__")
    except SystemExit as ended:
        errors.append(ended.code)
print(json.dumps([errors, sorted({"torch", "transformers", "lightning"} & set(sys.modules))]))
"""


def test_both_commands_report_bad_data_without_importing_torch(tmp_path):
    (tmp_path / "bad.jsonl").write_text("oops\n" + GOOD)
    cases = {
        f"--data.path={tmp_path}/missing.jsonl": "no file at",
        f"--data.path={tmp_path}/bad.jsonl": "line 1: it is not JSON",
        f"--data.mix=[{{path: acme/chats}}, {{path: {tmp_path}/bad.jsonl}}]": "line 1: it is not JSON",
    }
    lines = [[command, "--recipe=eagle3_llama8b", flag] for command in ("fit", "data") for flag in cases]
    env = os.environ | {"PYTHONPATH": str(SHIPPED.parent)}
    command = [sys.executable, "-c", PROGRAM, json.dumps(lines)]
    errors, imported = json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))
    assert imported == []
    for error, expected in zip(errors, [*cases.values()] * 2, strict=True):
        assert expected in error


@pytest.mark.parametrize(
    ("text", "keys", "outcome"),
    [
        (GOOD + BAD, {}, "line 2: .*skip_bad_rows"),
        (BAD + GOOD, {}, "line 1: .*skip_bad_rows"),
        (BAD * 2, {}, "line 1: (?!.*skip_bad_rows)"),
        (BAD * FIRST_ROWS + GOOD, {}, "line 1: "),
        (BAD * 2, {"skip_bad_rows": True}, "no rows to learn from"),
        ("", {}, "no rows to learn from"),
        (GOOD, {"split": "test"}, "is local"),
        (BAD + GOOD, {"skip_bad_rows": True}, 1),
        (BAD * FIRST_ROWS + GOOD, {"skip_bad_rows": True}, 0),
        (GOOD + BAD, {"rows": 1}, 1),
        (GOOD * FIRST_ROWS + BAD, {}, FIRST_ROWS),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_first_rows_are_refused_only_if_the_run_would_be(text, keys, outcome, tmp_path):
    (tmp_path / "a.jsonl").write_text(text)
    data = DataConfig(str(tmp_path / "a.jsonl"), **keys)
    if isinstance(outcome, int):
        assert check_first_rows(data) == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            check_first_rows(data)


def test_a_pipe_is_refused_and_not_consumed():
    reading, writing = os.pipe()
    os.write(writing, GOOD.encode())
    os.close(writing)
    with open(reading) as pipe:
        with pytest.raises(InputError, match="There is no file"):
            check_first_rows(DataConfig(mix=[SourceConfig(f"/dev/fd/{reading}")]))
        assert pipe.read() == GOOD


@pytest.mark.parametrize(
    "flags", [[], ["--data.path=a.csv", "--data.rows=1e3"], ["--data.mix=[{path: a.csv}]"], ["--data.path=null"]]
)
def test_the_early_data_section_is_the_recipe_s(flags):
    for name in ("eagle3_llama8b", "compare_smollm135m"):
        assert data_section(read_layers(name, flags)) == load_multi_head_config(name, flags).shared.data


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.parametrize(
    ("text", "message"), [(GOOD * 200 + BAD, "line 201"), (GOOD * 2, "validation.prompts")], ids=["late", "few"]
)
def test_a_dry_run_checks_every_local_row(text, message, has_tokenizer, recipe_file, tmp_path):
    (tmp_path / "a.jsonl").write_text(text)
    recipe = recipe_file if has_tokenizer else "eagle3_llama8b"
    with pytest.raises(InputError, match=message):
        main.main(
            ["fit", "--dry-run", "--recipe", recipe, f"--data.path={tmp_path}/a.jsonl", f"--output={tmp_path}/run"]
        )
    assert not (tmp_path / "run").exists()
