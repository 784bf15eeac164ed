"""Squeezed bfloat16 weights give the very bits that plain ones do."""

import pytest
import torch

from tests.support.builds import LIBRARIES
from tilewire_kernels import choice
from tilewire_kernels.native.kernels import NativeKernels
from tilewire_kernels.native.packing import Format

pytestmark = pytest.mark.skipif("avx512_zen5" not in LIBRARIES, reason="needs AVX-512 bfloat16")


def kernels(squeeze):
    return NativeKernels(torch.bfloat16, LIBRARIES["avx512_zen5"], squeeze=squeeze)


@pytest.fixture(autouse=True)
def seeded_and_without_amx(monkeypatch):
    monkeypatch.setattr("tilewire_kernels.native.kernels.has_amx", bool)
    torch.manual_seed(0)


def group_of(high_bytes):
    """1,024 weights with these high bytes, at random places."""
    bits = high_bytes[torch.randperm(1024)] << 8 | torch.randint(256, (1024,))
    return bits.to(torch.int16).view(torch.bfloat16).view(32, 32)


def group_with(exceptions):
    common = torch.arange(0x38, 0x40).repeat(128) | torch.arange(1024) // 512 << 7
    return group_of(torch.cat([common[exceptions:], 0x10 + torch.arange(exceptions)]))


def read_back(layer, depth):
    return layer(torch.eye(depth).bfloat16()).T


@pytest.mark.parametrize("activation", [None, "silu_gate"])
@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (900, 70), (33, 258), (576, 3072)])
def test_products_change_no_bit(activation, depth, columns):
    weight = (torch.randn(columns, depth) * torch.randn(columns, 1).exp()).bfloat16()
    squeezed, plain = (kernels(each).linear(weight, None, activation) for each in (True, False))
    assert (squeezed.struct.format, plain.struct.format) == (
        Format.SQUEEZED_PAIRS,
        Format.BFLOAT16_PAIRS,
    )
    for rows in *range(1, 10), 150:
        x = torch.randn(rows, depth).bfloat16()
        assert torch.equal(squeezed(x), plain(x))


def test_every_exception_is_restored():
    weight = torch.cat([group_with(exceptions) for exceptions in range(16)], dim=1)
    layer = kernels(True).linear(weight)
    assert layer.struct.format == Format.SQUEEZED_PAIRS
    assert torch.equal(read_back(layer, 512), weight)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_exception_spoils_its_own_column(value):
    weight = group_with(0)
    weight[5, 7] = value
    finite = kernels(True).linear(weight)(torch.ones(1, 32).bfloat16()).isfinite()
    assert (~finite[0]).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("row", [0, 20_000], ids=["first slab", "last slab"])
def test_a_matrix_that_is_too_varied_stays_plain_and_costs_no_more_room(row):
    weights = [torch.randn(20_032, 32).bfloat16() for _ in range(3)]
    weights[1][row : row + 32] = group_with(16)
    layers = list(map(kernels(True).linear, weights))
    formats = [Format.SQUEEZED_PAIRS, Format.BFLOAT16_PAIRS, Format.SQUEEZED_PAIRS]
    assert [layer.struct.format for layer in layers] == formats
    assert all(map(torch.equal, [read_back(layer, 32) for layer in layers], weights))
    assert layers[2].struct.weights - layers[0].struct.weights == 20_032 * 32 * (2 + 12.5 / 8)


@pytest.mark.parametrize(
    ("build", "dtype", "options", "expected"),
    [
        ("avx512_zen5", "bfloat16", {}, Format.SQUEEZED_PAIRS),
        ("avx512_zen5", "bfloat16", {"for_tower": True}, Format.BFLOAT16_PAIRS),
        ("avx512_zen5", "bfloat16", {"quantization": "int8"}, Format.INT8_QUADS),
        ("avx512_zen5", "float32", {}, Format.WIDENED_BFLOAT16),
        ("avx512_zen4", "bfloat16", {}, Format.BFLOAT16_PAIRS),
    ],
)
def test_only_zen_5_squeezes_and_only_a_bfloat16_language_model(
    monkeypatch, build, dtype, options, expected
):
    monkeypatch.setattr(choice, "runnable_libraries", lambda: [LIBRARIES[build]])
    chosen = choice.choose_kernels(dtype, **options)
    assert chosen.linear(torch.randn(8, 8).bfloat16()).struct.format == expected
    assert ("squeezed" in str(chosen)) == (expected == Format.SQUEEZED_PAIRS)
