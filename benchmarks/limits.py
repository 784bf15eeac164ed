"""What this CPU can do at best, through torch and through our kernels."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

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
