import pytest
import torch
import torch.nn.functional as F

from spec_kernels import cpu_build
from spec_kernels.inference.layers import linear
from spec_kernels.inference.layers.packed_matrix import PackedMatrix


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inputs", [38, 64])  # the second fills AMX's tiles, on a CPU that has them
@pytest.mark.parametrize("outputs", [1, 64, 77])
def test_panel_product_is_right_and_the_same_for_any_number_of_rows(outputs, inputs, stored, c_kernels):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).to(stored).float(), torch.randn(outputs)
    x = torch.randn(inputs, 150).T
    product = PackedMatrix(weight, bias)
    whole = product(x)
    torch.testing.assert_close(whole, F.linear(x, weight, bias))
    for rows in [*range(19), 72, 73]:
        assert torch.equal(product(x[None, :rows]), whole[None, :rows])


def test_inputs_keep_every_bit_beside_bfloat16_weights(c_kernels):
    torch.manual_seed(0)
    x = torch.randn(301, 2048) * torch.logspace(-9, 9, 2048)  # several bands, and a last tile with rows to spare
    assert torch.equal(PackedMatrix(torch.eye(2048)[::16], None)(x), x[:, ::16])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rows", [1, 5])
def test_works_without_a_compiler(rows, dtype, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu_build, "library", cpu_build.library.__wrapped__)
    torch.manual_seed(0)
    weight, bias, x = (torch.randn(size, dtype=dtype) for size in ((20, 16), (20,), (1, rows, 16)))
    torch.testing.assert_close(linear.pack_linear(weight, bias)(x), F.linear(x, weight, bias))


def test_an_odd_width_is_right_too():
    weight, x = torch.randn(5, 7), torch.randn(3, 7)
    torch.testing.assert_close(linear.pack_linear(weight, None)(x), F.linear(x, weight))


@pytest.mark.parametrize(("storage", "size", "steps"), [(torch.int8, 1, 127), (torch.bfloat16, 2, 128)])
def test_rounded_weights_are_within_half_a_step(storage, size, steps, c_kernels):
    torch.manual_seed(0)
    weight = torch.randn(64, 38) * torch.logspace(-3, 3, 64)[:, None]
    weight[5] = 0
    product = PackedMatrix(weight, None, storage)
    errors = (product(torch.eye(38)).T - weight).abs().amax(dim=1)
    assert (errors <= weight.abs().amax(dim=1) / steps * 0.501).all()
    assert product.panels.nbytes == size * weight.numel()


def test_a_build_is_kept_until_its_source_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu_build, "SOURCES", tmp_path)
    monkeypatch.setattr(cpu_build, "ARGUMENTS", {})
    for answer, builds in [(1, 1), (1, 1), (2, 2)]:
        (tmp_path / "only.c").write_text(f"int answer(void) {{ return {answer}; }}")
        assert cpu_build.library.__wrapped__().answer() == answer
        assert len(list((tmp_path / "headstart").iterdir())) == builds
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "only.c"))  # no folder can be made there
    assert cpu_build.library.__wrapped__().answer() == 2
