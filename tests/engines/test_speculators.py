"""Tests that the speculators package and Headstart give the same logits, whichever of the two saved the head."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from heads.formats.load import load_head
from tests.support import exports

pytestmark = pytest.mark.engine
EAGLE3 = {"method": "eagle3", "family": "llama", "layers": 1}
BLOCKS = {"family": "qwen3", "layers": 2}
BLOCK = {"aux_hidden_state_layer_ids": [2, 7], "block_size": 4, "mask_token_id": 9, "draft_vocab_size": 120}
THEIRS = {
    "eagle3": EAGLE3 | {"options": {"draft_vocab_size": 120, "norm_before_residual": True}},
    "eagle3.1": EAGLE3
    | {
        "options": {
            "draft_vocab_size": 300,
            "fc_norm": True,
            "norm_output": True,
            "eagle_aux_hidden_state_layer_ids": [1, 6],
        }
    },
    "eagle3 of qwen3": EAGLE3 | {"family": "qwen3", "options": {"draft_vocab_size": 120, "norm_before_fc": True}},
    "dflash": BLOCKS | {"method": "dflash", "options": BLOCK},
    "whole dflash": BLOCKS | {"method": "dflash", "options": BLOCK | {"draft_vocab_size": 300}},
    "dspark": BLOCKS | {"method": "dspark", "options": BLOCK | {"block_size": 3, "markov_rank": 8}},
}
OURS = {"our eagle3": {"method": "eagle3"}, "our dflash": {"method": "dflash"}}
OURS["our dspark"] = {"method": "dspark"}


@pytest.fixture(scope="module")
def scored(external_script, tmp_path_factory):
    run = external_script("HEADSTART_SPECULATORS", "in_speculators.py")
    folder = tmp_path_factory.mktemp("speculators")
    target = exports.save_target(folder / "target")
    jobs = {
        name: job | {"head": str(folder / name), "target": target.source.name} for name, job in (THEIRS | OURS).items()
    }
    ours = {}
    for name, job in OURS.items():
        changes = {"block_size": 3} if job["method"] == "dspark" else {}
        ours[name] = exports.export(folder / name, target, "speculators", job["method"], **changes)
    (folder / "jobs.json").write_text(json.dumps(jobs))
    save_file({"text": exports.TEXT}, folder / "text")
    run(folder / "jobs.json", folder / "text", folder / "logits")
    heads = ours | {name: load_head(folder / name, target.source.spec).head for name in THEIRS}
    return target, heads, load_file(folder / "logits")


@pytest.mark.parametrize("name", [*THEIRS, *OURS])
def test_the_logits_are_the_packages(name, scored):
    target, heads, theirs = scored
    found = exports.logits(heads[name], target)[:, -1, heads[name].token_ids]
    # Our exports round their copies of the target's matrices to bfloat16.
    torch.testing.assert_close(found, theirs[name], atol=0.1 if name in OURS else 1e-3, rtol=0)
    assert found.std() > 1
