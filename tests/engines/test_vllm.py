"""Tests that real vLLM serves our exports with the command that we print, and drafts what we draft."""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch

from decode import SamplingParams
from decode.constants import QUESTIONS
from decode.drafters.head.configs import HeadDecodingConfig
from decode.eval.prompts import read_questions
from heads.formats.load import SIDECAR, load_head
from tests.support import exports, tiny
from trainer.cli import main

pytestmark = pytest.mark.engine
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 128
CHAIN = 3
COMPARED_DRAFTS = 100


@pytest.fixture(scope="module")
def in_vllm(external_script):
    return external_script("HEADSTART_VLLM", "in_vllm.py")


@pytest.fixture(scope="module")
def heads(in_vllm):
    run = os.environ.get("HEADSTART_RUN")
    if not run:
        pytest.skip("HEADSTART_RUN does not name a finished run of compare_smollm135m.yaml")
    return Path(run, "heads")


@pytest.fixture(scope="module")
def target(heads):
    return tiny.load(MODEL, "float32")


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, "vllm") for name in ("eagle3", "eagle", "medusa", "dflash")),
        ("eagle3", "speculators"),
        ("dflash", "speculators"),
    ],
)
def test_vllm_accepts_what_we_accept(name, engine, in_vllm, heads, target, tmp_path, capsys):
    folder = tmp_path / "export"
    job = tmp_path / "job.json"
    answer = tmp_path / "answer.json"
    main.main(["export", str(heads / name), "--to", str(folder), "--format", engine])
    _, _, model, *flags = shlex.split(capsys.readouterr().out)
    llm = {"model": model} | ({"speculative_config": json.loads(flags[1])} if flags else {})
    prompts = [target.source.chat.ids(question.messages()) for question in read_questions(QUESTIONS)]
    job.write_text(json.dumps({"llm": llm, "prompts": prompts, "max_tokens": MAX_TOKENS}))
    in_vllm(job, answer)
    theirs = json.loads(answer.read_text())

    drafter = HeadDecodingConfig(speculative_model=heads / name, max_draft_len=CHAIN).build(target.source.spec)
    ours = tiny.acceptance(tiny.decode(target, drafter, prompts, SamplingParams(MAX_TOKENS))).length
    (folder / SIDECAR).unlink()
    head = load_head(folder, target.source.spec).head
    sample = theirs["drafts"][:: len(theirs["drafts"]) // COMPARED_DRAFTS]
    # The last row's chain runs along vLLM's draft.
    chains = (exports.logits(head, target, torch.tensor([*text, *draft]), CHAIN)[:, -1] for text, draft in sample)
    same = [chain.argmax(dim=1).tolist() == draft for chain, (_, draft) in zip(chains, sample, strict=True)]
    with capsys.disabled():
        lengths = f"vLLM {theirs['acceptance_length']:.3f}, ours {ours:.3f}"
        print(f"\n{name} as {engine}: {lengths}; {sum(same)} of {len(same)} drafts equal")
    assert theirs["acceptance_length"] == pytest.approx(ours, rel=0.02) and ours > 1.1
    assert sum(same) >= 0.98 * len(same)
