"""Each Triton kernel against the reference in float64: on a GPU, or else in the interpreter."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from tests.support.device import DEVICE, DTYPES, ON_GPU, triton_kernels
from tilewire.cli.flags import KERNELS as FLAG_CHOICES
from tilewire_kernels.comparison import compare_language_kernels, compare_tower_kernels
from tilewire_kernels.cuda import flash
from tilewire_kernels.cuda import kernels as cuda
from tilewire_kernels.cuda.kernels import KERNELS, Chip, TritonKernels
from tilewire_kernels.paging import BLOCK_SIZE, PagedBatch
from tilewire_kernels.reference import HeadNorms, Kernels, Norm

pytestmark = pytest.mark.gpu

EXACT = Kernels(torch.float64)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# Query heads, KV heads, head_dim: groups of 3, 5, 6, 7 and 1.
HEADS = [(6, 2, 64), (5, 1, 128), (6, 1, 96), (7, 1, 128), (2, 2, 96)]


@pytest.fixture(params=DTYPES, ids=str)
def kernels(request):
    return triton_kernels(request.param)


def assert_as_reference(kernels, run):
    """`run(kernels, random)` gives a list of tensors. Both get the same random values."""

    def results(which):
        generator = torch.Generator().manual_seed(0)

        def random(*shape):
            return which.parameter(torch.randn(shape, generator=generator).to(kernels.dtype))

        return run(which, random)

    tolerance = TOLERANCE[kernels.dtype]
    for found, exact in zip(results(kernels), results(EXACT), strict=True):
        assert found.dtype == kernels.dtype
        torch.testing.assert_close(found.cpu().double(), exact, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("width", [5, 96, 3200])
@pytest.mark.parametrize(("biased", "scaled"), [(False, False), (False, True), (True, True)])
def test_scale_residual_and_norm(kernels, width, biased, scaled):
    def run(k, random):
        norm = Norm(random(width), random(width) if biased else None, 0.1)
        scale = random(width) if scaled else None
        rejoin = k.rejoin(random(width, 8) / 4, None, scale, norm, total=lambda x: x / 2)
        wide = random(3, 3 * width)
        k.norm_in_place(wide[:, width : 2 * width], norm)
        return [*rejoin(random(3, 8), random(3, width)), k.norm(random(1, width), norm), wide]

    assert_as_reference(kernels, run)


def test_a_norm_does_not_overflow_on_large_activations(kernels):
    def run(k, random):
        return [k.norm(random(2, 64) * 8192, Norm(random(64), None, 1e-6))]

    assert_as_reference(kernels, run)


@pytest.mark.parametrize("width", [1, 149, 2369])
def test_silu_gate(kernels, width):
    assert_as_reference(kernels, lambda k, random: [k.activate(random(3, 2 * width), "silu_gate")])


@pytest.mark.parametrize(("size", "across"), [(14, 3), (16, 2), (8, 1)])
def test_patches(kernels, size, across):
    side, generator = size * across, torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (2, side, side, 3), dtype=torch.uint8, generator=generator)
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.3])

    def run(k, _random):
        return [k.patches(pixels.to(k.device), size, mean.to(k.device), deviation.to(k.device))]

    assert_as_reference(kernels, run)


def attention(heads, steps, normed=False, first_block=0, leftovers=torch.nan):
    """Three sequences own every third block, backwards. A step maps them to (start, end)."""
    queries, kv_heads, head_dim = heads

    def run(k, random):
        first = 0 if k is EXACT else first_block
        cache, outputs = k.kv_cache(first + 30, kv_heads, head_dim), []
        parts = cache.keys[first:].fill_(leftovers), cache.values[first:].fill_(leftovers)
        norms = HeadNorms(random(head_dim), random(head_dim) / 2, 0.1) if normed else None
        for step in steps:
            runs = [(*run, range(first + 27 + s, first - 1, -3)) for s, run in step.items()]
            batch = PagedBatch.of(runs, k.transfers)
            angles = batch.positions[:, None] / torch.arange(1, head_dim // 2 + 1, device=k.device)
            rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
            qkv = random(len(angles), (queries + 2 * kv_heads) * head_dim)
            outputs.append(k.paged_attention(qkv, rotation, cache, batch, norms))
        return [*outputs, *(part.nan_to_num(7) for part in parts)]

    return run


RAGGED = [
    {0: (0, 1), 1: (0, 32), 2: (0, 9)},
    {1: (32, 33), 0: (1, 66), 2: (9, 10)},  # a decode, a prompt, and one token after the prompt
    {0: (66, 67), 1: (33, 34), 2: (10, 11)},
]


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_rotary_prefill_and_decode_on_ragged_steps(kernels, heads):
    assert_as_reference(kernels, attention(heads, RAGGED, normed=heads[0] == 5))


@pytest.mark.parametrize("processors", [1, 132])
def test_prompts_of_several_row_tiles_and_contexts_of_several_splits(kernels, processors):
    kernels = TritonKernels(kernels.dtype, DEVICE, Chip(processors, 0))
    steps = [{0: (0, 70)}, {0: (70, 200), 1: (0, 2)}, {1: (2, 3), 0: (200, 201)}]
    assert_as_reference(kernels, attention((3, 1, 64), steps))


def test_more_heads_than_one_program_takes(kernels):
    steps = [{0: (0, 3)}, {0: (3, 4)}]
    assert_as_reference(kernels, attention((34, 2, 32), steps, normed=True))


def test_blocks_beyond_two_to_the_31_elements():
    first = 2**31 // (BLOCK_SIZE * 128) + 1  # the memory before them is never touched
    steps = [{0: (0, 34)}, {0: (34, 35)}]
    assert_as_reference(triton_kernels(torch.float16), attention((2, 1, 128), steps, False, first))
    torch.cuda.empty_cache()  # or a server in a later test would count these 8 GiB as taken


@pytest.mark.parametrize("name", ["rotary", "prefill", "decode"])
def test_a_disabled_kernel_gives_way_to_its_reference(name, monkeypatch):
    monkeypatch.delattr(cuda, {"rotary": "rotate_and_store"}.get(name, name))
    steps = [{0: (0, 5), 1: (0, 3)}, {0: (5, 6), 1: (3, 9)}]
    assert_as_reference(triton_kernels(torch.float16, [name]), attention((6, 2, 32), steps))


def test_the_flag_names_every_kernel():
    assert FLAG_CHOICES == KERNELS


def compare_all(kernels):
    language = compare_language_kernels(kernels, 96, 50, (2, 1, 32), qk_norm=True)
    return language + compare_tower_kernels(kernels, 64, 2, 17, 4)


def test_the_warm_up_accepts_the_kernels(kernels):
    assert compare_all(kernels) == []


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("norm", "normalize"),
        ("silu_gate", "silu_gate"),
        ("patches", "patches"),
        ("rotary", "rotate_and_store"),
        ("prefill", "prefill"),
        ("decode", "decode"),
    ],
)
def test_the_warm_up_names_a_wrong_kernel_and_the_flag_that_avoids_it(name, function, monkeypatch):
    right = getattr(cuda, function)

    def one_row_is_wrong(*arguments, **options):
        result = right(*arguments, **options)
        (arguments[3] if result is None else result)[-1] *= 1.1
        return result

    monkeypatch.setattr(cuda, function, one_row_is_wrong)
    others = set(KERNELS) - {name}
    (problem, *_) = compare_all(triton_kernels(torch.float16, others))
    assert f"the {name} kernel is 10.0% off" in problem.replace("10.1%", "10.0%")
    assert problem.endswith(f"start with --disable-kernel {name} to avoid it")
    assert compare_all(triton_kernels(torch.float16, KERNELS)) == []


def test_the_warm_up_names_a_kernel_that_does_not_compile(monkeypatch):
    monkeypatch.setattr(cuda, "silu_gate", None)
    (problem,) = compare_all(triton_kernels(torch.float16, set(KERNELS) - {"silu_gate"}))
    assert "the silu_gate kernel fails" in problem


def _sdpa(queries, keys, values, causal):
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool, device=queries.device)
    mask = visible.tril(len(keys) - len(queries)) if causal else None
    parts = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    return functional.scaled_dot_product_attention(*parts, mask, enable_gqa=True)[0].transpose(0, 1)


def _dense(q, k, v):
    return torch.stack([_sdpa(*parts, False) for parts in zip(q, k, v, strict=True)])


def _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
    assert {cu_seqlens_q.dtype, cu_seqlens_k.dtype} == {torch.int32}
    counts, lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (cu_seqlens_q[0], max_seqlen_q, max_seqlen_k) == (0, max(counts), max(lengths))
    sequences = zip(q.split(counts), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([_sdpa(*parts, causal) for parts in sequences])


def _paged(q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, causal):
    assert (page_table.dtype, k_cache.stride(-1), k_cache.shape[1]) == (torch.int32, 1, BLOCK_SIZE)
    sequences = list(zip(page_table, cache_seqlens.tolist(), strict=True))
    k, v = (torch.cat([c[t].flatten(0, 1)[:n] for t, n in sequences]) for c in (k_cache, v_cache))
    starts = functional.pad(cache_seqlens.cumsum(0), (1, 0)).int()
    return _varlen(q, k, v, cu_seqlens_q, starts, max_seqlen_q, cache_seqlens.max(), causal)


# flash-attn's documented calls in plain torch. They check our indices, and nothing of the library.
STAND_IN = SimpleNamespace(
    flash_attn_func=_dense, flash_attn_varlen_func=_varlen, flash_attn_with_kvcache=_paged
)


@pytest.mark.parametrize("real", [False, True], ids=["stand-in", "installed"])
@pytest.mark.parametrize("version", [flash.FlashAttention2, flash.FlashAttention3])
def test_flash_attention(version, real):
    if real and not (ON_GPU and torch.cuda.get_device_capability()[0] in version.generations):
        pytest.skip(f"no GPU for {version.name}")
    library = pytest.importorskip(version.module) if real else STAND_IN
    kernels = TritonKernels(torch.float16, DEVICE, Chip(1, 0), version(library))
    assert_as_reference(kernels, attention((6, 2, 32), RAGGED, leftovers=9))
    assert_as_reference(kernels, lambda k, random: [k.tile_attention(random(34, 192), 2, 2)])
    assert f"towers: {version.name}, prefill: {version.name}" in str(kernels)


@pytest.mark.parametrize(
    ("generation", "dtype", "installed", "chosen"),
    [
        (9, torch.bfloat16, ["flash_attn", "flash_attn_interface"], "flash-attn 3"),
        (8, torch.bfloat16, ["flash_attn", "flash_attn_interface"], "flash-attn 2"),
        (9, torch.float16, ["flash_attn"], "flash-attn 2"),
        (7, torch.float16, ["flash_attn"], None),
        (9, torch.float32, ["flash_attn"], None),
        (9, torch.bfloat16, [], None),
    ],
)
def test_flash_attention_is_used_where_it_fits(generation, dtype, installed, chosen, monkeypatch):
    monkeypatch.setattr(flash, "find_spec", installed.__contains__)
    for name in installed:
        monkeypatch.setitem(sys.modules, name, STAND_IN)
    found = flash.find_flash_attention(generation, dtype)
    assert (found and found.name) == chosen
