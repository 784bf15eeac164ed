"""Cached tiles of InternVL3-78B's width, from a real encoder through the decoder's checks."""

import asyncio
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import grpc
import torch

from benchmarks.figures import Limited
from benchmarks.staging import staged
from benchmarks.stopping import stopping
from benchmarks.workload import PHOTO, questions
from tests.support.processes import started
from tests.support.real_shapes import write_config
from tilewire.cli.flags import flag, flag_names
from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.model.catalog import describe
from tilewire.serving.fleet import Fleet
from tilewire.serving.heap import keep_freed_memory
from tilewire.serving.rpc import CHANNEL_OPTIONS
from tilewire.settings import TierSettings
from tilewire_decoder.encoders import Encoders
from tilewire_decoder.scheduling.request import Tile
from tilewire_kernels.reference import Kernels

_PULLS = 8


def embedding_stream(rounds: int, scratch: Path) -> Iterator[Limited]:
    keep_freed_memory()  # as a decoder does, and for both streams
    small = {
        "num_hidden_layers": 1,
        "hidden_size": 64,
        "num_attention_heads": 1,
        "intermediate_size": 64,
    }
    folder = write_config(scratch / "78b", "InternVL3-78B", vision=small)
    flags = "--grpc-port=0", "--load-format=dummy", "--dtype=bfloat16", "--device=cpu"
    command = [sys.executable, "-m", "benchmarks.bare_stream"]
    start_bare = partial(subprocess.Popen, command, stdout=subprocess.PIPE, text=True)
    start_encoder = partial(started, "encoder", folder, *flags)
    with (
        stopping(start_bare, subprocess.Popen.kill) as bare,
        stopping(start_encoder, lambda process: process.popen.terminate()) as encoder,
    ):
        addresses = encoder.logged(r"ready on (\S+)")[1], bare.stdout.readline().strip()
        ours, limits = asyncio.run(_rates(rounds, folder, *addresses))
    yield Limited("Embedding stream at 78B width", "GB/s", ours, limits, "bare gRPC", least=0.8)


async def _rates(rounds: int, folder: Path, encoder: str, bare: str) -> tuple[list[float], ...]:
    model = describe(folder)
    rows, width = model.tiling.rows_per_tile, model.language.width
    async with (
        _watched(encoder) as fleet,
        staged(fleet.ready[0].channel, questions(1, PHOTO)[0].image, model.tiling) as pull,
        grpc.aio.insecure_channel(bare, options=CHANNEL_OPTIONS) as channel,
    ):
        info, tile_bytes = fleet.ready[0].info, 2 * rows * width
        encoders = Encoders(fleet, info.fingerprints.vision, width, Kernels(torch.bfloat16))
        tiles = [Tile(index * rows, rows, 0, index, b"") for index in range(pull.tile_count)]
        streams = (
            lambda: encoders.pull(info.replica_id, pull.image_key, tiles, 0, lambda: None),
            lambda: channel.unary_stream("/Bare/Send")(b"%d %d" % (len(tiles), tile_bytes)),
        )
        rates = [[await _rate(s, tile_bytes) for s in streams] for _ in range(rounds + 1)]
    return tuple(map(list, zip(*rates[1:], strict=True)))  # the first fills the encoder's cache


@asynccontextmanager
async def _watched(encoder: str) -> AsyncIterator[Fleet]:
    defaults = {name: flag(name).default for name in flag_names(TierSettings)}
    fleet = Fleet("encoder", [encoder], Fingerprints(), TierSettings(model="", **defaults))
    watch = asyncio.create_task(fleet.watch())
    try:
        async with asyncio.timeout(60):
            while not fleet.ready:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        yield fleet
    finally:
        watch.cancel()


async def _rate(stream: Callable[[], AsyncIterator[object]], tile_bytes: int) -> float:
    start, tiles = time.perf_counter(), 0
    for _ in range(_PULLS):
        async for _tile in stream():
            tiles += 1
    return tiles * tile_bytes / (time.perf_counter() - start) / 1e9
