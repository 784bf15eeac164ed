"""Every backend that this CPU can run, against the reference in float64."""

from shutil import which

import pytest
import torch

from tests.support.builds import LIBRARIES, WIDE, native_library
from tilewire_kernels import choice
from tilewire_kernels.int8 import rounded
from tilewire_kernels.native import kernels as native_kernels
from tilewire_kernels.native.kernels import NativeKernels
from tilewire_kernels.onednn import OneDnnKernels, can_prepack
from tilewire_kernels.paging import BLOCK_SIZE, PagedBatch
from tilewire_kernels.reference import DecoderLayer, HeadNorms, Kernels, Norm

EXACT = Kernels(torch.float64)
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def _without_amx(monkeypatch):
    """With it, oneDNN would stand in for the native bfloat16 products."""
    monkeypatch.setattr(native_kernels, "has_amx", bool)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["reference", "oneDNN", *LIBRARIES, WIDE])
def kernels(request, dtype):
    if request.param == "reference":
        return Kernels(dtype)
    if request.param == "oneDNN" and can_prepack(dtype):
        return OneDnnKernels(dtype)
    if request.param == "oneDNN":
        pytest.skip(f"oneDNN cannot run {dtype} here")
    return NativeKernels(dtype, native_library(request.param))


def assert_close(found, exact, dtype):
    assert found.dtype == dtype
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(found.double(), exact, atol=tolerance, rtol=tolerance)


@pytest.mark.skipif(not which("c++"), reason="no compiler")
def test_the_native_kernels_were_built():
    assert "baseline" in LIBRARIES


@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "silu_gate"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_linear(kernels, dtype, activation, stored):
    for rows, depth, columns in [
        (1, 1, 2),
        (1, 900, 70),
        (7, 33, 258),
        (13, 800, 64),
        (397, 40, 6),
    ]:
        weight = (torch.randn(columns, depth) / depth**0.5).to(stored)
        gated = activation == "silu_gate"
        bias = None if gated else torch.randn(columns).to(stored)
        scale = torch.rand(columns).to(stored) if activation is None else None
        x = torch.randn(rows, depth).to(dtype)
        residual = torch.randn(rows, columns // (1 + gated)).to(dtype)
        layer, exact = (
            kernels.linear(weight, bias, activation, scale),
            EXACT.linear(weight, bias, activation, scale),
        )
        assert_close(layer(x), exact(x.double()), dtype)
        assert_close(layer(x, residual), exact(x.double(), residual.double()), dtype)


@pytest.mark.parametrize("name", [*LIBRARIES, WIDE])
@pytest.mark.parametrize("form", [{}, {"squeeze": True}, {"int8": True}], ids=str)
def test_a_native_head_does_not_round_its_logits(dtype, name, form):
    kernels = NativeKernels(dtype, native_library(name), **form)
    given = rounded if "int8" in form else torch.Tensor.double
    for rows, depth, columns in [(1, 1, 2), (1, 900, 70), (7, 64, 259), (397, 130, 6)]:
        weight, x = torch.randn(columns, depth) / depth**0.5, torch.randn(rows, depth)
        weight, x = weight.to(dtype), x.to(dtype)
        assert_close(kernels.head(weight)(x), given(x) @ given(weight).T, torch.float32)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu_gate"])
def test_activations_at_extremes(kernels, dtype, activation):
    x = torch.tensor([[-1e4], [-90.0], [-8.0], [0.0], [8.0], [90.0], [1e4], [torch.nan]]).to(dtype)
    weight = torch.ones(2, 1)
    found = kernels.linear(weight, None, activation)(x)
    assert_close(found[:-1], EXACT.linear(weight, None, activation)(x[:-1].double()), dtype)
    assert found[-1].isnan().all()


@pytest.mark.parametrize("name", [*LIBRARIES, WIDE])
@pytest.mark.parametrize("activation", [None, "gelu", "silu_gate"])
def test_int8_linear(dtype, name, activation):
    kernels = NativeKernels(dtype, native_library(name), int8=True)
    for rows, depth, columns in [(1, 1, 2), (1, 900, 70), (7, 64, 258), (397, 130, 6)]:
        weight, x = torch.randn(columns, depth) / depth**0.5, torch.randn(rows, depth).to(dtype)
        x[:, 64:128], x[:, -1] = 0, 8  # a group without a scale, and an outlier
        bias = None if activation == "silu_gate" else torch.randn(columns)
        exact = EXACT.linear(rounded(weight), bias, activation)(rounded(x))
        layer = kernels.linear(weight, bias, activation)
        assert_close(layer(x), exact, dtype)
        assert torch.equal(layer(x[-1:]), layer(x)[-1:])
        for value in torch.nan, torch.inf:  # rounding must not hide them
            x[0, 0] = value
            assert not layer(x)[0].isfinite().any()


def test_rounding_to_int8_loses_under_a_hundredth_and_an_outlier_only_coarsens_its_group():
    x = torch.randn(50, 200, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 1000
    assert 0.001 < ((rounded(x) - x)[:, 64:].norm() / x[:, 64:].norm()) < 0.01


@pytest.mark.parametrize("biased", [False, True])
def test_norm(kernels, dtype, biased):
    for rows, width in [(1, 5), (40, 96), (3, 577)]:
        x, (weight, bias) = (
            (torch.randn(rows, width) + 3).to(dtype),
            torch.randn(2, width).to(dtype),
        )
        exact = EXACT.norm(
            x.double(), Norm(weight.double(), bias.double() if biased else None, 0.1)
        )
        assert_close(kernels.norm(x, Norm(weight, bias if biased else None, 0.1)), exact, dtype)


def attend_in_steps(kernels, heads, kv_heads, head_dim, steps, qkv, rotation):
    """Sequence s owns every third block from s on, and `steps` lists its (start, end) runs."""
    cache = kernels.kv_cache(18, kv_heads, head_dim)
    cache.keys.fill_(torch.nan)  # leftovers of an earlier request must not leak
    cache.values.fill_(torch.nan)
    outputs = []
    for runs in steps:
        batch = PagedBatch.of(
            [(start, end, range(15 + s, -1, -3)) for s, (start, end) in runs.items()],
            kernels.transfers,
        )
        x = torch.cat([qkv[s, start:end] for s, (start, end) in runs.items()]).to(kernels.dtype)
        angles = torch.cat([rotation[start:end] for start, end in runs.values()])
        outputs.append(kernels.paged_attention(x, angles, cache, batch))
        assert outputs[-1].shape == (len(x), heads * head_dim)
    return torch.cat(outputs)


def attention_inputs(heads, kv_heads, head_dim, dtype):
    qkv = torch.randn(3, 6 * BLOCK_SIZE, (heads + 2 * kv_heads) * head_dim).to(dtype)
    angles = 6 * torch.rand(6 * BLOCK_SIZE, head_dim // 2)
    return qkv, torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize("shape", [(9, 3, 64), (7, 1, 128), (2, 2, 96), (10, 2, 32), (4, 2, 12)])
def test_paged_attention(kernels, dtype, shape):
    steps = [{0: (0, 70), 1: (0, 1), 2: (0, 32)}, {0: (70, 71), 1: (1, 131), 2: (32, 33)}]
    inputs = attention_inputs(*shape, dtype)
    exact = attend_in_steps(EXACT, *shape, steps, *inputs)
    assert_close(attend_in_steps(kernels, *shape, steps, *inputs), exact, dtype)


@pytest.mark.parametrize("shape", [(1, 1, 1, 32), (2, 65, 3, 64), (1, 100, 2, 72)])
def test_tile_attention(kernels, dtype, shape):
    tiles, positions, heads, head_dim = shape
    qkv = torch.randn(tiles * positions, 3 * heads * head_dim).to(dtype)
    exact = EXACT.tile_attention(qkv.double(), tiles, heads)
    assert_close(kernels.tile_attention(qkv, tiles, heads), exact, dtype)


def test_attention_at_extremes(kernels, dtype):
    qkv = torch.randn(40, 3, 32).mul_(torch.tensor([[32], [32], [1]])).flatten(1).to(dtype)
    found = kernels.tile_attention(qkv, 1, 1)
    torch.testing.assert_close(
        found.double(), EXACT.tile_attention(qkv.double(), 1, 1), atol=0.04, rtol=0
    )
    qkv[7, 40] = torch.nan  # in a key, which every query sees
    assert kernels.tile_attention(qkv, 1, 1).isnan().all()


def run_layers(kernels, stack, head_norms):
    """Two layers of width 72 over a prompt, then over its next token beside another prompt."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return (
            torch.randn(shape, generator=generator) / (shape[-1] if shape[1:] else 1) ** 0.5
        ).bfloat16()

    def norm(width=72):
        return Norm(kernels.parameter(1 + random(width) / 8), None, 1e-6)

    layers = [
        DecoderLayer(
            kernels.linear(random(7 * 32, 72), random(7 * 32)),
            HeadNorms(norm(32).weight, norm(32).weight, 1e-6) if head_norms else None,
            kernels.rejoin(random(72, 5 * 32), random(72), None, norm()),
            kernels.linear(random(2 * 100, 72), activation="silu_gate"),
            kernels.rejoin(random(72, 100), None, None, norm()),
        )
        for _ in range(2)
    ]
    run, caches = stack(kernels, layers, 1, 32), [kernels.kv_cache(3, 1, 32) for _ in layers]
    outputs = []
    for runs in [(0, 41, [2, 0])], [(41, 42, [2, 0]), (0, 9, [1])]:
        batch = PagedBatch.of(runs, kernels.transfers)
        x, angles = (
            kernels.parameter(8 * random(len(batch.slots), 72)),
            random(len(batch.slots), 16).float(),
        )
        outputs.append(run(x, x.clone(), torch.cat([angles.cos(), angles.sin()], 1), caches, batch))
    return torch.cat(outputs)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("head_norms", [False, True])
def test_layers_in_one_call_equal_the_same_one_by_one(dtype, name, head_norms):
    for int8, int16 in (True, False), (False, dtype == torch.float32), (False, False):
        kernels = NativeKernels(dtype, LIBRARIES[name], int8, int16)
        one_by_one = run_layers(kernels, Kernels.stack, head_norms)
        kernels.paged_attention = None  # so that falling back would fail
        assert torch.equal(run_layers(kernels, NativeKernels.stack, head_norms), one_by_one)
    assert_close(one_by_one, run_layers(EXACT, Kernels.stack, head_norms), dtype)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("total", [None, torch.clone], ids=["one rank", "summed"])
def test_a_bfloat16_models_stream_keeps_what_each_layer_adds_however_little(name, total):
    kernels = NativeKernels(torch.bfloat16, LIBRARIES[name])
    norm = Norm(kernels.parameter(torch.ones(2)), None, 1e-6)

    def adding(bias):
        return kernels.rejoin(torch.zeros(2, 32), torch.tensor(bias), None, norm, total)

    qkv = kernels.linear(torch.zeros(3 * 32, 2))
    gate_up = kernels.linear(torch.zeros(2 * 32, 2), activation="silu_gate")
    layers = [  # 1,024 + 1 is 1,024 in bfloat16
        DecoderLayer(qkv, None, adding([0, 1.0]), gate_up, adding([0, 1.0])),
        DecoderLayer(qkv, None, adding([0, -1024.0]), gate_up, adding([0, 0.0])),
    ]
    caches = [kernels.kv_cache(1, 1, 32) for _ in layers]
    batch = PagedBatch.of([(0, 1, [0])], kernels.transfers)
    x = kernels.parameter(torch.tensor([[2, 1024]]))
    normed = kernels.stack(layers, 1, 32)(x, x.clone(), torch.ones(1, 32), caches, batch)
    assert normed.tolist() == [[1, 1]]


@pytest.mark.skipif(not (LIBRARIES and can_prepack(torch.bfloat16)), reason="no bfloat16 here")
def test_the_mix_of_kernels_that_amx_gets(monkeypatch):
    monkeypatch.setattr(native_kernels, "has_amx", lambda: True)
    kernels = choice.choose_kernels("bfloat16")
    assert "oneDNN" in str(kernels)
    exact = run_layers(EXACT, Kernels.stack, head_norms=True)
    assert_close(run_layers(kernels, NativeKernels.stack, head_norms=True), exact, torch.bfloat16)


@pytest.mark.parametrize("name", LIBRARIES)
def test_attention_does_not_depend_on_the_threads_by_one_bit(set_threads, dtype, name):
    kernels, inputs = NativeKernels(dtype, LIBRARIES[name]), attention_inputs(9, 3, 64, dtype)
    steps, outputs = [{0: (0, 1)}, {0: (1, 150)}, {0: (150, 151), 1: (0, 5)}, {0: (151, 152)}], []
    for threads in 1, 2, 7:
        set_threads(threads)
        outputs.append(attend_in_steps(kernels, 9, 3, 64, steps, *inputs))
    assert torch.equal(outputs[0], outputs[1])
    assert torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize("name", LIBRARIES)
def test_threads_that_help_each_other_change_no_bit(set_threads, dtype, name):
    """With more threads than cores, some fall behind and are helped."""
    weight, inputs = torch.randn(3000, 300), torch.randn(4, 150, 300).to(dtype)
    for int8, int16 in (True, False), (False, dtype == torch.float32):
        layer = NativeKernels(dtype, LIBRARIES[name], int8, int16).linear(weight)
        set_threads(1)
        alone = [layer(x) for x in inputs]
        for threads in 2, 7:
            set_threads(threads)
            assert all(map(torch.equal, [layer(x) for x in inputs], alone))


@pytest.mark.parametrize("name", LIBRARIES)
def test_native_results_do_not_depend_on_the_batch_by_one_bit(dtype, name):
    kernels = NativeKernels(dtype, LIBRARIES[name])
    layer, x = kernels.linear(torch.randn(70, 1000).bfloat16()), torch.randn(200, 1000).to(dtype)
    assert torch.equal(layer(x), torch.cat([layer(row) for row in x.split(1)]))

    inputs = attention_inputs(9, 3, 64, dtype)
    at_once = attend_in_steps(kernels, 9, 3, 64, [{0: (0, 80)}], *inputs)
    one_by_one = attend_in_steps(kernels, 9, 3, 64, [{0: (i, i + 1)} for i in range(80)], *inputs)
    assert torch.equal(at_once, one_by_one)
