"""What a rank tells its watchdog, in a file that they share: its step, and a wish to drain."""

import mmap
from pathlib import Path

from tilewire.errors import StartupError

# An idle group takes an empty step this often, so that a number that stands still means a stall.
HEARTBEAT_SECONDS = 0.5
START_SECONDS = 3600  # for all ranks to meet and load


class Progress:
    def __init__(self, path: Path) -> None:
        try:
            with path.open("a+b", buffering=0) as file:
                file.write(bytes(16 - file.tell()))  # a hole on a full disk would end in SIGBUS
                self._numbers = memoryview(mmap.mmap(file.fileno(), 16)).cast("q")
        except OSError as error:
            raise StartupError(
                f"cannot write {path} ({error.strerror}); make room, or set TMPDIR"
            ) from error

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
