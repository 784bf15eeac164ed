"""The encoder's two calls: Stage and Pull."""

import asyncio
import logging
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.encoder_pb2 import DESCRIPTOR, PullRequest, StageRequest, StageResponse
from tilewire.serving.rpc import DECODED_HEADER
from tilewire.serving.status import Context, errors_as_status
from tilewire.serving.worker import Worker
from tilewire_encoder.cutting import Cutter
from tilewire_encoder.encoder import Encoder
from tilewire_encoder.staging import Staging

logger = logging.getLogger(__name__)


class EncoderService:
    NAME: str = DESCRIPTOR.services_by_name["EncoderService"].full_name

    def __init__(
        self,
        worker: Worker,
        staging: Staging,
        cutter: Cutter,
        encoder: Encoder,
        vision_fingerprint: str,
        staged_seconds: float,
    ) -> None:
        self._worker = worker
        self._staging = staging
        self._cutter = cutter
        self._encoder = encoder
        self._fingerprint = vision_fingerprint
        self._staged_seconds = staged_seconds

    def add_to(self, server: grpc.aio.Server) -> None:
        """Not by the generated function, as tiles are serialized already."""
        handler = grpc.unary_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Stage": handler(self._stage, StageRequest.FromString, StageResponse.SerializeToString),
            "Pull": handler(self._pull, PullRequest.FromString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(self.NAME, methods)])

    async def _stage(self, request: StageRequest, context: Context) -> None:
        async with errors_as_status(context, "encoder"), self._worker.call("Stage"):
            if request.vision_fingerprint != self._fingerprint:
                raise RequestError(
                    Reason.MISMATCH,
                    f"the encoder's fingerprint is {self._fingerprint}, but the request needs "
                    f"{request.vision_fingerprint}; start all tiers from the same checkpoint",
                )
            with self._staging.hold(request, self._encoder.count_uncached(request)):
                if request.suspect:
                    announce = partial(context.write, StageResponse(alone=True))
                    await self._cutter.try_alone(request, announce)
                await context.write(StageResponse())
                # Normally the gateway hangs up long before. If not, it can stage the image again.
                await asyncio.sleep(self._staged_seconds)
                while self._encoder.is_encoding(request):  # noqa: ASYNC110
                    await asyncio.sleep(self._staged_seconds)

    async def _pull(self, request: PullRequest, context: Context) -> None:
        wanted = range(request.first_tile, request.first_tile + request.tile_count)
        say_decoded = partial(context.send_initial_metadata, ((DECODED_HEADER, "1"),))
        pull = self._encoder.pull(request.image_key, wanted, request.tiles_ahead, say_decoded)
        async with (
            errors_as_status(context, "encoder"),
            self._worker.call("Pull", new_work=False),
            aclosing(pull) as tiles,
        ):
            logger.debug("tiles %d to %d are pulled", wanted.start + 1, wanted.stop)
            async for tile in tiles:
                await context.write(tile)
