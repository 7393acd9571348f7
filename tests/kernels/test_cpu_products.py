import pytest
import torch

from ramet.kernels.cpu_linear import Packable, multiply, multiply_packable, pack
from support.kernels import needs_fbgemm


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("outputs", [48, 7])
def test_every_form_gives_the_product(monkeypatch, capability, outputs):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(outputs, 40, generator=generator)
    for rows in (1, 4, 5, 33, 65, 131):
        x = torch.randn(rows, 40, generator=generator)
        for bias in (None, torch.randn(outputs, generator=generator)):
            exact = x.double() @ weight.double().T + (0 if bias is None else bias)
            product = multiply(x, weight, bias)
            assert product.is_contiguous()
            torch.testing.assert_close(product, exact.float(), atol=1e-4, rtol=1e-4)


@needs_fbgemm
@pytest.mark.parametrize("spread", [1e-12, 0.02, 1e7])  # Float16 alone holds only the second.
@pytest.mark.parametrize("shape", [(48, 40), (7, 1030), (1, 3)])
def test_a_packed_matrix_loses_nothing(shape, spread):
    generator = torch.Generator().manual_seed(0)
    weight = (spread * torch.randn(shape, generator=generator)).bfloat16().float()
    packable = Packable(torch.zeros(shape), pack(weight))
    assert torch.equal(packable.packed.unpacked(), weight)
    assert torch.equal(multiply_packable(torch.eye(shape[1]), packable), weight.T)
    for rows in (0, 1, 131):
        x = torch.randn(rows, shape[1], generator=generator)
        bias = spread * torch.randn(shape[0], generator=generator)
        exact = x.double() @ weight.double().T + bias
        torch.testing.assert_close(
            multiply_packable(x, packable, bias), exact.float(), atol=1e-4 * spread, rtol=1e-5
        )


@pytest.mark.parametrize("misfit", [1 + 2**-12, 2**-20 + 2**-36, torch.nan, torch.inf])
def test_one_value_that_would_change_keeps_a_matrix_unpacked(misfit):
    weight = torch.ones(300, 500)
    weight[-1, -1] = misfit
    assert pack(weight) is None
