"""The encoder's process: loads the tower, then serves Stage and Pull."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

import torch

from tilewire.errors import Reason, RequestError, stopping_the_start
from tilewire.internal.v1 import encoder_pb2, encoder_pb2_grpc
from tilewire.internal.v1.encoder_pb2 import PullRequest, StageRequest, StageResponse
from tilewire.internal.v1.replica_pb2 import DescribeResponse, EncoderState
from tilewire.model.opening import OpenModel, open_model
from tilewire.serving.status import Context, errors_as_status
from tilewire.serving.worker import ModelThread, serve_worker
from tilewire.settings import EncoderSettings
from tilewire_encoder.batcher import Batcher, Encoded
from tilewire_encoder.cache import TileCache
from tilewire_encoder.encoder import Encoder
from tilewire_encoder.pixels import Pixels
from tilewire_encoder.runner import Runner
from tilewire_encoder.staging import Staging
from tilewire_kernels.choice import UnavailableError, choose_device, choose_kernels


class EncoderService(encoder_pb2_grpc.EncoderServiceServicer):
    def __init__(self, staging: Staging, encoder: Encoder, vision_fingerprint: str) -> None:
        self._staging = staging
        self._encoder = encoder
        self._fingerprint = vision_fingerprint

    async def Stage(self, request: StageRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context, "encoder"):
            if request.vision_fingerprint != self._fingerprint:
                raise RequestError(
                    Reason.MISMATCH,
                    f"the encoder's fingerprint is {self._fingerprint}, but the request needs "
                    f"{request.vision_fingerprint}; start all tiers from the same checkpoint",
                )
            with self._staging.hold(request):
                await context.write(StageResponse())
                await asyncio.Future()  # until the gateway hangs up or the call's deadline passes

    async def Pull(self, request: PullRequest, context: Context) -> None:  # type: ignore[override]
        wanted = range(request.first_tile, request.first_tile + request.tile_count)
        async with (
            errors_as_status(context, "encoder"),
            aclosing(self._encoder.pull(request.image_key, wanted)) as tiles,
        ):
            async for tile in tiles:
                await context.write(tile)


def _load(model: OpenModel, settings: EncoderSettings) -> Runner:
    with stopping_the_start(UnavailableError, torch.OutOfMemoryError):
        device = choose_device(settings.device, (settings.device_ids or [0])[0])
        kernels = choose_kernels(
            settings.dtype,
            device,
            settings.attention_backend,
            settings.disable_kernel,
            settings.quantization,
        )
        runner = Runner(model, kernels, settings.max_batch_tiles)
    runner.warm_up()
    return runner


async def serve(settings: EncoderSettings) -> None:
    model = open_model(settings.model, settings.load_format, settings.lora)
    thread = ModelThread()
    runner = await thread.run(_load, model, settings)

    async def encode(tiles: Sequence[Pixels]) -> list[Encoded]:
        collect = await thread.run(runner.launch, tiles)
        return await asyncio.to_thread(collect) if runner.on_gpu else collect()

    if (cache_bytes := settings.encoder_cache_bytes) is None:
        cache_bytes = 2 << 30 if runner.on_gpu else 256 << 20
    staging, cache = Staging(settings.max_staged_bytes), TileCache(cache_bytes)
    batch_tiles = runner.batch_tiles
    batcher = Batcher(encode, batch_tiles)
    encoder = Encoder(
        model.description.tiling, staging, cache, batcher, batch_tiles, settings.max_decoding_bytes
    )
    service = EncoderService(staging, encoder, runner.fingerprints.vision)

    def describe_replica() -> DescribeResponse:
        state = EncoderState(
            staged_bytes=staging.used_bytes,
            pending_tiles=encoder.pending_tiles,
            cached_bytes=cache.used_bytes,
            encoded_tiles=batcher.encoded_tiles,
        )
        return DescribeResponse(fingerprints=runner.fingerprints, encoder=state)

    await serve_worker(
        settings,
        encoder_pb2.DESCRIPTOR.services_by_name["EncoderService"].full_name,
        partial(encoder_pb2_grpc.add_EncoderServiceServicer_to_server, service),
        describe_replica,
        partial(batcher.run, 2 if runner.on_gpu else 1),
    )
