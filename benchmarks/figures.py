"""Timing, and how repeated measurements are shown."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from tilewire.bench.table import figure


@dataclass(frozen=True)
class Limited:
    """A row against a limit: one of `ours` and one of `limits` for each round."""

    title: str
    unit: str
    ours: Sequence[float]
    limits: Sequence[float]
    limit_name: str
    least: float | None = None  # of the ratio between the two
    most: float | None = None

    def cells(self) -> list[str]:
        ratios = [ours / limit for ours, limit in zip(self.ours, self.limits, strict=True)]
        target, met = "-", "-"
        if self.least:
            target, met = (
                f"at least {self.least:.0%}",
                "yes" if median(ratios) >= self.least else "no",
            )
        if self.most:
            target, met = f"under {self.most:.0%}", "yes" if median(ratios) < self.most else "no"
        return [
            f"{self.title} ({self.unit})",
            spread(self.ours),
            f"{spread(self.limits)}, {self.limit_name}",
            spread([100 * ratio for ratio in ratios]),
            target,
            met,
        ]


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    if not values:
        return "-"
    low, middle, high = map(figure, (min(values), median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def median_seconds(
    work: Callable[[], object], repeats: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """After one run that is not timed."""
    work()
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return median(times)
