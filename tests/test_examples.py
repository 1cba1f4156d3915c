"""Every example runs on tiny models, and its drafts are accepted."""

import re
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from decode.core.tree import TreeShape
from decode.engine.draft_size.policy import DraftSizePolicy
from heads.formats.native import SavedHead
from tests.support import deepseek, tiny

CLIENTS = {"tool_loop"}  # These need a server, so the server's tests run them.
EXAMPLES = sorted(path for path in (Path(__file__).parents[1] / "examples").glob("*.py") if path.stem not in CLIENTS)


def make_predictable(folder):
    """Edits a model so that it, and its MTP module, always choose token 0. A drafter then needs no training."""
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            if name.endswith("embed_tokens.weight"):
                tensor[:, 0] = 1000  # This channel now dominates every hidden state.
            elif name.endswith(("lm_head.weight", "shared_head.head.weight")):
                tensor[0, 0] = 10
            elif name.endswith("eh_proj.weight"):
                tensor[0, 0] = 1000
        save_file(tensors, path, {"format": "pt"})
    return folder


def save_head_of_token_0(folder, target):
    head = tiny.head(target, draft_vocab_size=1)
    head.d2t.copy_(torch.zeros(1))
    SavedHead(head, target.weights_hash, asdict(TreeShape(3, 1, 3))).save(folder)
    return folder


def flags_for(example, llama_folder, tmp_path):
    if example == "mtp":
        return ["--model", make_predictable(deepseek.save(tmp_path)), "--thinking", "<s>", "word0"]
    if example == "streaming":
        return ["--model", make_predictable(tiny.save_model(tmp_path))]
    if example == "eagle3":
        model = make_predictable(tiny.save_model(tmp_path / "model"))
        return ["--model", model, "--head", save_head_of_token_0(tmp_path / "head", tiny.load(model))]
    if example == "draft_model":
        return ["--model", llama_folder, "--draft-model", llama_folder]
    return ["--model", llama_folder]


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_example(script, llama_folder, tmp_path, monkeypatch, capsys):
    # An adaptive draft size follows this machine's timings, and might never draft for so small a model.
    monkeypatch.setattr(
        "decode.engine.draft_size.default.CostAwarePruning", lambda size, pass_cost, limit: DraftSizePolicy(size, limit)
    )
    flags = flags_for(script.stem, llama_folder, tmp_path)
    monkeypatch.setattr("sys.argv", [str(argument) for argument in (script, *flags)])
    runpy.run_path(str(script), run_name="__main__")
    lengths = re.findall(r"\[([\d.]+) tokens per step]", capsys.readouterr().out)
    assert float(lengths[-1]) >= 2  # Plain decoding gives 1.
