"""int16 products, against the reference in float64 and against what float16 would lose."""

import pytest
import torch

from tests.support.builds import CROSSED, LIBRARIES, WIDE, native_library
from tilewire_kernels.native.kernels import NativeKernels
from tilewire_kernels.reference import Kernels

EXACT = Kernels(torch.float64)


@pytest.fixture(params=[*LIBRARIES, WIDE, *CROSSED])
def kernels(request):
    torch.manual_seed(0)
    return NativeKernels(torch.float32, native_library(request.param), int16=True)


def error(found, exact):
    return (found.double() - exact).norm() / exact.norm()


@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "silu_gate"])
def test_linear_at_ragged_sizes(kernels, activation):
    sizes = [(1, 1, 2), (1, 900, 70), (7, 33, 258), (13, 256, 64), (17, 273, 130), (1100, 40, 6)]
    for rows, depth, columns in sizes:
        weight, x = torch.randn(columns, depth) / depth**0.5, torch.randn(rows, depth)
        gated = activation == "silu_gate"
        bias = None if gated else torch.randn(columns)
        scale = torch.rand(columns) if activation is None else None
        residual = torch.randn(rows, columns // (1 + gated))
        found = kernels.linear(weight, bias, activation, scale)(x, residual)
        exact = EXACT.linear(weight, bias, activation, scale)(x.double(), residual.double())
        torch.testing.assert_close(found.double(), exact, atol=3e-3, rtol=1e-3)


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_linear_loses_less_than_rounding_to_float16_at_any_magnitude(kernels, size):
    weight, x = torch.randn(100, 1000), torch.randn(20, 1000)
    exact = x.double() @ weight.double().T
    in_float16 = x.half().double() @ weight.half().double().T
    assert 1e-5 < error(kernels.linear(weight)(x * size) / size, exact) < error(in_float16, exact)


def test_the_largest_possible_sums_do_not_overflow(kernels):
    """A vector times itself, or its negative, with from 1 to 512 values that all round alike."""
    x = torch.cat([torch.ones(512, 512).tril(), torch.rand(64, 512)])
    for weight in x, -x:
        exact = x.double() @ weight.double().T
        torch.testing.assert_close(kernels.linear(weight)(x).double(), exact, atol=2e-3, rtol=5e-4)


@pytest.mark.parametrize("build", CROSSED)
def test_crossed_sums_equal_plain_ones_where_the_largest_values_meet(build):
    """A crossed sum adds each input to its neighbour's weight, and relies on wrapping around."""
    torch.manual_seed(0)
    spikes = torch.eye(300)
    x = torch.cat([spikes, -spikes, spikes + spikes.roll(1, 1), torch.randn(40, 300).sign()])
    plain, crossed = (
        NativeKernels(torch.float32, native_library(name), int16=True).linear(x)(x)
        for name in (WIDE, build)
    )
    assert torch.equal(plain, crossed)


def test_an_outlier_coarsens_only_its_own_group(kernels):
    weight, x = torch.randn(64, 768), torch.randn(8, 768)
    weight[:, :256], x[:, 0] = 0, 1e6
    assert error(kernels.linear(weight)(x), x.double() @ weight.double().T) < 2e-4


def test_zeros_stay_zero_and_rounding_hides_no_nan_or_infinity(kernels):
    layer, x = kernels.linear(torch.randn(70, 300)), torch.zeros(3, 300)
    x[1, 299], x[2, 0] = torch.nan, torch.inf
    found = layer(x)
    assert not found[0].any()
    assert not found[1:].isfinite().any()


def test_a_row_does_not_depend_on_the_batch_by_one_bit(kernels):
    layer, x = kernels.linear(torch.randn(70, 1000)), torch.randn(300, 1000)
    assert torch.equal(layer(x), torch.cat([layer(row) for row in x.split(1)]))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 32), (2, 65, 3, 64), (1, 100, 2, 72), (1, 513, 1, 128), (3, 17, 2, 5)]
)
def test_tile_attention_loses_less_than_rounding_to_float16(kernels, shape):
    tiles, positions, heads, head_dim = shape
    kernels.tile_attention(torch.full((600, 3 * 256), torch.nan), 1, 1)  # leftovers must not leak
    qkv = torch.randn(tiles * positions, 3 * heads * head_dim)
    exact = EXACT.tile_attention(qkv.double(), tiles, heads)
    in_float16 = EXACT.tile_attention(qkv.half().double(), tiles, heads)
    found = kernels.tile_attention(qkv, tiles, heads)
    assert error(found, exact) < error(in_float16, exact)
    assert torch.equal(kernels.tile_attention(qkv[-positions:], 1, heads), found[-positions:])


def test_tile_attention_at_extremes(kernels):
    qkv = torch.randn(300, 3, 32).mul_(torch.tensor([[8], [8], [1]])).flatten(1)
    assert error(kernels.tile_attention(qkv, 1, 1), EXACT.tile_attention(qkv.double(), 1, 1)) < 5e-3
    qkv[7, 40] = torch.nan  # in a key, which every query sees
    assert kernels.tile_attention(qkv, 1, 1).isnan().all()


@pytest.mark.parametrize("order", [1, -1])
def test_tile_attention_whether_later_keys_dwarf_earlier_ones_or_the_reverse(kernels, order):
    qkv = torch.randn(700, 3, 32)
    qkv[:, 0, 0], qkv[:, 1, 0] = 30, torch.linspace(-30, 30, 700) * order
    exact = EXACT.tile_attention(qkv.flatten(1).double(), 1, 1)
    assert error(kernels.tile_attention(qkv.flatten(1), 1, 1), exact) < 5e-3


def test_rows_in_bfloat16_are_refused():
    with pytest.raises(ValueError, match="take float32 rows"):
        NativeKernels(torch.bfloat16, native_library(WIDE), int16=True)
