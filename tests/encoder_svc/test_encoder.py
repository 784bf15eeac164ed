"""Batching, sharing and cancelling, with the real tower behind a gate that the test opens."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import pytest

from tests.support.chats import CAT, ROCKET
from tests.support.tiny import ROWS_PER_TILE, WIDTH
from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.encoder_pb2 import PullResponse, StageRequest
from tilewire.model.opening import open_model
from tilewire.serving.metrics import REGISTRY
from tilewire.serving.worker import Stopwatch
from tilewire.tiles import tile_key
from tilewire_encoder.batcher import Batcher
from tilewire_encoder.budget import Budget
from tilewire_encoder.cache import TileCache
from tilewire_encoder.cutting import Cutter
from tilewire_encoder.encoder import Encoder
from tilewire_encoder.runner import Runner
from tilewire_encoder.staging import Staging
from tilewire_kernels.choice import choose_kernels

TILE_BYTES = ROWS_PER_TILE * WIDTH * 4 + 100  # with room for its other fields


def staged(key, data):
    return StageRequest(
        image_key=key, data=data, max_dynamic_patch=16, grid={"width": 4, "height": 3}
    )


class Rig:
    def __init__(self, tiny, batch_tiles, cache_tiles):
        model = open_model(str(tiny))
        description = model.description
        self.runner = Runner(model, choose_kernels("float32"))
        self.batches, self.gate = [], asyncio.Semaphore(0)
        self.staging, self.cache = Staging(1 << 20, 40), TileCache(cache_tiles * TILE_BYTES)
        self.batcher = Batcher(self._encode, batch_tiles)
        cutter = Cutter(description.tiling, 1 << 30, Stopwatch())
        self.encoder = Encoder(cutter, self.staging, self.cache, self.batcher, batch_tiles)

    async def _encode(self, tiles):
        self.batches.append(len(tiles))
        await self.gate.acquire()
        return self.runner.run(tiles)

    def let_through(self, batches):
        for _ in range(batches):
            self.gate.release()

    def pull(self, key, tiles, ahead=0):
        async def collect():
            pull = self.encoder.pull(key, tiles, ahead)
            return [PullResponse.FromString(tile).data async for tile in pull]

        return asyncio.create_task(collect())


@asynccontextmanager
async def rig(tiny, batch_tiles=1, cache_tiles=100):
    running = Rig(tiny, batch_tiles, cache_tiles)
    loop = asyncio.create_task(running.batcher.run())
    with running.staging.hold(staged(b"cat", CAT)), running.staging.hold(staged(b"rocket", ROCKET)):
        async with asyncio.timeout(60):
            yield running
    loop.cancel()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


pytestmark = pytest.mark.anyio


async def test_each_tile_is_sent_as_soon_as_it_is_done(tiny):
    async with rig(tiny) as r:
        tiles = r.encoder.pull(b"cat", range(13))
        r.let_through(1)
        first = PullResponse.FromString(await anext(tiles))
        assert (first.tile, r.batcher.encoded_tiles) == (0, 1)
        await tiles.aclose()


async def test_tiles_of_different_requests_share_a_batch(tiny):
    async with rig(tiny, batch_tiles=8) as r:
        first = r.pull(b"cat", range(1))
        await until(lambda: r.batches)
        others = [r.pull(b"cat", range(1, 3)), r.pull(b"rocket", range(3))]
        await until(lambda: len(r.batcher._queue) == 5)
        r.let_through(2)
        await asyncio.gather(first, *others)
        assert r.batches == [1, 5]


async def test_concurrent_requests_share_one_encode_even_without_a_cache(tiny):
    async with rig(tiny, cache_tiles=0) as r:
        pulls = [r.pull(b"cat", range(13)) for _ in range(3)]
        r.let_through(100)
        first, *others = await asyncio.gather(*pulls)
        assert (others, len(set(first)), r.batcher.encoded_tiles) == ([first, first], 13, 13)


async def test_tiles_that_were_withdrawn_do_not_count_as_the_towers(tiny):
    def counted():
        return REGISTRY.get_sample_value("tilewire_encoder_tiles_total", {"source": "tower"})

    async with rig(tiny) as r:
        before, tiles = counted(), r.encoder.pull(b"cat", range(13))
        r.let_through(1)
        await anext(tiles)
        await tiles.aclose()
        assert counted() - before == 1


@pytest.mark.parametrize(("leaving", "encoded"), [(1, 13), (2, 1)])
async def test_a_shared_encode_is_cancelled_when_the_last_request_leaves(tiny, leaving, encoded):
    async with rig(tiny) as r:
        pulls = [r.pull(b"cat", range(13)) for _ in range(2)]
        await until(lambda: r.batches)
        for pull in pulls[:leaving]:
            pull.cancel()
        await asyncio.wait(pulls[:leaving])
        r.let_through(100)
        await asyncio.wait(pulls)
        await r.pull(b"rocket", range(1))  # behind whatever is still queued
        assert (r.batcher.encoded_tiles - 1, r.encoder.pending_tiles) == (encoded, 0)


async def test_the_cache_keeps_the_recently_used_within_its_bytes(tiny):
    async with rig(tiny, cache_tiles=3) as r:
        r.let_through(100)
        counts = []
        for tile in [0, 1, 2, 0, 3, 0, 1]:
            await r.pull(b"cat", range(tile, tile + 1))
            counts.append(r.batcher.encoded_tiles)
        kept = sum(len(r.cache.get(tile_key(b"cat", tile))) for tile in (0, 1, 3))
        assert (counts, r.cache.used_bytes) == ([1, 2, 3, 3, 4, 4, 5], kept)
        assert kept <= 3 * TILE_BYTES


@pytest.mark.parametrize(
    ("key", "tiles", "reason"),
    [(b"other", range(1), Reason.NOT_STAGED), (b"cat", range(14), Reason.MISMATCH)],
)
async def test_a_pull_for_what_is_not_staged_fails_and_holds_nothing(tiny, key, tiles, reason):
    async with rig(tiny) as r:
        with pytest.raises(RequestError) as caught:
            await r.pull(key, tiles)
        assert (caught.value.reason, r.encoder.pending_tiles) == (reason, 0)


@pytest.mark.parametrize(("extra", "reason"), [(0, Reason.OVERLOADED), (1, Reason.INVALID_IMAGE)])
async def test_staging_is_bounded_and_says_whether_a_retry_can_help(tiny, extra, reason):
    async with rig(tiny) as r:
        with pytest.raises(RequestError, match="max-staged-bytes") as caught:
            r.staging.hold(staged(b"big", bytes((1 << 20) + extra))).__enter__()
        assert caught.value.reason is reason


async def test_decodes_share_the_budget_in_order_and_an_oversized_one_goes_alone():
    budget, seen = Budget(100), []

    async def decode(size):
        async with budget.spend(size):
            seen.append((size, budget.used))
            await asyncio.sleep(0.001)

    async with asyncio.timeout(60):
        await asyncio.gather(*map(decode, [60, 40, 500, 1]))
    assert (seen, budget.used) == ([(60, 60), (40, 100), (500, 500), (1, 1)], 0)


async def test_a_file_is_held_to_the_size_that_it_was_staged_with(tiny):
    async with rig(tiny) as r:
        image = staged(b"understated", ROCKET)
        image.pixels = 100
        with r.staging.hold(image), pytest.raises(RequestError, match="over the limit of 100;"):
            await r.pull(b"understated", range(1))


async def test_one_tile_is_not_stuck_behind_a_request_of_64_images(tiny):
    async with rig(tiny) as r:
        with ExitStack() as stack:
            names = [bytes([number]) for number in range(64)]
            r.staging._capacity_bytes = 1 << 30
            for name in names:
                stack.enter_context(r.staging.hold(staged(name, ROCKET)))
            large = [r.pull(name, range(13), 13 * name[0]) for name in names]
            await until(lambda: len(r.batcher._queue) == 3 * 13 - 1)
            small = r.pull(b"cat", range(1))
            await until(lambda: len(r.batcher._queue) == 3 * 13)
            r.let_through(2)
            assert (len(await small), r.batcher.encoded_tiles) == (1, 2)
            for pull in large:
                pull.cancel()
