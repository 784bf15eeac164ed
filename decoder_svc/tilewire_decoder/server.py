"""A rank's process: loads its share of the model. Rank 0 then serves; the others follow."""

import asyncio
import logging
from collections.abc import AsyncIterator
from functools import cache, partial
from typing import TYPE_CHECKING

import torch

from tilewire.errors import Reason, RequestError, StartupError, stopping_the_start
from tilewire.internal.v1 import decoder_pb2, decoder_pb2_grpc
from tilewire.internal.v1.decoder_pb2 import GenerateRequest
from tilewire.internal.v1.replica_pb2 import DecoderState, DescribeResponse
from tilewire.model.description import Description
from tilewire.model.opening import OpenModel, open_model
from tilewire.progress import Progress
from tilewire.serving.fleet import Fleet
from tilewire.serving.heap import keep_freed_memory
from tilewire.serving.status import Context, errors_as_status
from tilewire.serving.worker import ModelThread, Worker
from tilewire.settings import DecoderSettings, RankPlace
from tilewire_decoder import metrics
from tilewire_decoder.call import Call
from tilewire_decoder.cores import patience, shared_cores
from tilewire_decoder.draining import follow_until_drained, relay_drain
from tilewire_decoder.encoders import Encoders
from tilewire_decoder.engine import Engine
from tilewire_decoder.intake import Intake
from tilewire_decoder.meeting import join
from tilewire_decoder.rank import Rank
from tilewire_decoder.runner import Runner
from tilewire_decoder.scheduling.backlog import Bounds, queued_tokens
from tilewire_decoder.scheduling.blocks import BlockPool
from tilewire_decoder.scheduling.buffer import EmbeddingBuffer
from tilewire_decoder.scheduling.scheduler import Scheduler
from tilewire_kernels.choice import UnavailableError, choose_device, choose_kernels
from tilewire_kernels.paging import BLOCK_SIZE
from tilewire_kernels.reference import Kernels

if TYPE_CHECKING:
    from tilewire_decoder.grammars.compiler import Compiler

logger = logging.getLogger(__name__)

_START_SECONDS = 30.0


@cache
def _compiler() -> "Compiler":
    """Imported at first use, so that a machine without llguidance still serves the rest."""
    from tilewire_decoder.grammars.compiler import Compiler

    return Compiler()


class DecoderService(decoder_pb2_grpc.DecoderServiceServicer):
    def __init__(self, worker: Worker, intake: Intake, engine: Engine, encoders: Encoders) -> None:
        self._worker = worker
        self._intake = intake
        self._engine = engine
        self._encoders = encoders

    async def Generate(self, incoming: AsyncIterator[GenerateRequest], context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context, "decoder"):
            try:
                start = (await asyncio.wait_for(anext(incoming), _START_SECONDS)).start
            except TimeoutError:
                message = "the gateway was too busy to send the request; try again or add gateways"
                raise RequestError(Reason.OVERLOADED, message) from None
            except StopAsyncIteration:
                message = "the call brought no Start; run the same version of every tier"
                raise RequestError(Reason.INVALID_REQUEST, message) from None
            async with self._worker.call("Generate"):
                request = self._intake.accept(start)
                logger.debug("the prompt has %d tokens", len(request.tokens))
                call = Call(start, request, context, self._engine, self._encoders)
                await call.run(incoming, _compiler)


def _buffer(description: Description, rank: Rank) -> EmbeddingBuffer:
    # An encoder may send float32, and on a CPU tiles are kept as they come.
    itemsize = 4 if rank.kernels.device.type == "cpu" else rank.kernels.dtype.itemsize
    row_bytes, capacity_bytes = description.language.width * itemsize, rank.capacity.buffer_bytes
    if capacity_bytes < (tile_bytes := description.tiling.rows_per_tile * row_bytes):
        raise StartupError(
            f"--embedding-buffer-bytes is {capacity_bytes}, less than one tile; "
            f"raise it to {tile_bytes} or more"
        )
    return EmbeddingBuffer(capacity_bytes // row_bytes)


def _kernels(settings: DecoderSettings, place: RankPlace) -> Kernels:
    ids = settings.device_ids
    if ids is not None and place.local_rank >= len(ids):
        raise StartupError(f"--device-ids names {len(ids)} GPUs; name one for each rank here")
    return choose_kernels(
        settings.dtype,
        choose_device(settings.device, ids[place.local_rank] if ids else place.local_rank),
        settings.attention_backend,
        settings.disable_kernel,
        settings.quantization,
    )


async def _load(
    model: OpenModel,
    settings: DecoderSettings,
    place: RankPlace,
    progress: Progress,
    thread: ModelThread,
) -> Rank:
    language, on_step = model.description.language, progress.begin
    with stopping_the_start(UnavailableError, torch.OutOfMemoryError):
        kernels = await thread.run(_kernels, settings, place)
        group = await join(kernels.device, settings, place, thread)
        return await thread.run(Rank, language, model.checkpoint, settings, kernels, group, on_step)


async def serve(settings: DecoderSettings, place: RankPlace) -> None:
    worker = Worker("decoder", settings)
    if not place.rank:
        await worker.check_ports()
    model = open_model(settings.model, settings.load_format, settings.lora)
    description, language, thread = model.description, model.description.language, worker.thread
    progress = Progress(place.progress)
    rank = await _load(model, settings, place, progress, thread)
    if place.rank:
        return await follow_until_drained(rank, thread)
    keep_freed_memory()
    runner = Runner(rank, shared_cores(settings, rank.kernels.device))
    await thread.run(runner.self_test)

    pool, buffer = BlockPool(rank.blocks, BLOCK_SIZE), _buffer(description, rank)
    capacity, on_cpu = rank.capacity, rank.kernels.device.type == "cpu"
    scheduler = Scheduler(pool, buffer, capacity.step_tokens, capacity.step_sequences, paces=on_cpu)
    metrics.report(scheduler)
    usual_tokens = 1 << 17 if on_cpu else 1 << 20
    bounds = Bounds(settings.max_queued_tokens or usual_tokens, settings.max_queued_requests)
    engine = Engine(scheduler, runner, thread, bounds, patience(settings, rank.kernels.device))
    intake = Intake(
        rank.fingerprints,
        language.vocabulary,
        capacity.max_model_len,
        description.tiling.rows_per_tile,
    )
    fleet = Fleet("encoder", settings.encoder, rank.fingerprints, settings)
    encoders = Encoders(fleet, rank.fingerprints.vision, language.width, rank.kernels)
    service = DecoderService(worker, intake, engine, encoders)

    def describe_replica() -> DescribeResponse:
        state = DecoderState(
            max_model_len=capacity.max_model_len,
            requests=len(scheduler),
            used_blocks=pool.capacity - pool.available,
            blocks=pool.capacity,
            reserved_rows=buffer.reserved_rows,
            preemptions=scheduler.preemptions,
            queued_tokens=queued_tokens(scheduler.prompts),
            encoders=[encoder.id for encoder in fleet.ready],
        )
        return DescribeResponse(fingerprints=rank.fingerprints, decoder=state)

    return await worker.serve(
        decoder_pb2.DESCRIPTOR.services_by_name["DecoderService"].full_name,
        partial(decoder_pb2_grpc.add_DecoderServiceServicer_to_server, service),
        describe_replica,
        engine.run,
        fleet.watch,
        partial(relay_drain, rank.group, place, progress),
    )
