import pytest
import torch

from ramet.kernels.linear import multiply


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
