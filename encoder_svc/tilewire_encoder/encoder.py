"""Gets tiles their embeddings: from the cache, from an encode under way, or from a new one."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.encoder_pb2 import StageRequest
from tilewire.serving.status import as_request_error
from tilewire.tiles import tile_key
from tilewire.turns import turn_of
from tilewire_encoder import metrics
from tilewire_encoder.batcher import Batcher, Packed
from tilewire_encoder.budget import Budget
from tilewire_encoder.cache import TileCache
from tilewire_encoder.cutting import Cutter
from tilewire_encoder.staging import Staging

# A decoded photo is tens of megabytes, so only a few are decoded ahead of the tower.
_MIN_DECODED_TILES, _DECODED_BATCHES = 48, 8


@dataclass
class _Encode:
    """One tile's way through the tower, shared by all who wait for it."""

    decoded: asyncio.Event  # or found undecodable
    result: asyncio.Future[Packed] = field(default_factory=asyncio.Future)
    waiters: int = 0


class Encoder:
    def __init__(
        self,
        cutter: Cutter,
        staging: Staging,
        cache: TileCache,
        batcher: Batcher,
        batch_tiles: int,
    ) -> None:
        self._cutter = cutter
        self._staging = staging
        self._cache = cache
        self._batcher = batcher
        self._encodes: dict[bytes, _Encode] = {}
        self._decoded_tiles = Budget(max(_MIN_DECODED_TILES, _DECODED_BATCHES * batch_tiles))
        self._feeds: set[asyncio.Task[None]] = set()

    @property
    def pending_tiles(self) -> int:
        return len(self._encodes)

    def count_uncached(self, image: StageRequest) -> int:
        return sum(key not in self._cache for key in _keys_of(image))

    def is_encoding(self, image: StageRequest) -> bool:
        return any(key in self._encodes for key in _keys_of(image))

    async def pull(
        self,
        image_key: bytes,
        tiles: range,
        tiles_ahead: int = 0,
        on_decoded: Callable[[], Awaitable[None]] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Yields each tile as a packed PullResponse."""
        keys = {tile: tile_key(image_key, tile) for tile in tiles}
        cached = {tile: found for tile, key in keys.items() if (found := self._cache.get(key))}
        missing = {tile: key for tile, key in keys.items() if tile not in cached}
        if new := {tile: key for tile, key in missing.items() if key not in self._encodes}:
            turn = turn_of(self._batcher.encoded_tiles, tiles_ahead + len(new))
            self._start(self._staging.get(image_key), new, turn)
        metrics.FROM_CACHE.inc(len(cached))
        metrics.FROM_SHARED.inc(len(missing) - len(new))

        encodes = {tile: self._encodes[key] for tile, key in missing.items()}
        for encode in encodes.values():
            encode.waiters += 1
        try:
            if on_decoded and (first := encodes.get(tiles.start)):
                await first.decoded.wait()
                await on_decoded()
            for tile in tiles:
                outcome = (
                    cached[tile] if tile in cached else await asyncio.shield(encodes[tile].result)
                )
                if isinstance(outcome, RequestError):
                    raise outcome
                yield outcome
        finally:
            for tile, encode in encodes.items():
                encode.waiters -= 1
                if not encode.waiters and encode.result.cancel():
                    del self._encodes[keys[tile]]

    def _start(self, image: StageRequest, keys: dict[int, bytes], turn: int) -> None:
        results, decoded = {}, asyncio.Event()
        for tile, key in keys.items():
            self._encodes[key] = _Encode(decoded)
            results[tile] = self._encodes[key].result
            results[tile].add_done_callback(partial(self._keep, key))
        feed = asyncio.create_task(self._feed(image, results, decoded, turn))
        self._feeds.add(feed)
        feed.add_done_callback(self._feeds.discard)

    def _keep(self, key: bytes, result: asyncio.Future[Packed]) -> None:
        if not result.cancelled():
            del self._encodes[key]
            if isinstance(tile := result.result(), bytes):
                self._cache.put(key, tile)

    async def _feed(
        self,
        image: StageRequest,
        results: dict[int, asyncio.Future[Packed]],
        decoded: asyncio.Event,
        turn: int,
    ) -> None:
        async with self._decoded_tiles.spend(len(results), turn):
            if all(result.done() for result in results.values()):
                return
            try:
                pixels = await self._cutter.cut(image, turn)
                if (last := max(results)) >= len(pixels):
                    raise RequestError(
                        Reason.MISMATCH,
                        f"tile {last + 1} was asked for, but the plan has {len(pixels)}; "
                        "run the same version of every tier",
                    )
            except Exception as caught:
                error = as_request_error(caught, "encoder")
                for result in results.values():
                    if not result.done():
                        result.set_result(error)
                return
            finally:
                decoded.set()
            for tile, result in results.items():
                self._batcher.submit(tile, pixels[tile], result, turn)
            await asyncio.wait(results.values())


def _keys_of(image: StageRequest) -> list[bytes]:
    tiles = range(image.first_tile, image.first_tile + image.tile_count)
    return [tile_key(image.image_key, tile) for tile in tiles]
