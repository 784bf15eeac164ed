"""The number of the last step that a rank began, in a file that it shares with its watchdog."""

import mmap
from pathlib import Path

# An idle group takes an empty step this often, so that a number that stands still means a stall.
HEARTBEAT_SECONDS = 0.5
START_SECONDS = 3600  # for all ranks to meet and load


class Progress:
    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(8)
            self._numbers = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    @property
    def step(self) -> int:
        """0 while the rank loads."""
        return self._numbers[0]

    def begin(self, step: int) -> None:
        self._numbers[0] = step
