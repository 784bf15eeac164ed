"""Before a replica is ready: each GPU kernel against its reference, on the device that will serve.

A new chip, driver or Triton release can compile a kernel wrongly, and the only sign of it would be
garbled answers.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from tilewire_kernels.paging import BLOCK_SIZE, KvCache, PagedBatch
from tilewire_kernels.reference import HeadNorms, Kernels, Norm

# Of a row's length. Rounding alone stays under a third of these.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-3}
_DECODES = [(0, 1), (32, 33), (300, 301)]
_PROMPTS = [(40, 41), (0, 135), (150, 173)]
_BLOCKS_EACH = 301 // BLOCK_SIZE + 1


class _Case:
    """The same random inputs for any kernels, exact in 16 bits."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        eighths = torch.randn(shape, generator=self._generator).mul_(8).round_()
        return self.kernels.parameter(eighths / 8)

    def norm(self, width: int, biased: bool, scaled: bool) -> Tensor:
        norm = Norm(self.random(width), self.random(width) if biased else None, 1e-6)
        scale = self.random(width) if scaled else None
        rejoin = self.kernels.rejoin(self.random(width, 16) / 4, None, scale, norm)
        stream, normed = rejoin(self.random(3, 16), self.random(3, width))
        return torch.cat([stream, normed, self.kernels.norm(self.random(3, width), norm)])

    def silu_gate(self, width: int) -> Tensor:
        return self.kernels.activate(self.random(3, 2 * width), "silu_gate")

    def patches(self, size: int) -> Tensor:
        shape, device = (2, 2 * size, 2 * size, 3), self.kernels.device
        pixels = torch.randint(256, shape, generator=self._generator, dtype=torch.uint8)
        mean, deviation = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.3, 0.4]], device=device)
        return self.kernels.patches(pixels.to(device), size, mean.clone(), deviation.clone())

    def tile_attention(self, heads: int, head_dim: int, positions: int) -> Tensor:
        qkv = self.random(2 * positions, 3 * heads * head_dim)
        return self.kernels.tile_attention(qkv, 2, heads).view(-1, head_dim)

    def rotary(self, heads: int, kv_heads: int, head_dim: int, normed: bool) -> Tensor:
        cache, batch = self._context(kv_heads, head_dim, [(30, 34), (5, 6)])
        qkv = self.random(5, (heads + 2 * kv_heads) * head_dim)
        norms = HeadNorms(self.random(head_dim), self.random(head_dim), 1e-6) if normed else None
        rotation = self.random(5, head_dim).float()
        queries = self.kernels.rotate_and_store(qkv, rotation, cache, batch.slots, norms)
        parts = queries, cache.keys.transpose(2, 3), cache.values
        return torch.cat([part.reshape(-1, head_dim) for part in parts])

    def attention(
        self, heads: int, kv_heads: int, head_dim: int, runs: list[tuple[int, int]], skip: int
    ) -> Tensor:
        cache, batch = self._context(kv_heads, head_dim, runs)
        queries = self.random(len(batch.slots), heads + 2 * kv_heads, head_dim)[:, :heads]
        return self.kernels.attend(queries, cache, batch)[skip:].reshape(-1, head_dim)

    def _context(
        self, kv_heads: int, head_dim: int, runs: list[tuple[int, int]]
    ) -> tuple[KvCache, PagedBatch]:
        blocks = len(runs) * _BLOCKS_EACH
        cache = self.kernels.kv_cache(blocks, kv_heads, head_dim)
        for part in cache.keys, cache.values:
            part.copy_(self.random(*part.shape))
        scattered = [(*run, range(blocks - 1 - i, -1, -len(runs))) for i, run in enumerate(runs)]
        return cache, PagedBatch.of(scattered, self.kernels.transfers)


def compare_language_kernels(
    kernels: Kernels, width: int, mlp_width: int, heads: tuple[int, int, int], qk_norm: bool
) -> list[str]:
    """Returns the problems. `heads` is (query heads, KV heads, head_dim)."""
    return _compare(
        kernels,
        {
            "norm": partial(_Case.norm, width=width, biased=False, scaled=False),
            "silu_gate": partial(_Case.silu_gate, width=mlp_width),
            "rotary": lambda case: case.rotary(*heads, qk_norm),
            "decode": lambda case: case.attention(*heads, _DECODES, 0),
            "prefill": lambda case: case.attention(*heads, _PROMPTS, 1),
        },
    )


def compare_tower_kernels(
    kernels: Kernels, width: int, heads: int, positions: int, patch_size: int
) -> list[str]:
    def norms(case: _Case) -> Tensor:
        return torch.cat([case.norm(width, biased, scaled=True) for biased in (False, True)])

    return _compare(
        kernels,
        {
            "norm": norms,
            "patches": partial(_Case.patches, size=patch_size),
            "tile_attention": lambda case: case.tile_attention(heads, width // heads, positions),
        },
    )


@torch.inference_mode()
def _compare(kernels: Kernels, cases: Mapping[str, Callable[[_Case], Tensor]]) -> list[str]:
    problems, reference = [], Kernels(torch.float32, kernels.device)
    for name, run in cases.items():
        if name not in kernels.unproven:
            continue
        remedy = f"start with {kernels.unproven[name]} to avoid it"
        try:
            found, exact = run(_Case(kernels)).float(), run(_Case(reference))
            error = float(((found - exact).norm(dim=1) / exact.norm(dim=1)).max())
        except Exception as failure:  # Triton's compiler and the driver raise many types
            problems.append(f"the {name} kernel fails in {kernels} with {failure!r}; {remedy}")
            if kernels.transfers.is_lost():
                break  # the rest would be blamed for this one's fault
            continue
        if not error <= _TOLERANCES[kernels.dtype]:
            problems.append(
                f"the {name} kernel is {error:.1%} off its reference in {kernels}; {remedy}"
            )
    return problems
