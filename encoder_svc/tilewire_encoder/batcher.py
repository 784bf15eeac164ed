"""Gathers tiles from all requests into batches for the tower, each in its turn."""

import asyncio
from bisect import insort
from collections.abc import Awaitable, Callable, Sequence
from operator import itemgetter

from tilewire.errors import ReplicaLostError, RequestError
from tilewire.internal.v1.encoder_pb2 import PullResponse
from tilewire.serving.metrics import STAGE_SECONDS
from tilewire.serving.status import as_request_error
from tilewire_encoder.pixels import Pixels

# A failure is a value here: a shared future's exception might have nobody left to retrieve it.
Encoded = PullResponse | RequestError


class Batcher:
    """Its queue is bounded by its caller, who decodes only a few images ahead."""

    def __init__(
        self, encode: Callable[[Sequence[Pixels]], Awaitable[Sequence[Encoded]]], max_tiles: int
    ) -> None:
        self.encoded_tiles = 0
        self._encode = encode
        self._max_tiles = max_tiles
        self._queue: list[tuple[int, Pixels, asyncio.Future[Encoded]]] = []
        self._has_work = asyncio.Event()

    def submit(self, pixels: Pixels, result: asyncio.Future[Encoded], turn: int = 0) -> None:
        """Cancelling `result` withdraws the tile."""
        insort(self._queue, (turn, pixels, result), key=itemgetter(0))
        self._has_work.set()

    async def run(self, batches_at_once: int = 1) -> None:
        """With two, one batch's copies and packing overlap the other's pass through the tower."""
        await asyncio.gather(*(self._work() for _ in range(batches_at_once)))

    async def _work(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while batch := self._next_batch():
                await self._run_batch(batch)

    def _next_batch(self) -> list[tuple[Pixels, asyncio.Future[Encoded]]]:
        batch: list[tuple[Pixels, asyncio.Future[Encoded]]] = []
        while self._queue and len(batch) < self._max_tiles:
            _, pixels, result = self._queue.pop(0)
            if not result.done():
                batch.append((pixels, result))
        return batch

    async def _run_batch(self, batch: list[tuple[Pixels, asyncio.Future[Encoded]]]) -> None:
        try:
            with STAGE_SECONDS.labels("tower").time():
                outcomes = await self._encode([pixels for pixels, _ in batch])
        except ReplicaLostError:
            raise
        except Exception as error:
            outcomes = [as_request_error(error, "encoder")] * len(batch)
        self.encoded_tiles += len(batch)
        for (_, result), outcome in zip(batch, outcomes, strict=True):
            if not result.done():
                result.set_result(outcome)
