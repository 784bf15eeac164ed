"""What this CPU can do at best, through torch and through our kernels."""

from functools import partial

import torch

from benchmarks.figures import median_seconds
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.native.arena import Arena
from tilewire_kernels.native.kernels import NativeKernels
from tilewire_kernels.native.packing import SQUEEZED_WEIGHT_BYTES
from tilewire_kernels.onednn import OneDnnKernels, can_prepack
from tilewire_kernels.reference import Kernels

_STREAMED_BYTES = 1 << 30  # far more than any cache holds


def matmul_rate() -> float:
    """FLOP/s of the fastest prepacked product at the tower's two MLP shapes."""
    backends = [OneDnnKernels(d) for d in (torch.float32, torch.bfloat16) if can_prepack(d)]
    rates = []
    for kernels in [*backends, choose_kernels("auto", for_tower=True)]:
        for depth, columns in (768, 3072), (3072, 768):
            layer = kernels.linear(torch.randn(columns, depth).bfloat16())
            x = torch.randn(1024, depth).to(kernels.dtype)
            rates.append(2 * len(x) * depth * columns / median_seconds(partial(layer, x), 7))
    return max(rates)


def weight_bytes(kernels: Kernels) -> float:
    """What a step reads for each bfloat16 weight."""
    return SQUEEZED_WEIGHT_BYTES if isinstance(kernels, NativeKernels) and kernels.squeezes else 2


class Memory:
    """Read by torch's reductions, and by our product of one row with one huge matrix."""

    def __init__(self) -> None:
        floats = Arena().words(_STREAMED_BYTES // 4).view(torch.float32).fill_(1)
        kernels = choose_kernels("auto", torch.device("cpu"))
        layer = kernels.linear(floats.view(torch.bfloat16).view(-1, 4096))
        product = partial(layer, torch.ones(1, 4096).to(kernels.dtype))
        self._readers = (
            (floats.sum, _STREAMED_BYTES),
            (floats.amax, _STREAMED_BYTES),
            (product, _STREAMED_BYTES / 2 * weight_bytes(kernels)),
        )

    def bandwidth(self) -> float:
        """Bytes a second, by the fastest of them."""
        return max(read / median_seconds(reader, 5) for reader, read in self._readers)
