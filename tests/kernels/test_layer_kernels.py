import pytest
import torch

from ramet.kernels import linear
from ramet.kernels.activation import swiglu, swiglu_plain
from ramet.kernels.bulk_linear import BulkTile, bulk_linear
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.linear import Linear, fused_linear, project_plain
from ramet.kernels.linear_tiles import LARGE, Tile
from ramet.kernels.norm import Norm, add_and_norm, add_and_norm_plain
from ramet.kernels.product import Product
from ramet.kernels.qkv import fused_qkv, project_and_store
from ramet.kernels.quantization import FP8, Rows, convert, convert_plain
from ramet.kernels.resident_linear import ResidentTile, resident_linear
from ramet.kernels.rotary import Placement, SteadyKeys, rotate_and_store, rotate_and_store_plain
from support.kernels import (
    assert_matches,
    assert_rounds_alike,
    each_dtype,
    each_eight_bits,
    moved,
    normal,
)

each_output = pytest.mark.parametrize(
    "bits", [None, torch.int8, pytest.param(FP8, marks=pytest.mark.gpu)], ids=str
)


def assert_rows_match(actual, expected):
    if expected.scales is None:
        assert_matches(actual.values, expected.values)
    else:
        assert_rounds_alike(actual.values, actual.scales, expected.values, expected.scales)


@each_dtype
@each_output
@pytest.mark.parametrize(("width", "adds"), [(576, False), (4096, True)])
def test_add_and_norm(triton_device, dtype, bits, width, adds):
    def run(function, device):
        x, addend = (normal(5, width, dtype=dtype, seed=seed).to(device) * 30 for seed in (0, 1))
        norm = Norm(normal(width, dtype=dtype, seed=2).to(device), 1e-5)
        return function(x, Product(addend) if adds else None, norm, bits or dtype), x

    actual, expected = run(add_and_norm, triton_device), run(add_and_norm_plain, "cpu")
    assert_rows_match(actual[0], expected[0])
    assert torch.equal(actual[1].cpu(), expected[1])


@each_dtype
@each_output
@pytest.mark.parametrize("width", [96, 1536])
def test_swiglu(triton_device, dtype, bits, width):
    x = normal(3, 2 * width, dtype=dtype) * 3
    actual = swiglu(Product(x.to(triton_device)), bits or dtype)
    assert_rows_match(actual, swiglu_plain(x, bits or dtype))


@each_dtype
@pytest.mark.parametrize(("parts", "scaled"), [(3, False), (1, True)])
def test_the_kernels_that_read_a_product_finish_it(triton_device, dtype, parts, scaled):
    scales = [normal(size, seed=size).abs() + 0.5 if scaled else None for size in (4, 192)]
    product = Product(normal(parts * 4, 192, dtype=dtype), parts, *scales)
    exact = product.values.view(parts, 4, -1).float().sum(0) * (
        scales[0][:, None] * scales[1] if scaled else 1
    )
    assert_matches(product.finished(), exact)
    product = moved(product, triton_device)
    assert_matches(swiglu(product, dtype).values, swiglu_plain(exact, torch.float32).values)

    x = torch.zeros(4, 192, dtype=dtype, device=triton_device)
    add_and_norm(x, product, Norm(torch.ones_like(x[0]), 1e-5), dtype)
    assert_matches(x, exact)

    tokens, unturned = torch.arange(4).int(), (torch.arange(32) < 16).float().repeat(4, 1)
    placement = moved(Placement(tokens, tokens, unturned), triton_device)
    cache, queries = LayerCache(x.new_empty(4, 1, 2, 32)), x.new_empty(4, 4, 32)
    rotate_and_store(product, None, None, placement, cache, queries)
    assert_matches(torch.cat([queries.flatten(1), cache.entries.flatten(1)], 1), exact)


@each_dtype
@each_eight_bits
def test_convert(triton_device, dtype, bits):
    x = normal(4, 960, dtype=dtype)
    x[1], x[2, 7] = 0, 500
    assert_rows_match(convert(x.to(triton_device), bits), convert_plain(x, bits))
    x[0, 3] = torch.nan
    assert not convert(x.to(triton_device), bits).scales[0].isfinite()


def test_the_int8_rotation_cancels_in_a_product_and_tames_an_outlier_channel():
    x, weight = normal(8, 576), normal(64, 576, seed=1)
    x[:, 5], weight[:, 5] = 200, weight[:, 5] / 200
    layer = Linear(convert_plain(weight, torch.int8), None, torch.float32)
    error = (project_plain(convert_plain(x, torch.int8), layer) - x @ weight.T).std()
    unrotated = (x / (200 / 127)).round() * (200 / 127)
    assert error < 0.25 * ((unrotated - x) @ weight.T).std()


@each_dtype
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "normed"), [(9, 3, 64, False), (4, 2, 96, True)]
)
def test_rotate_and_store(triton_device, dtype, fp8, heads, kv_heads, dim, normed):
    def run(function, device):
        norms = [Norm(normal(dim, dtype=dtype, seed=seed).to(device), 1e-6) for seed in (1, 2)]
        steady = SteadyKeys(normal(kv_heads, dim, dtype=dtype, seed=4).to(device), 20)
        placement = Placement(
            torch.tensor([0, 7, 3, 9], dtype=torch.int32, device=device),
            torch.tensor([5, -1, 0, 2], dtype=torch.int32, device=device),
            normal(10, dim, seed=3).to(device),
        )
        qkv = normal(4, (heads + 2 * kv_heads) * dim, dtype=dtype).to(device)
        entries = qkv.new_zeros(6, kv_heads, 2, dim, dtype=FP8 if fp8 else dtype)
        cache = LayerCache(entries, torch.zeros(6, kv_heads, 2, device=device) if fp8 else None)
        queries = qkv.new_empty(4, heads, dim)
        qkv = Product(qkv) if function is rotate_and_store else qkv
        function(qkv, *((norms, None) if normed else (None, steady)), placement, cache, queries)
        return Rows(cache.entries, cache.scales), Rows(queries)

    expected = run(rotate_and_store_plain, "cpu")
    for actual, wanted in zip(run(rotate_and_store, triton_device), expected, strict=True):
        assert_rows_match(actual, wanted)


def products(rows, inputs, outputs, dtype, bits, device, biased):
    """The inputs of a product, and its float32 results: plain, gated, and added to a residual."""
    x = convert_plain(normal(rows, inputs, dtype=dtype), bits or dtype)
    weight = convert_plain((normal(outputs, inputs, seed=1) / inputs**0.5).to(dtype), bits or dtype)
    bias = normal(outputs, dtype=dtype, seed=3) * biased
    residual = normal(rows, outputs, dtype=dtype, seed=4)
    wide_x, wide_weight = (Rows(side.values.float(), side.scales) for side in (x, weight))
    product = project_plain(wide_x, Linear(wide_weight, bias.float(), torch.float32))
    one = torch.ones((), device=device) if bits == FP8 else None
    layer = Linear(moved(weight, device), bias.to(device) if biased else None, dtype, one=one)
    given = moved(x, device), layer, residual.to(device)
    return given, (product, swiglu_plain(product, torch.float32).values, residual + product)


@each_dtype
@pytest.mark.parametrize(("bits", "lanes"), [(None, 1), (None, 4), (torch.int8, 1)], ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 128, 64), (19, 144, 72)])
def test_fused_linear(triton_device, dtype, bits, lanes, rows, inputs, outputs):
    (x, layer, residual), expected = products(
        rows, inputs, outputs, dtype, bits, triton_device, biased=rows > 1
    )
    tile = Tile(rows=16, outputs=32, inputs=32, lanes=lanes, stages=3)
    assert_matches(fused_linear(x, layer, tile), expected[0])
    assert_matches(fused_linear(x, layer, tile, gate=True), expected[1])
    assert_matches(fused_linear(x, layer, tile, residual=residual), expected[2])


@pytest.mark.parametrize("bits", [None, torch.int8], ids=str)
@pytest.mark.parametrize(
    "tile",
    [BulkTile(16, 64, 64, 3), BulkTile(64, 32, 128, 3, persistent=True)],
    ids=["few", "many"],
)
def test_bulk_linear(triton_device, bits, tile):
    (x, layer, residual), expected = products(
        150, 144, 96, torch.float16, bits, triton_device, True
    )
    assert_matches(fused_linear(x, layer, tile), expected[0])
    assert_matches(fused_linear(x, layer, tile, gate=True), expected[1])
    assert_matches(fused_linear(x, layer, tile, residual=residual), expected[2])


@pytest.mark.parametrize("bits", [None, torch.int8], ids=str)
@pytest.mark.parametrize(("rows", "tile_rows"), [(3, 16), (70, 64)])
def test_resident_linear(triton_device, bits, rows, tile_rows):
    def run(inputs, gate):
        (x, layer, _), expected = products(
            rows, inputs, 96, torch.float16, bits, triton_device, True
        )
        tile = ResidentTile(tile_rows)
        return resident_linear(x, layer.weight, layer.bias, layer.dtype, tile, gate), expected[gate]

    product, expected = run(1168, gate=False)
    assert product.parts > 1
    assert_matches(product.finished(), expected)
    gated, expected = run(144, gate=True)
    assert_matches(gated.values, expected)


@pytest.mark.gpu
def test_tiles_that_chose_different_fp8_scales_end_with_their_rows_largest(triton_device):
    (x, layer, _), (product, *_) = products(
        150, 256, 800, torch.bfloat16, FP8, triton_device, False
    )
    gains = torch.ones(800)
    gains[400:528], gains[790] = 0.01, 300  # A faint tile, and an outlier in the last.
    weight = Rows(layer.weight.values, layer.weight.scales * gains.to(triton_device))
    out = Rows.empty(x.values, 400, FP8)
    bulk_linear(x, weight, None, out, LARGE, gate=True, add=False)
    expected = swiglu_plain(product * gains, torch.float32).values
    peaks = expected.abs().amax(1, keepdim=True)
    assert (out.values.float().abs().amax(1) >= 448 / 2**6 * 15 / 16).all()
    allowed = expected.abs() / 16 + peaks * 2**-10 / 7 + 0.02 * gains[400:]
    assert ((out.widened().cpu() - expected).abs() <= allowed).all()


def check_qkv(function, device, tokens, inputs, heads, kv_heads, dim, dtype, bits, normed):
    width, fp8 = (heads + 2 * kv_heads) * dim, bits == FP8
    (x, layer, _), expected = products(tokens, inputs, width, dtype, bits, device, not normed)
    angles = normal(50, dim // 2, seed=5)
    slots = torch.arange(tokens).flip(0).int().index_fill(0, torch.tensor(tokens // 2), -1)
    placement = Placement(
        torch.arange(tokens).int() % 50, slots, torch.cat([angles.cos(), angles.sin()], 1)
    )
    results = []
    for where in (device, "cpu"):
        norms = [Norm(normal(dim, dtype=dtype, seed=seed).to(where), 1e-6) for seed in (1, 2)]
        entries = torch.zeros(tokens, kv_heads, 2, dim, dtype=FP8 if fp8 else dtype, device=where)
        cache = LayerCache(entries, torch.zeros(entries.shape[:3], device=where) if fp8 else None)
        queries = torch.full((tokens, heads, dim), torch.nan, dtype=dtype, device=where)
        given = (norms if normed else None), None, moved(placement, where), cache, queries
        if results:
            rotate_and_store_plain(expected[0], *given)
        else:
            function(x, layer, *given)
        results.append((cache.read_plain(slots.clamp(0).to(where), dtype), queries))
        assert not cache.entries[tokens - 1 - tokens // 2].float().any()
    (entries, queries), (wanted_entries, wanted_queries) = results
    assert_matches(queries, wanted_queries)
    if fp8:  # A value may fall on either side of a near-tie.
        torch.testing.assert_close(entries.cpu(), wanted_entries, atol=3e-2, rtol=3e-2 + 1 / 8)
    else:
        assert_matches(entries, wanted_entries)


@pytest.mark.parametrize(("bits", "normed"), [(None, True), (torch.int8, False)], ids=str)
def test_fused_qkv(triton_device, bits, normed):
    def fused(x, layer, norms, _, *rest):
        fused_qkv(x, layer, norms, *rest, BulkTile(64, 64, 128, 3, persistent=True))

    check_qkv(fused, triton_device, 140, 64, 6, 2, 32, torch.float16, bits, normed)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [None, FP8], ids=str)
@pytest.mark.parametrize("tokens", [500, 4200])
def test_qkv_with_the_tiles_that_the_engine_picks(triton_device, bits, tokens):
    sizes = tokens, 1024, 16, 8, 128
    check_qkv(project_and_store, triton_device, *sizes, torch.bfloat16, bits, normed=True)


@pytest.mark.gpu
@each_output
@pytest.mark.parametrize("rows", [1, 24, 64, 100, 200, 300, 1100])
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 960), (1024, 6144), (4096, 4096)])
def test_products_with_the_tiles_that_the_engine_picks(triton_device, bits, rows, inputs, outputs):
    (x, layer, residual), expected = products(
        rows, inputs, outputs, torch.bfloat16, bits, triton_device, biased=inputs == 576
    )
    assert_matches(linear.project(x, layer), expected[0])
    assert_matches(linear.start_projection(x, layer).finished(), expected[0])
    gated, wanted = linear.project_gated(x, layer), convert_plain(expected[1], x.values.dtype)
    if bits == FP8:  # Near zero its steps are finer than the product's own error, so add the two.
        values = gated.values.float() * gated.scales[:, None]
        torch.testing.assert_close(values.cpu(), expected[1], atol=3e-2, rtol=3e-2 + 1 / 16)
    else:
        assert_rows_match(gated, wanted)
    pending = linear.add_projection(residual, x, layer)
    assert_matches(residual if pending is None else residual + pending.finished(), expected[2])
