"""Decodes images off the event loop, within a bound on memory."""

import asyncio
from collections.abc import Awaitable, Callable

from tilewire.images import BYTES_PER_PIXEL, MAX_PIXELS
from tilewire.internal.v1.encoder_pb2 import StageRequest
from tilewire.serving import tracing
from tilewire.serving.worker import Stopwatch
from tilewire.tiles import Tiling
from tilewire_encoder.budget import Budget
from tilewire_encoder.pixels import Pixels, cut_tiles


class Cutter:
    def __init__(self, tiling: Tiling, max_decoding_bytes: int, stopwatch: Stopwatch) -> None:
        self._tiling = tiling
        self._budget = Budget(max_decoding_bytes)
        self._stopwatch = stopwatch

    async def cut(self, image: StageRequest, turn: int) -> list[Pixels]:
        async with self._budget.spend(max(1, image.pixels * BYTES_PER_PIXEL), turn):
            return await self._cut(image)

    async def try_alone(self, image: StageRequest, announce: Callable[[], Awaitable[None]]) -> None:
        """Decoding is the only work here that depends on what a file holds."""

        async def trial() -> None:
            async with self._budget.spend(self._budget.capacity + 1):
                await announce()
                await self._cut(image)

        # A thread cannot be stopped, so the budget must stay spent even if the caller leaves.
        task = asyncio.create_task(trial())
        task.add_done_callback(asyncio.Task.exception)
        await asyncio.shield(task)

    async def _cut(self, image: StageRequest) -> list[Pixels]:
        grid = image.grid.width, image.grid.height
        # The gateway has applied its limit. The file is held to the size that is paid for here.
        most = image.pixels or MAX_PIXELS
        with self._stopwatch.timing(), tracing.stage("decode_image"):
            return await asyncio.to_thread(
                cut_tiles, image.data, self._tiling, image.max_dynamic_patch, grid, most
            )
