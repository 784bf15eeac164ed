"""The work that is measured, and what the device can do at best."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tests.support.chats import ROCKET, opened, saved

PHOTO, TILES = saved(opened(ROCKET).resize((1600, 1200)), "JPEG", quality=90), 13


@dataclass(frozen=True)
class Work:
    device: torch.device
    dtype: str = "bfloat16"
    context: int = 3400
    answer: int = 256
    clients: int = 64
    requests: int = 192
    peer_batches: tuple[int, ...] = (16, 32, 64)
    probe_size: int = 8192
    repeats: int = 9
    text: dict[str, Any] = field(default_factory=dict)  # changes to the real configs
    vision: dict[str, Any] = field(default_factory=dict)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def seconds(self, run: Callable[[], object]) -> float:
        """The median, after one run to warm up."""
        times = []
        for _ in range(1 + self.repeats):
            self.wait()
            start = time.perf_counter()
            run()
            self.wait()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def matmul_rate(self) -> float:
        side, dtype = self.probe_size, getattr(torch, self.dtype)
        a, b = torch.randn(2, side, side, dtype=dtype, device=self.device)
        return 10 * 2 * side**3 / self.seconds(lambda: [a @ b for _ in range(10)])

    def bandwidth(self) -> float:
        """Of a copy, counting the bytes read and the bytes written."""
        source, target = torch.randn(2, 8 * self.probe_size**2, device=self.device)
        return (
            10 * 2 * source.nbytes / self.seconds(lambda: [target.copy_(source) for _ in range(10)])
        )
