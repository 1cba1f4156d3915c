import pytest
import torch
import torch.nn.functional as F

from spec_kernels import cpu_build
from spec_kernels.inference.layers import linear
from spec_kernels.inference.layers.packed_matrix import PackedMatrix

FORMATS = {
    "float32": (torch.float32, None),
    "exact bfloat16": (torch.bfloat16, None),
    "bfloat16": (torch.float32, torch.bfloat16),
    "int8": (torch.float32, torch.int8),
}


def packed(name, outputs, inputs):
    torch.manual_seed(0)
    values, weight_dtype = FORMATS[name]
    weight, bias = torch.randn(outputs, inputs).to(values).float(), torch.randn(outputs)
    return PackedMatrix(weight, bias, weight_dtype), weight, bias


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 37), (64, 64), (77, 200)])
def test_the_product_equals_its_reference_and_has_the_same_bits_for_any_number_of_rows(
    name, outputs, inputs, c_kernels
):
    matrix, _, _ = packed(name, outputs, inputs)
    x = torch.randn(inputs, 150).T
    whole = matrix(x)
    # The two may round an int8 input that lies on a boundary in different ways.
    errors = (whole - matrix.reference(x)).abs()
    assert errors.median() < 1e-5 and errors.max() < (0.1 if name == "int8" else 1e-4)
    for rows in [*range(19), 96, 97]:
        assert torch.equal(matrix(x[None, :rows]), whole[None, :rows])


@pytest.mark.parametrize(
    ("name", "error", "size"),
    [("float32", 0, 4), ("exact bfloat16", 0, 2), ("bfloat16", 2e-3, 2), ("int8", 7e-3, 33 / 32)],
)
def test_a_format_keeps_the_weights_this_well_in_this_many_bytes(name, error, size):
    matrix, weight, _ = packed(name, 96, 256)
    assert (matrix.dense_weight() - weight).norm() <= error * weight.norm()
    assert matrix.nbytes == size * weight.numel()


def test_an_outlier_does_not_cost_its_group_its_int8_precision(c_kernels):
    _, weight, bias = packed("int8", 64, 64)
    weight[:, 5] = 0
    x = torch.randn(40, 64)
    x[:, 5] = 200  # Without the rotation, a step would be 1.6, and most inputs would be rounded away.
    found = PackedMatrix(weight, bias, torch.int8)
    inputs_error = (found(x) - F.linear(x, found.dense_weight(), bias)).std()
    assert inputs_error < 0.1 * (x[:, 6:] @ weight[:, 6:].T).std()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_reaches_its_own_row_and_no_other(name, value, c_kernels):
    matrix, _, _ = packed(name, 40, 130)
    x = torch.randn(11, 130)
    x[3, 70] = value
    assert (~matrix(x).isfinite()).all(dim=1).tolist() == (~matrix(x).isfinite()).any(dim=1).tolist()
    assert matrix(x).isfinite().all(dim=1).tolist() == [row != 3 for row in range(11)]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("start", "end"), [(0, 20), (32, 77), (21, 70)])
def test_a_part_is_a_range_of_the_outputs(name, start, end):
    matrix, _, _ = packed(name, 77, 100)
    x, part = torch.randn(5, 100), matrix.part(start, end)
    assert torch.equal(part(x), matrix(x)[:, start:end])
    torch.testing.assert_close(part.dense_weight(), matrix.dense_weight()[start:end])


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
