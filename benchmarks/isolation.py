"""One stream's inter-token p99 beside others' images, with a core each for encoder and decoder."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import grpc
import numpy as np

from benchmarks.engines import Engine, started, tilewire_command
from benchmarks.figures import Limited
from benchmarks.staging import staged
from benchmarks.workload import MODEL, PHOTO, questions
from tilewire.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from tilewire.model.catalog import describe
from tilewire.model.files import locate
from tilewire.serving.rpc import CHANNEL_OPTIONS

_TOKENS = 300
_LEAD_SECONDS = 0.5  # for the others' work to be under way


def isolation(rounds: int, scratch: Path) -> Iterator[Limited]:
    tiling = describe(locate(MODEL, weights=False)).tiling
    with started("isolation", tilewire_command(), scratch, OMP_NUM_THREADS="1") as engine:
        address = _pin(engine)

        async def encoding() -> None:
            async with (
                grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) as channel,
                staged(channel, questions(1, PHOTO)[0].image, tiling) as pull,
            ):
                async for _tile in EncoderServiceStub(channel).Pull(pull):
                    pass

        loads = lambda: asyncio.sleep(1), encoding, lambda: engine.answers(questions(1, PHOTO, 1))
        found = [[asyncio.run(_p99_ms(engine, load)) for load in loads] for _ in range(rounds)]
    quiet, encoded, prefilled = zip(*found, strict=True)
    yield Limited("Inter-token p99 beside encoding", "ms", encoded, quiet, "quiet", most=1.5)
    yield Limited("The same with their prefill", "ms", prefilled, quiet, "quiet")


def _pin(engine: Engine) -> str:
    """Returns the encoder's address. The gateway and this client may use any core."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    address = ""
    for process in engine.processes():
        words = process.cmdline()
        for tier, core in ("encoder", first), ("decoder", second):
            for thread in process.threads() if tier in words else ():
                os.sched_setaffinity(thread.id, {core})
        if "encoder" in words:
            address = next(w for w in words if w.startswith("--grpc-socket=")).split("=", 1)[1]
    return f"unix:{address}"


async def _p99_ms(engine: Engine, load: Callable[[], Awaitable[object]]) -> float:
    async def keep_busy() -> None:
        while True:
            await load()

    async with asyncio.TaskGroup() as group:
        others = group.create_task(keep_busy())
        await asyncio.sleep(_LEAD_SECONDS)
        (trace,) = await engine.answers(questions(1, None, _TOKENS))
        others.cancel()
    await asyncio.sleep(3 * _LEAD_SECONDS)  # a tile that has begun is finished
    return 1e3 * float(np.percentile(trace.gaps, 99))
