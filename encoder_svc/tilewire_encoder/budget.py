"""A bound on what the jobs under way take together."""

import asyncio
from bisect import insort
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import itemgetter


class Budget:
    """Strictly by turn and then by arrival, so that small jobs cannot starve a large one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._line: list[tuple[int, int, asyncio.Event]] = []

    @asynccontextmanager
    async def spend(self, size: int, turn: int = 0) -> AsyncIterator[None]:
        """More than the whole budget is granted once nothing else is under way."""
        granted = asyncio.Event()
        insort(self._line, (turn, size, granted), key=itemgetter(0))
        self._grant()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self.used -= size
            else:
                self._line.remove((turn, size, granted))
            self._grant()

    def _grant(self) -> None:
        while self._line and not (self.used and self.used + self._line[0][1] > self.capacity):
            _, size, granted = self._line.pop(0)
            self.used += size
            granted.set()
