"""What this CPU can do at best, through torch and through our kernels."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from tilewire.model.description import Description
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.onednn import OneDnnKernels, can_prepack


def median_seconds(work: Callable[[], object], repeats: int = 15) -> float:
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def matmul_rate() -> float:
    """FLOP/s of the fastest prepacked product at the tower's two MLP shapes."""
    backends = [OneDnnKernels(d) for d in (torch.float32, torch.bfloat16) if can_prepack(d)]
    rates = []
    for kernels in [*backends, choose_kernels("auto")]:
        for depth, columns in (768, 3072), (3072, 768):
            layer = kernels.linear(torch.randn(columns, depth).bfloat16())
            x = torch.randn(1024, depth).to(kernels.dtype)
            rates.append(2 * len(x) * depth * columns / median_seconds(partial(layer, x)))
    return max(rates)


def first_token_flops(model: Description, tiles: int, tokens: int) -> float:
    """Matrix products only, with the causal half of the language model's attention."""
    tower, language = model.tower, model.language
    patches = (model.tiling.tile_size // tower.patch_size) ** 2
    tower_layer = tower.width * (4 * tower.width + 2 * tower.mlp_width + 2 * patches)
    ends = tower.width * (3 * tower.patch_size**2 + language.width)
    queries, keys = language.heads * language.head_dim, language.kv_heads * language.head_dim
    layer = language.width * (2 * queries + 2 * keys + 3 * language.mlp_width) + queries * tokens
    return 2 * (
        tiles * patches * (tower.layers * tower_layer + ends) + tokens * language.layers * layer
    )
