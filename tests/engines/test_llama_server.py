"""Tests that real llama.cpp serves our GGUF heads with the command that we print, and accepts as many drafts."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from huggingface_hub import snapshot_download

from decode import SamplingParams
from decode.constants import QUESTIONS
from decode.core.tree import TreeShape
from decode.drafters.head.configs import HeadDecodingConfig
from decode.eval.prompts import read_questions
from heads.formats.commands import TARGET_GGUF
from heads.formats.engines import chain_length
from heads.formats.native import SavedHead
from tests.support import learning, tiny
from trainer import export
from trainer.data.collate import collate
from trainer.training.precision import serving_copy

httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.engine

TOLERANCE = 0.03
STARTUP_SECONDS = 300
REAL_MAX_TOKENS = 96
TINY_MAX_TOKENS = 40
TINY_PROMPTS = [[10 + index, 50 + 3 * index, 90, 7] for index in range(24)]
# A head that has only half learnt its replies loses acceptance to any fault in its export.
TINY_TRAINING_STEPS = 25
# A tiny random target has close logits, so any rounding would change its replies.
EXACT_ATTENTION = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]

SCALED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 40}
TARGETS = {
    "llama": {},
    "llama3": {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen3": {"family": "qwen3", "num_attention_heads": 6, "rope_parameters": SCALED | {"rope_type": "yarn"}},
}
EAGLE3 = {"kind": "eagle3", "fc_norm": False, "draft_vocab_size": 280}
DFLASH = {"kind": "dflash", "layers": 2, "block_size": 4, "taps": [2, 5], "draft_vocab_size": 280}
DSPARK = DFLASH | {"anchor_predicts": True, "markov_rank": 8, "confidence": True}
DFLASH2 = DFLASH | {"draft_vocab_size": None, "conv_kernel_size": 2, "selector_rank": 8, "selector_top_k": 4}
TINY_CASES = {
    "eagle3": ("llama", EAGLE3),
    "eagle3 with both norms": ("llama3", EAGLE3 | {"norm_before_fc": True, "norm_before_residual": True}),
    "eagle3 with the whole vocabulary": ("qwen3", EAGLE3 | {"draft_vocab_size": None}),
    "dflash": ("llama3", DFLASH),
    "dflash with the target's output matrix": ("qwen3", DFLASH | {"draft_vocab_size": None}),
    "dspark": ("llama", DSPARK),
    "dspark whose anchor does not predict": ("qwen3", DSPARK | {"anchor_predicts": False, "own_lm_head": True}),
    "dflash2": ("qwen3", DFLASH2),
}


@pytest.fixture(scope="module")
def source():
    folder = os.environ.get("HEADSTART_LLAMA_CPP")
    if not folder:
        pytest.skip("HEADSTART_LLAMA_CPP does not name llama.cpp's source; see docs/export.md")
    return Path(folder).resolve()


@pytest.fixture(scope="module")
def binaries(source):
    folder = Path(os.environ.get("HEADSTART_LLAMA_CPP_BUILD", source / "build"), "bin").resolve()
    if not (folder / "llama-server").exists():
        pytest.skip(f"There is no llama-server in {folder}; set HEADSTART_LLAMA_CPP_BUILD")
    return folder


@pytest.fixture(scope="module")
def tiny_targets(source, binaries, tmp_path_factory):
    """Returns a folder that holds each of `TARGETS` under its name, and as NAME.gguf."""
    root = tmp_path_factory.mktemp("targets")
    folders = [tiny.save_model(root / name, sharpness=4, **changes) for name, changes in TARGETS.items()]
    run_python(Path(__file__).with_name("in_llama_cpp.py"), source, *folders)
    return root


@pytest.fixture
def compare(binaries, tmp_path, capsys, request):
    """Makes a function that exports a head, decodes in both engines, and compares their acceptance lengths."""

    def run(head_folder, target, target_gguf, prompts, max_tokens, flags=()):
        saved = SavedHead.load(head_folder)
        capsys.readouterr()
        export.export(saved, "gguf", tmp_path / "export")
        program, *arguments = shlex.split(capsys.readouterr().out)
        arguments[arguments.index(TARGET_GGUF)] = target_gguf
        with serve([binaries / program, *arguments, *flags]) as client:
            replies, theirs = decode_in_server(client, prompts, max_tokens)

        config = HeadDecodingConfig(speculative_model=head_folder, max_draft_len=chain_length(saved.head.config))
        requests = tiny.decode(target, config.build(target.source.spec), prompts, SamplingParams(max_tokens))
        ours = tiny.acceptance(requests).length
        num_same = sum(reply == finished.reply for reply, finished in zip(replies, requests, strict=True))
        with capsys.disabled():
            print(f"\n{request.node.name}: llama.cpp {theirs:.3f}, ours {ours:.3f}; {num_same} of {len(prompts)} equal")
        assert ours > 1.3
        assert theirs == pytest.approx(ours, rel=TOLERANCE)

    return run


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr[-6000:]


@contextmanager
def serve(command):
    """Starts llama-server on a Unix socket of its own, and yields a client once it has loaded the models."""
    with TemporaryDirectory() as folder:  # pytest's folders can be too long for a socket's path
        socket_path = str(Path(folder, "server.sock"))
        log_path = Path(folder, "server.log")
        flags = ["--host", socket_path, "--offline", "--parallel", "1", "--ctx-size", "512"]
        flags += ["--threads", str(torch.get_num_threads())]
        with log_path.open("w") as log:
            server = subprocess.Popen([*command, *flags], stdout=log, stderr=log)
        transport = httpx.HTTPTransport(uds=socket_path)
        try:
            with httpx.Client(transport=transport, base_url="http://localhost", timeout=600) as client:
                wait_until_ready(client, server, log_path)
                yield client
        finally:
            server.kill()
            server.wait()


def wait_until_ready(client, server, log_path):
    deadline = time.monotonic() + STARTUP_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.1)
    pytest.fail(f"llama-server did not start:\n{log_path.read_text()[-6000:]}")


def decode_in_server(client, prompts, max_tokens):
    """Returns the greedy replies, and the acceptance length: tokens / steps, without the tokens from prefills."""
    options = {"n_predict": max_tokens, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    replies = []
    num_accepted = 0
    for prompt in prompts:
        answer = client.post("/completion", json={"prompt": prompt, **options}).raise_for_status().json()
        replies.append(answer["tokens"])
        num_accepted += answer["timings"].get("draft_n_accepted", 0)
    num_tokens = sum(len(reply) - 1 for reply in replies)
    return replies, num_tokens / (num_tokens - num_accepted)


def train_tiny_head(target, options, folder):
    requests = tiny.decode(target, None, TINY_PROMPTS, SamplingParams(TINY_MAX_TOKENS))
    batch = collate([learning.sample_of(request) for request in requests])
    depth = 3 if options["kind"] == "eagle3" else None  # DFlash trains its whole block
    module = learning.module_for(target, options, depth=depth, lr=0.02)
    learning.train(module, [batch] * TINY_TRAINING_STEPS)
    (head,) = module.heads.values()
    SavedHead(serving_copy(head), target.weights_hash, asdict(TreeShape(3, 1, 3))).save(folder)


@pytest.mark.parametrize("case", TINY_CASES)
def test_a_tiny_head_accepts_as_much_in_llama_cpp(case, tiny_targets, compare, tmp_path):
    target_name, options = TINY_CASES[case]
    target = tiny.load(tiny_targets / target_name, "float32")
    train_tiny_head(target, options, tmp_path / "head")
    target_gguf = tiny_targets / f"{target_name}.gguf"
    compare(tmp_path / "head", target, target_gguf, TINY_PROMPTS, TINY_MAX_TOKENS, EXACT_ATTENTION)


@pytest.mark.parametrize("variable", ["HEADSTART_GGUF_RUN", "HEADSTART_DRAFT_MODEL_RUN"])
def test_a_real_head_accepts_as_much_in_llama_cpp(variable, source, compare, tmp_path):
    """A draft model needs a real target, since llama.cpp compares their tokenizers."""
    run = os.environ.get(variable)
    if not run:
        pytest.skip(f"{variable} does not name a finished run; see docs/export.md")
    model = SavedHead.load(run).head.target.name
    target = tiny.load(model, "float32")
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    target_gguf = tmp_path / "target.gguf"
    run_python(source / "convert_hf_to_gguf.py", folder, "--outtype", "f16", "--outfile", target_gguf)
    prompts = [question.prompt(target.source) for question in read_questions(QUESTIONS)]
    compare(run, target, target_gguf, prompts, REAL_MAX_TOKENS)
