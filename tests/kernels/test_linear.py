import pytest
import torch
import torch.nn.functional as F

from spec_kernels import linear, native


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("outputs", [1, 64, 77])
def test_panel_product_is_right_and_the_same_for_any_number_of_rows(outputs, stored, c_kernels):
    torch.manual_seed(0)
    weight, bias, x = (torch.randn(outputs, 38).to(stored).float(), torch.randn(outputs), torch.randn(38, 150).T)
    product = linear.panel_product(weight, bias)
    whole = product(x)
    torch.testing.assert_close(whole, F.linear(x, weight, bias))
    for rows in [*range(14), 72, 73]:
        assert torch.equal(product(x[None, :rows]), whole[None, :rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rows", [1, 5])
def test_works_without_a_compiler(rows, dtype, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    torch.manual_seed(0)
    weight, bias, x = (torch.randn(size, dtype=dtype) for size in ((20, 16), (20,), (1, rows, 16)))
    torch.testing.assert_close(linear.pack_linear(weight, bias)(x), F.linear(x, weight, bias))


def test_an_odd_width_is_right_too():
    weight, x = torch.randn(5, 7), torch.randn(3, 7)
    torch.testing.assert_close(linear.pack_linear(weight, None)(x), F.linear(x, weight))
