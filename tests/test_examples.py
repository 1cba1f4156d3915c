"""Every example runs, on tiny models."""

import re
import runpy
from pathlib import Path

import pytest

from tests import deepseek

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_example(script, llama_folder, head_folder, tmp_path, monkeypatch, capsys):
    model, flags = llama_folder, {"eagle3": ["--head", head_folder], "draft_model": ["--draft-model", llama_folder]}
    if script.stem == "mtp":
        model, flags["mtp"] = deepseek.save(tmp_path), ["--thinking", "<s>", "word0"]
    monkeypatch.setattr("sys.argv", list(map(str, [script, "--model", model, *flags.get(script.stem, [])])))
    runpy.run_path(str(script), run_name="__main__")
    lengths = re.findall(r"\[([\d.]+) tokens a step]", capsys.readouterr().out)
    assert float(lengths[-1]) >= (2 if script.stem in ("ngram", "draft_model", "external_drafts") else 1)
