"""Gets tiles their embeddings: from the cache, from an encode under way, or from a new one."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from functools import partial

from tilewire.errors import Reason, RequestError
from tilewire.images import BYTES_PER_PIXEL, MAX_PIXELS
from tilewire.internal.v1.encoder_pb2 import PullResponse, StageRequest
from tilewire.serving.status import as_request_error
from tilewire.tiles import Tiling, tile_key
from tilewire_encoder.batcher import Batcher, Encoded
from tilewire_encoder.budget import Budget
from tilewire_encoder.cache import TileCache
from tilewire_encoder.pixels import Pixels, cut_tiles
from tilewire_encoder.staging import Staging

# A decoded photo is tens of megabytes, so only a few are decoded ahead of the tower.
_MIN_DECODED_IMAGES = 4


@dataclass
class _Encode:
    """One tile's way through the tower, shared by all who wait for it."""

    result: asyncio.Future[Encoded] = field(default_factory=asyncio.Future)
    waiters: int = 0


class Encoder:
    def __init__(
        self,
        tiling: Tiling,
        staging: Staging,
        cache: TileCache,
        batcher: Batcher,
        batch_tiles: int,
        max_decoding_bytes: int = 768 << 20,
    ) -> None:
        self._tiling = tiling
        self._staging = staging
        self._cache = cache
        self._batcher = batcher
        self._encodes: dict[bytes, _Encode] = {}
        self._decoded_images = asyncio.Semaphore(max(_MIN_DECODED_IMAGES, 2 * batch_tiles))
        self._decoding = Budget(max_decoding_bytes)
        self._feeds: set[asyncio.Task[None]] = set()

    @property
    def pending_tiles(self) -> int:
        return len(self._encodes)

    async def pull(self, image_key: bytes, tiles: range) -> AsyncGenerator[PullResponse, None]:
        keys = {tile: tile_key(image_key, tile) for tile in tiles}
        cached = {tile: found for tile, key in keys.items() if (found := self._cache.get(key))}
        missing = {tile: key for tile, key in keys.items() if tile not in cached}
        if new := {tile: key for tile, key in missing.items() if key not in self._encodes}:
            self._start(self._staging.get(image_key), new)

        encodes = {tile: self._encodes[key] for tile, key in missing.items()}
        for encode in encodes.values():
            encode.waiters += 1
        try:
            for tile in tiles:
                outcome = (
                    cached[tile] if tile in cached else await asyncio.shield(encodes[tile].result)
                )
                if isinstance(outcome, RequestError):
                    raise outcome
                outcome.tile = tile  # the same for all who share it, as the key has the index
                yield outcome
        finally:
            for tile, encode in encodes.items():
                encode.waiters -= 1
                if not encode.waiters and encode.result.cancel():
                    del self._encodes[keys[tile]]

    def _start(self, image: StageRequest, keys: dict[int, bytes]) -> None:
        results = {}
        for tile, key in keys.items():
            self._encodes[key] = _Encode()
            results[tile] = self._encodes[key].result
            results[tile].add_done_callback(partial(self._keep, key))
        feed = asyncio.create_task(self._feed(image, results))
        self._feeds.add(feed)
        feed.add_done_callback(self._feeds.discard)

    def _keep(self, key: bytes, result: asyncio.Future[Encoded]) -> None:
        if not result.cancelled():
            del self._encodes[key]
            if isinstance(tile := result.result(), PullResponse):
                self._cache.put(key, tile)

    async def _feed(self, image: StageRequest, results: dict[int, asyncio.Future[Encoded]]) -> None:
        async with self._decoded_images:
            if all(result.done() for result in results.values()):
                return
            try:
                pixels = await self._cut(image)
                if (last := max(results)) >= len(pixels):
                    raise RequestError(
                        Reason.MISMATCH,
                        f"tile {last + 1} was asked for, but the plan has {len(pixels)}",
                    )
            except Exception as caught:
                error = as_request_error(caught, "encoder")
                for result in results.values():
                    if not result.done():
                        result.set_result(error)
                return
            for tile, result in results.items():
                self._batcher.submit(pixels[tile], result)
            await asyncio.wait(results.values())

    async def _cut(self, image: StageRequest) -> list[Pixels]:
        grid = image.grid.width, image.grid.height
        # The gateway has applied its limit. The file is held to the size that is paid for here.
        most = image.pixels or MAX_PIXELS
        async with self._decoding.spend(image.pixels * BYTES_PER_PIXEL):
            return await asyncio.to_thread(
                cut_tiles, image.data, self._tiling, image.max_dynamic_patch, grid, most
            )
