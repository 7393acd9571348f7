import pytest
import torch
from torch.nn import functional

from ramet.kernels import linear
from ramet.kernels.activation import swiglu, swiglu_plain
from ramet.kernels.linear import Linear, Tile, fused_linear
from ramet.kernels.norm import Norm, rms_norm, rms_norm_plain
from ramet.kernels.rotary import Placement, rotate_and_store, rotate_and_store_plain
from support.kernels import assert_matches, each_dtype, normal


@each_dtype
@pytest.mark.parametrize("width", [64, 576, 4096])
def test_rms_norm(triton_device, dtype, width):
    x, weight = normal(5, width, dtype=dtype) * 30, normal(width, dtype=dtype, seed=1)
    actual = rms_norm(x.to(triton_device), Norm(weight.to(triton_device), 1e-5))
    assert_matches(actual, rms_norm_plain(x, Norm(weight, 1e-5)))


@each_dtype
@pytest.mark.parametrize("width", [96, 1536])
def test_swiglu(triton_device, dtype, width):
    x = normal(3, 2 * width, dtype=dtype) * 3
    assert_matches(swiglu(x.to(triton_device)), swiglu_plain(x))


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "normed"), [(9, 3, 64, False), (4, 2, 96, True)]
)
def test_rotate_and_store(triton_device, dtype, heads, kv_heads, dim, normed):
    def run(function, device):
        norms = [Norm(normal(dim, dtype=dtype, seed=seed).to(device), 1e-6) for seed in (1, 2)]
        placement = Placement(
            torch.tensor([0, 7, 3, 9], dtype=torch.int32, device=device),
            torch.tensor([5, -1, 0, 2], dtype=torch.int32, device=device),
            normal(10, dim, seed=3).to(device),
        )
        qkv = normal(4, (heads + 2 * kv_heads) * dim, dtype=dtype).to(device)
        cache, queries = qkv.new_zeros(6, kv_heads, 2, dim), qkv.new_empty(4, heads, dim)
        function(qkv, norms if normed else None, placement, cache, queries)
        return cache, queries

    expected = run(rotate_and_store_plain, "cpu")
    for actual, wanted in zip(run(rotate_and_store, triton_device), expected, strict=True):
        assert_matches(actual, wanted)


def products(rows, inputs, outputs, dtype, device, biased):
    """The inputs of a product, and its float32 results: plain, gated, and added to a residual."""
    x = normal(rows, inputs, dtype=dtype)
    weight = (normal(outputs, inputs, seed=1) / inputs**0.5).to(dtype)
    bias = normal(outputs, dtype=dtype, seed=3) * biased
    residual = normal(rows, outputs, dtype=dtype, seed=4)
    product = functional.linear(x.float(), weight.float(), bias.float())
    layer = Linear(weight.to(device), bias.to(device) if biased else None)
    given = x.to(device), layer, residual.to(device)
    return given, (product, swiglu_plain(product), residual + product)


@each_dtype
@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 128, 64), (19, 144, 72)])
def test_fused_linear(triton_device, dtype, lanes, rows, inputs, outputs):
    (x, layer, residual), expected = products(
        rows, inputs, outputs, dtype, triton_device, biased=rows > 1
    )
    tile = Tile(rows=16, outputs=32, inputs=32, lanes=lanes, stages=3)
    assert_matches(fused_linear(x, layer, tile), expected[0])
    assert_matches(fused_linear(x, layer, tile, gate=True), expected[1])
    assert_matches(fused_linear(x, layer, tile, residual=residual), expected[2])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 24, 64, 200, 2500])
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 960), (1024, 6144), (4096, 4096)])
def test_products_with_the_tiles_that_the_engine_picks(triton_device, rows, inputs, outputs):
    (x, layer, residual), expected = products(
        rows, inputs, outputs, torch.bfloat16, triton_device, biased=inputs == 576
    )
    assert_matches(linear.project(x, layer), expected[0])
    assert_matches(linear.project_gated(x, layer), expected[1])
    linear.add_projection(residual, x, layer)
    assert_matches(residual, expected[2])
