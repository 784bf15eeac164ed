"""Gathers tiles from all requests into batches for the tower, each in its turn."""

import asyncio
import time
from bisect import insort
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple

from tilewire.embeddings import Embeddings
from tilewire.errors import ReplicaLostError, RequestError
from tilewire.serving.metrics import STAGE_SECONDS
from tilewire.serving.status import as_request_error
from tilewire_encoder import metrics
from tilewire_encoder.pixels import Pixels

# A failure is a value here: a shared future's exception might have nobody left to retrieve it.
Encoded = Embeddings | RequestError
Packed = bytes | RequestError


class _Job(NamedTuple):
    turn: int
    tile: int
    pixels: Pixels
    result: asyncio.Future[Packed]


class Batcher:
    """Its queue is bounded by its caller, who decodes only a few images ahead."""

    def __init__(
        self, encode: Callable[[Sequence[Pixels]], Awaitable[Sequence[Encoded]]], max_tiles: int
    ) -> None:
        self.encoded_tiles = 0
        self._encode = encode
        self._max_tiles = max_tiles
        self._queue: list[_Job] = []
        self._has_work = asyncio.Event()
        self._under_way, self._counted_until = 0, 0.0

    def submit(self, tile: int, pixels: Pixels, result: asyncio.Future[Packed], turn: int) -> None:
        """Cancelling `result` withdraws the tile."""
        insort(self._queue, _Job(turn, tile, pixels, result), key=attrgetter("turn"))
        self._has_work.set()

    async def run(self, batches_at_once: int = 1) -> None:
        """With two, one batch's copies, packing and waits overlap the other's work."""
        await asyncio.gather(*(self._work() for _ in range(batches_at_once)))

    async def _work(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while batch := self._next_batch():
                await self._run_batch(batch)

    def _next_batch(self) -> list[_Job]:
        batch: list[_Job] = []
        while self._queue and len(batch) < self._max_tiles:
            if not (job := self._queue.pop(0)).result.done():
                batch.append(job)
        return batch

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Counts the time in which any pass runs, and not twice where two do."""
        if not self._under_way:
            self._counted_until = time.monotonic()
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            start, self._counted_until = self._counted_until, time.monotonic()
            metrics.BUSY_SECONDS.inc(self._counted_until - start)

    async def _run_batch(self, batch: list[_Job]) -> None:
        try:
            with self._busy(), STAGE_SECONDS.labels("tower").time():
                outcomes = await self._encode([job.pixels for job in batch])
        except ReplicaLostError:
            raise
        except Exception as error:
            outcomes = [as_request_error(error, "encoder")] * len(batch)
        self.encoded_tiles += len(batch)
        metrics.FROM_TOWER.inc(len(batch))
        for job, outcome in zip(batch, outcomes, strict=True):
            if not job.result.done():
                job.result.set_result(
                    outcome.pack(job.tile) if isinstance(outcome, Embeddings) else outcome
                )
