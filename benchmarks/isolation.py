"""One stream's inter-token gaps beside others' images, with a core each for encoder and decoder."""

import asyncio
import os
import time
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
_QUIET_SECONDS = 20  # about what the photo takes on one core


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

        loads = (
            lambda: asyncio.sleep(_QUIET_SECONDS),
            encoding,
            lambda: engine.answers(questions(1, PHOTO, 1)),
        )
        found = [[asyncio.run(_gaps_ms(engine, load)) for load in loads] for _ in range(rounds)]
    quiet, encoded, prefilled = (
        [float(np.percentile(gaps, 99)) for gaps in own] for own in zip(*found, strict=True)
    )
    yield Limited("Inter-token p99 beside encoding", "ms", encoded, quiet, "quiet", most=1.5)
    yield Limited("The same with their prefill", "ms", prefilled, quiet, "quiet")
    # Stalls for a prefill may be rarer than one gap in a hundred.
    longest = [max(gaps) for *_, gaps in found]
    yield Limited("The longest gap with their prefill", "ms", longest, quiet, "quiet p99")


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


async def _gaps_ms(engine: Engine, load: Callable[[], Awaitable[object]]) -> list[float]:
    """Of one answer after another, from the load's start to its end."""

    async def end_of_load() -> float:
        await load()
        return time.perf_counter()

    traces = []
    async with asyncio.TaskGroup() as group:
        end = group.create_task(end_of_load())
        while not end.done():
            traces += await engine.answers(questions(1, None, _TOKENS))
    gaps = (pair for trace in traces for pair in zip(trace.pieces[:-1], trace.gaps, strict=True))
    return [1e3 * gap for start, gap in gaps if start < end.result()]
