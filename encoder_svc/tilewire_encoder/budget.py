"""A bound on the memory that decodes under way take together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Budget:
    """First come, first served, so that small images cannot starve a large one."""

    def __init__(self, capacity_bytes: int) -> None:
        self.used_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._line = asyncio.Lock()
        self._returned = asyncio.Event()

    @asynccontextmanager
    async def spend(self, size: int) -> AsyncIterator[None]:
        """More than the whole budget is granted once nothing else is under way."""
        async with self._line:
            while self.used_bytes and self.used_bytes + size > self._capacity_bytes:
                self._returned.clear()
                await self._returned.wait()
            self.used_bytes += size
        try:
            yield
        finally:
            self.used_bytes -= size
            self._returned.set()
