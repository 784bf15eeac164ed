"""What a rank tells its watchdog, in a file that they share: its step, and a wish to drain."""

import mmap
from pathlib import Path

# An idle group takes an empty step this often, so that a number that stands still means a stall.
HEARTBEAT_SECONDS = 0.5
START_SECONDS = 3600  # for all ranks to meet and load


class Progress:
    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(16)
            self._numbers = memoryview(mmap.mmap(file.fileno(), 16)).cast("q")

    @property
    def step(self) -> int:
        """0 while the rank loads."""
        return self._numbers[0]

    def begin(self, step: int) -> None:
        self._numbers[0] = step

    @property
    def wants_drain(self) -> bool:
        return bool(self._numbers[1])

    def ask_for_drain(self) -> None:
        self._numbers[1] = 1
