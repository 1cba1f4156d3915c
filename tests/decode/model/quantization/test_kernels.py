"""The GPU path of quantised weights, with stand-ins on a CPU for the libraries' kernels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.linear import SideBySide, bytes_read
from decode.model.quantization import expert_kernels, linear_kernels
from decode.model.quantization.kernel_choice import fewest_activation_bits
from decode.model.quantization.memory import bytes_on_gpu
from tests.support import exports, quantised, tiny
from tests.support.guards import NoCopies, NoValueDependence
from tests.support.quantised import as_block_fp8, as_compressed_tensors, as_modelopt
from tests.support.quantised_kernels import imitate_gpu

AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)
FP8 = partial(as_modelopt, algorithm="FP8")
NVFP4 = partial(as_modelopt, algorithm="NVFP4")


def preset(name, **exceptions):
    return partial(as_compressed_tensors, preset=name, **exceptions)


def save(tmp_path, write, family="qwen2"):
    """Each projection has a range of its own, so that a merged one cannot do with its neighbour's scale."""

    def vary(tensors):
        for name, tensor in tensors.items():
            if name.endswith("bias"):
                tensor.normal_(std=0.3)
            tensor *= 0.3 if "k_proj" in name or "up_proj" in name else 1

    sizes = quantised.LLAMA if family == "qwen2" else quantised.MOE
    folder = tiny.save_model(tmp_path / "model", family, **sizes | {"num_hidden_layers": 1})
    exports.edit_tensors(folder, vary)
    return folder, write(folder)


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def assert_estimated(target, capability):
    """Compares the estimate from the config with the bytes that the loaded model has."""
    estimate = bytes_on_gpu(target.source.build_model(), target.source.schemes, capability, is_shard=False)
    assert estimate == pytest.approx(bytes_read(target.model) + target.embed.weight.nbytes, rel=0.01)


@pytest.mark.parametrize(
    ("write", "capability", "kernel", "tolerance"),
    [
        (FP8, ADA, linear_kernels.Fp8Linear, 0.04),
        (preset("FP8_DYNAMIC"), HOPPER, linear_kernels.Fp8Linear, 0.04),
        (as_block_fp8, HOPPER, linear_kernels.BlockFp8Linear, 0.04),
        (as_block_fp8, ADA, linear_kernels.TritonBlockFp8Linear, 0.01),
        (preset("W8A8"), AMPERE, linear_kernels.Int8Linear, 0.02),
        (preset("W4A16_ASYM"), AMPERE, linear_kernels.Int4Linear, 0.01),
        (NVFP4, BLACKWELL, linear_kernels.Nvfp4Linear, 0.12),
    ],
)
def test_merged_projections_stay_quantised(write, capability, kernel, tolerance, tmp_path, monkeypatch, caplog):
    imitate_gpu(monkeypatch, capability)
    found, expected = (tiny.load(folder, "bfloat16") for folder in save(tmp_path, write))
    assert "expanded" not in caplog.text
    assert fewest_activation_bits(found.model) == kernel.activation_bits
    for name in ("qkv", "out", "gate_up", "down"):
        method, plain = (getattr(target.fused.layers[0], name) for target in (found, expected))
        assert type(method) is kernel
        x = torch.randn(131, method.inputs).bfloat16()
        x[3] = 0
        with NoValueDependence(), NoCopies():
            product = method(x)
        assert error(product, plain(x)) < tolerance
        assert error(method(x[:1]), product[:1]) < 0.005  # The rest of the batch has no effect.
        assert error(method.dense_weight(), plain.dense_weight()) < 0.04
    assert_estimated(found, capability)


@pytest.mark.parametrize(
    ("write", "capability", "kernel", "tolerance"),
    [
        (FP8, HOPPER, expert_kernels.GroupedFp8, 0.06),
        (as_block_fp8, HOPPER, expert_kernels.GroupedBlockFp8, 0.02),
        (NVFP4, BLACKWELL, expert_kernels.GroupedNvfp4, 0.2),
    ],
)
def test_experts_stay_quantised(write, capability, kernel, tolerance, tmp_path, monkeypatch):
    imitate_gpu(monkeypatch, capability)
    targets = [tiny.load(folder, "bfloat16") for folder in save(tmp_path, write, "qwen3_moe")]
    found, expected = (target.model.model.layers[0].mlp.experts for target in targets)
    assert type(found.gate_up) is type(found.down) is kernel
    expected._is_expert_parallel = True
    # Expert 1 gets no row, the others more than a tile of them, and index 4 stands for another rank's experts.
    chosen = torch.tensor([0, 2, 3, 4])[torch.randint(4, (300, 2))]
    arguments = (torch.randn(300, 128).bfloat16(), chosen, torch.rand(300, 2).bfloat16())
    with NoValueDependence(), NoCopies():
        product = found(*arguments)
    assert error(product, expected(*arguments)) < tolerance
    assert_estimated(targets[0], capability)


def test_siblings_of_different_schemes_stay_on_the_fused_layers(tmp_path, monkeypatch, caplog):
    imitate_gpu(monkeypatch, HOPPER)
    folders = save(tmp_path, preset("FP8_DYNAMIC", k_proj="W4A16", v_proj=None, down_proj="W8A16"))
    found, expected = (tiny.load(folder, "bfloat16") for folder in folders)
    assert type(found.fused.layers[0].qkv) is SideBySide
    assert "Some int8 weights of" in caplog.text
    assert error(*(target.read(torch.arange(9), [9], [1], fused=True)[1] for target in (found, expected))) < 0.1
    assert_estimated(found, HOPPER)


@pytest.mark.parametrize(
    ("write", "capability", "dtype", "reason"),
    [
        (FP8, AMPERE, "bfloat16", "there is no kernel for their scheme and shapes at compute capability 8.0"),
        (NVFP4, HOPPER, "bfloat16", "there is no kernel for their scheme and shapes at compute capability 9.0"),
        (preset("NVFP4A16"), BLACKWELL, "bfloat16", "there is no kernel"),  # Its activations may not be rounded.
        (FP8, HOPPER, "float32", "their kernels do not compute in float32"),
    ],
)
def test_weights_without_a_kernel_are_expanded(write, capability, dtype, reason, tmp_path, monkeypatch, caplog):
    imitate_gpu(monkeypatch, capability)
    models = [ModelCheckpoint(folder, dtype).load_model(keep_quantized=True) for folder in save(tmp_path, write)]
    assert f"are being expanded to {dtype}, because {reason}" in caplog.text
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)


def fail(*_):
    raise RuntimeError("not in this build")


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [(fail, "not in this build"), (lambda a, b, *_: a.float() @ b.float(), "its products are wrong")],
)
def test_a_kernel_that_fails_its_trial_is_not_used(kernel, fault, tmp_path, monkeypatch, caplog):
    imitate_gpu(monkeypatch, HOPPER)
    monkeypatch.setattr(F, "scaled_mm", kernel)
    found, expected = (tiny.load(folder, "bfloat16") for folder in save(tmp_path, FP8))
    assert f"because their kernel failed on this GPU ({fault})" in caplog.text
    assert torch.equal(*(target.fused.layers[0].qkv.dense_weight() for target in (found, expected)))
