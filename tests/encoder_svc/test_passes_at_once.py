import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tilewire.errors import Reason, RequestError
from tilewire.model.opening import open_model
from tilewire.serving.metrics import REGISTRY
from tilewire_encoder import batcher
from tilewire_encoder.cores import Cores
from tilewire_encoder.runner import Runner
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.native.library import runnable_libraries

TILES = list(np.random.default_rng(0).integers(256, size=(12, 56, 56, 3), dtype=np.uint8))


@pytest.fixture(autouse=True)
def two_threads(set_threads):
    set_threads(2)


@pytest.mark.parametrize(("count", "shares"), [(1, (1, 1)), (2, (1, 1)), (5, (3, 2)), (8, (4, 4))])
def test_two_passes_divide_the_threads_and_the_last_takes_them_back(count, shares):
    cores = Cores(count)

    def threads():
        cores.take_share()
        return torch.get_num_threads()

    with ThreadPoolExecutor(1) as other:
        second = cores.sharing()
        with cores.sharing():
            assert torch.get_num_threads() == count
            other.submit(second.__enter__).result()
            assert (threads(), other.submit(threads).result()) == shares
        assert other.submit(threads).result() == count
        assert torch.get_num_threads() == shares[0]  # one thread's setting is not the other's
        other.submit(second.__exit__, None, None, None).result()


def test_a_pass_that_fails_gives_its_threads_back():
    cores = Cores(4)

    def fail():
        with cores.sharing():
            raise ValueError

    with ThreadPoolExecutor(1) as other:
        assert isinstance(other.submit(fail).exception(), ValueError)
    with cores.sharing():
        assert torch.get_num_threads() == 4


def test_a_pass_spreads_out_between_layers_once_the_other_has_ended(internvl):
    runner = Runner(open_model(str(internvl.original)), choose_kernels("float32"))
    layers, seen, other_pass = runner._tower._layers, [], runner._cores.sharing()

    def watched(layer, *arguments):
        seen.append(torch.get_num_threads())
        if len(seen) == 1:
            other.submit(other_pass.__exit__, None, None, None).result()
        return layer(*arguments)

    layers[:] = [partial(watched, layer) for layer in layers]
    with ThreadPoolExecutor(1) as other:
        other.submit(other_pass.__enter__).result()
        runner.run(TILES[:1])
    assert seen[:2] == [1, 2]


@pytest.mark.skipif(not runnable_libraries(), reason="needs the native kernels")
@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("float32", None), ("bfloat16", None), ("int16", None), ("auto", "int8")],
)
def test_a_tile_has_the_same_embeddings_beside_another_pass(internvl, dtype, quantization):
    kernels = choose_kernels(dtype, torch.device("cpu"), quantization=quantization, for_tower=True)
    runner, together = Runner(open_model(str(internvl.original)), kernels), threading.Barrier(2)

    def encode(tile):
        return bytes(runner.run([tile])[0].data)

    def encode_together(tile):
        together.wait(60)
        return encode(tile)

    alone = list(map(encode, TILES))
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(encode_together, TILES)) == alone


@pytest.mark.anyio
async def test_busy_time_counts_an_overlap_once_and_a_pause_not_at_all(monkeypatch):
    now, passes = 0, asyncio.Queue()
    monkeypatch.setattr(batcher, "time", SimpleNamespace(monotonic=lambda: now))

    async def encode(_tiles):
        passes.put_nowait(may_end := asyncio.Event())
        await may_end.wait()
        return [RequestError(Reason.OVERLOADED, "any outcome will do")]

    async def begin(moment):
        nonlocal now
        now = moment
        queue.submit(0, TILES[0], result := asyncio.Future(), turn=0)
        return await passes.get(), result

    async def end(moment, may_end, result):
        nonlocal now
        now = moment
        may_end.set()
        await result

    busy = partial(REGISTRY.get_sample_value, "tilewire_encoder_busy_seconds_total")
    queue, before = batcher.Batcher(encode, 1), busy()
    loop = asyncio.create_task(queue.run(2))
    async with asyncio.timeout(60):
        long, short = await begin(100), await begin(101)
        await end(105, *short)
        await end(110, *long)
        await end(203, *await begin(200))
    loop.cancel()
    assert busy() - before == pytest.approx(13)
