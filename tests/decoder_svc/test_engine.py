import asyncio

import pytest
import torch

from tests.support.ranks import load_rank
from tests.support.tiny import WIDTH
from tilewire.model.opening import open_model
from tilewire.sampling import Sampling
from tilewire.serving.worker import ModelThread, Stopwatch
from tilewire_decoder.engine import Engine
from tilewire_decoder.runner import Runner
from tilewire_decoder.scheduling.backlog import Bounds
from tilewire_decoder.scheduling.blocks import BlockPool
from tilewire_decoder.scheduling.buffer import EmbeddingBuffer
from tilewire_decoder.scheduling.request import Request, Tile
from tilewire_decoder.scheduling.scheduler import Scheduler
from tilewire_kernels.paging import BLOCK_SIZE

TILES, ROWS = 100, 4


class Deaf:
    """A listener whose request shows all that the test needs."""

    async def announce(self, alone):
        pass

    def __getattr__(self, _name):
        return lambda *_arguments: None


@pytest.mark.anyio
async def test_a_suspects_tiles_do_not_keep_patient_decodes_waiting(tiny):
    """Each comes within the patience, and is prefilled in a step that no decode may share."""
    rank = load_rank(open_model(str(tiny)), max_num_seqs=2)
    pool, buffer = BlockPool(rank.blocks, BLOCK_SIZE), EmbeddingBuffer(TILES * ROWS)
    scheduler, thread = Scheduler(pool, buffer, 64, 2), ModelThread(Stopwatch())
    engine = Engine(scheduler, Runner(rank, None), thread, Bounds(1000, 2), patience=0.2)
    tiles = [Tile(index * ROWS, ROWS, 0, index, bytes([index])) for index in range(TILES)]
    suspect = Request([1] * (TILES * ROWS + 1), Sampling(max_tokens=1), tiles, probation=1)
    talker = Request([2, 3], Sampling(max_tokens=3))

    loop = asyncio.create_task(engine.run())
    with engine.serving(suspect, Deaf(), False), engine.serving(talker, Deaf(), False):
        for index in range(TILES - 1):
            await asyncio.sleep(0.05)
            if talker.has_left and suspect.computed:
                break
            engine.deliver(suspect, index, torch.ones(ROWS, WIDTH))
        assert (talker.generated, bool(suspect.computed)) == (3, True)
    loop.cancel()
