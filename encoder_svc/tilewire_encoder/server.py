"""The encoder's process: loads the tower, then serves Stage and Pull."""

import asyncio
import math
from collections.abc import Sequence
from functools import partial

import torch

from tilewire.errors import ReplicaLostError, stopping_the_start
from tilewire.internal.v1.replica_pb2 import DescribeResponse, EncoderState
from tilewire.model.opening import OpenModel, open_model
from tilewire.serving.heap import keep_freed_memory
from tilewire.serving.worker import HEALTH_SECONDS, ModelThread, Stopwatch, Worker
from tilewire.settings import EncoderSettings
from tilewire_encoder import metrics
from tilewire_encoder.batcher import Batcher, Encoded
from tilewire_encoder.cache import TileCache
from tilewire_encoder.cutting import Cutter
from tilewire_encoder.encoder import Encoder
from tilewire_encoder.pixels import Pixels
from tilewire_encoder.runner import Runner
from tilewire_encoder.service import EncoderService
from tilewire_encoder.staging import Staging
from tilewire_kernels.choice import UnavailableError, choose_device, choose_kernels


def _load(model: OpenModel, settings: EncoderSettings) -> Runner:
    with stopping_the_start(UnavailableError, torch.OutOfMemoryError):
        device = choose_device(settings.device, (settings.device_ids or [0])[0])
        kernels = choose_kernels(
            settings.dtype,
            device,
            settings.attention_backend,
            settings.disable_kernel,
            settings.quantization,
            for_tower=True,
        )
        runner = Runner(model, kernels, settings.max_batch_tiles)
    keep_freed_memory()
    runner.warm_up()
    return runner


async def _end_when_stuck(stopwatch: Stopwatch, seconds: float) -> None:
    while stopwatch.longest <= seconds:  # noqa: ASYNC110
        await asyncio.sleep(HEALTH_SECONDS)
    raise ReplicaLostError(
        f"an image or a batch of tiles was not done within {seconds:g} s, so the encoder stops; "
        "if it is only slow, raise --step-timeout or lower --max-batch-tiles"
    )


async def serve(settings: EncoderSettings) -> None:
    worker = Worker("encoder", settings)
    await worker.check_ports()
    thread, stopwatch = worker.thread, worker.stopwatch
    model = open_model(settings.model, settings.load_format, settings.lora)
    runner = await thread.run(_load, model, settings)
    idle_threads = [thread if runner.queues else ModelThread(stopwatch), thread]

    async def encode(tiles: Sequence[Pixels]) -> list[Encoded]:
        own = idle_threads.pop()
        try:
            collect = await own.run(runner.launch, tiles)
            with stopwatch.timing():
                return await asyncio.to_thread(collect) if runner.on_gpu else collect()
        finally:
            idle_threads.append(own)

    if (cache_bytes := settings.encoder_cache_bytes) is None:
        cache_bytes = 2 << 30 if runner.on_gpu else 256 << 20
    max_tiles = settings.max_queued_tiles or (4096 if runner.on_gpu else 512)
    staging, cache = Staging(settings.max_staged_bytes, max_tiles), TileCache(cache_bytes)
    cutter = Cutter(model.description.tiling, settings.max_decoding_bytes, stopwatch)
    batcher = Batcher(encode, runner.batch_tiles)
    encoder = Encoder(cutter, staging, cache, batcher, runner.batch_tiles)
    service = EncoderService(
        worker, staging, cutter, encoder, runner.fingerprints.vision, settings.staged_image_timeout
    )
    metrics.QUEUED_TILES.set_function(lambda: encoder.pending_tiles)
    metrics.STAGED_TILES.set_function(lambda: float(staging.tiles))
    metrics.STAGED_BYTES.set_function(lambda: staging.used_bytes)
    metrics.CACHE_BYTES.set_function(lambda: cache.used_bytes)

    def describe_replica() -> DescribeResponse:
        state = EncoderState(
            staged_bytes=staging.used_bytes,
            pending_tiles=encoder.pending_tiles,
            cached_bytes=cache.used_bytes,
            encoded_tiles=batcher.encoded_tiles,
            staged_tiles=math.ceil(staging.tiles),
            max_queued_tiles=max_tiles,
        )
        return DescribeResponse(fingerprints=runner.fingerprints, encoder=state)

    await worker.serve(
        service.NAME,
        service.add_to,
        describe_replica,
        partial(batcher.run, runner.batches_at_once),
        partial(_end_when_stuck, stopwatch, settings.step_timeout),
    )
