"""From the command to an answer with every tier ready, with the model's files in the page cache."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.engines import started, tilewire_command
from benchmarks.figures import Limited


def warm_start(rounds: int, scratch: Path) -> Iterator[Limited]:
    seconds = []
    for _ in range(rounds):
        begun = time.perf_counter()
        with started("start", tilewire_command(), scratch):
            seconds.append(time.perf_counter() - begun)
    yield Limited("Warm start to a first answer", "s", seconds, [15] * rounds, "the goal", most=1)
