"""Tests the `selftest` command, mostly on the tiny shapes."""

import json
import re
from pathlib import Path

import pytest
import torch

import spec_kernels
from decode import InputError
from decode.cli.main import main
from decode.eval.selftest.cases import Cases
from decode.eval.selftest.kernels import check_kernels
from decode.eval.selftest.model_sizes import MODELS
from decode.verify.base import follow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy warns on masked lanes.


def selftest(tmp_path):
    main(["selftest", "--shapes", "tiny", "--json", str(tmp_path / "report.json")])
    return json.loads((tmp_path / "report.json").read_text())


def test_it_passes_on_the_triton_kernels(tmp_path, kernel_device):
    report = selftest(tmp_path)
    assert report["passed"] and report["kernel_language"].startswith("triton") and len(report["kernels"]) > 12
    assert report["decoding"][-1]["acceptance_length"] > 1


def test_it_passes_on_the_c_kernels_and_times_them(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    report = selftest(tmp_path)
    assert report["passed"] and report["kernel_language"] == "c" and report["kernels"][0]["sdpa_seconds"] > 0


def test_the_c_kernels_pass_at_a_cpus_default_shapes():
    torch.manual_seed(0)  # as the command does, since rounding may move the last token within top-p
    cases = Cases(MODELS["135m"], torch.device("cpu"), torch.float32)
    with torch.no_grad():
        rows = list(check_kernels(cases, "c", torch.float32, timed=False))
    assert rows and [row for row in rows if not row["passed"]] == []


def wrong_kernel_of(operation, language):
    return lambda *args: args[0] * 2


def accept_least_likely(verifier, batch, nodes, logits):
    return follow(batch, nodes.tree, nodes.packing.unpack(logits.argmin(1)))


@pytest.mark.parametrize(
    ("part", "broken", "named"),
    [
        ("decode.eval.selftest.kernels.kernel_of", wrong_kernel_of, "tree_attention"),
        ("decode.verify.base.Verifier.accept", accept_least_likely, "plain"),
    ],
)
def test_it_names_what_is_broken(part, broken, named, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(part, broken)
    with pytest.raises(InputError, match=f"These failed: {named}"):
        selftest(tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["passed"] is False


def test_every_operation_with_a_kernel_has_a_case():
    sources = "".join(path.read_text() for path in Path(spec_kernels.__file__).parent.rglob("*.py"))
    covered = {case.operation.__name__ for case in Cases(MODELS["tiny"], torch.device("cpu"), torch.float32)}
    # The decoding check covers run_layers, by comparing with the model's own layers.
    assert set(re.findall(r"@has_kernel\ndef (\w+)", sources)) == covered | {"run_layers"}
