import asyncio

import numpy as np
import pytest
import torch

from tests.support.device import ON_GPU, triton_kernels
from tilewire.errors import Reason, ReplicaLostError
from tilewire.model.opening import open_model
from tilewire_encoder.batcher import Batcher
from tilewire_encoder.runner import Runner
from tilewire_kernels.choice import choose_kernels

pytestmark = pytest.mark.gpu

TILES = list(np.random.default_rng(0).integers(256, size=(5, 56, 56, 3), dtype=np.uint8))


@pytest.fixture
def runner(internvl):
    kernels = triton_kernels(torch.float32) if ON_GPU else choose_kernels("float32")
    return Runner(open_model(str(internvl.original)), kernels)


def with_memory_for(runner, tiles):
    tower, sizes = runner._tower, []

    def limited(pixels, after_layer):
        sizes.append(len(pixels))
        if len(pixels) > tiles:
            raise torch.OutOfMemoryError
        return tower(pixels, after_layer)

    runner._tower = limited
    return sizes


def test_a_batch_that_runs_out_of_memory_is_split_and_keeps_its_order(runner):
    whole, sizes = runner.run(TILES), with_memory_for(runner, 2)
    found, expected = (
        np.stack([np.frombuffer(tile.data, np.float32) for tile in tiles])
        for tiles in (runner.run(TILES), whole)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert sizes == [5, 2, 3, 1, 2]


def test_a_tile_that_fits_nowhere_fails_with_a_reason_to_retry(runner):
    with_memory_for(runner, 0)
    assert [error.reason for error in runner.run(TILES[:2])] == [Reason.OVERLOADED] * 2


@pytest.mark.anyio
async def test_a_lost_device_ends_the_model_loop(runner, monkeypatch):
    async def encode(tiles):
        return runner.run(tiles)

    runner._tower = None
    monkeypatch.setattr(runner._kernels.transfers, "is_lost", lambda: True)
    batcher = Batcher(encode, 1)
    batcher.submit(0, TILES[0], asyncio.Future(), turn=0)
    with pytest.raises(ReplicaLostError):
        await asyncio.wait_for(batcher.run(2), 60)
