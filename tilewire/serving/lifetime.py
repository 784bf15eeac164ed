"""A server's life: SIGTERM lets its calls finish, and any other stop cuts them off cleanly."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress

from tilewire.errors import Reason, RequestError

logger = logging.getLogger(__name__)

_UNWIND_SECONDS = 1.0


def settle_heap() -> None:
    """After loading. Or each full collection walks the libraries' objects, and stalls answers."""
    gc.collect()
    gc.freeze()


async def until_one_ends(*work: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def until_sigterm() -> None:
    """From here on SIGTERM no longer stops the process at once."""
    received = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, received.set)
    await received.wait()


class OpenCalls:
    def __init__(self, tier: str) -> None:
        self.draining = False
        self._tier = tier
        self._limits: set[asyncio.Timeout] = set()
        self._none_open = asyncio.Event()
        self._none_open.set()

    def __len__(self) -> int:
        return len(self._limits)

    def refusal(self) -> RequestError:
        return RequestError(Reason.UNAVAILABLE, f"the {self._tier} is shutting down; try again")

    @asynccontextmanager
    async def open(self, new_work: bool = True) -> AsyncIterator[None]:
        if self.draining and new_work:
            raise self.refusal()
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._limits.add(limit)
                self._none_open.clear()
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise self.refusal() from None
        finally:
            self._limits.discard(limit)
            if not self._limits:
                self._none_open.set()

    async def serve_until_stopped(self, drain_seconds: float, *loops: Awaitable[None]) -> None:
        """If a loop fails, its callers get no word: they must see that the replica was lost."""
        try:
            await until_one_ends(self._drain(drain_seconds), *loops)
        except asyncio.CancelledError:
            await self._cut_off()
            raise

    async def _drain(self, seconds: float) -> None:
        await until_sigterm()
        self.draining = True
        logger.info("draining %d calls, for at most %g s", len(self), seconds)
        await self._until_none_is_open(seconds)
        await self._cut_off()

    async def _cut_off(self) -> None:
        self.draining = True
        for limit in self._limits:
            if not limit.expired():
                limit.reschedule(0)
        await self._until_none_is_open(_UNWIND_SECONDS)

    async def _until_none_is_open(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._none_open.wait(), seconds)
