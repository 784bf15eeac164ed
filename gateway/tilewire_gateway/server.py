"""The gateway's process: opens both doors, and reports healthy while a request could be served."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from tilewire.errors import RequestError
from tilewire.model.catalog import describe
from tilewire.model.files import locate
from tilewire.serving.replicas import watch_replicas
from tilewire.serving.rpc import grpc_server, host_and_port
from tilewire.settings import GatewaySettings
from tilewire.v1 import inference_pb2, inference_pb2_grpc
from tilewire_gateway.gateway import Gateway
from tilewire_gateway.grpc_door import InferenceService
from tilewire_gateway.http_door import http_server
from tilewire_gateway.media import Media
from tilewire_gateway.prompt import PromptBuilder
from tilewire_gateway.routing import Router

logger = logging.getLogger(__name__)

_HEALTH_SECONDS, _REPORT_SECONDS = 0.1, 10


async def serve(settings: GatewaySettings, on_ready: Callable[[str, str], None]) -> None:
    """Calls `on_ready` once, with the HTTP and the gRPC address."""
    folder = locate(settings.model, weights=False)
    description = describe(folder)
    prompts = PromptBuilder(
        folder,
        description,
        dummy=settings.load_format == "dummy",
        max_image_pixels=settings.max_image_pixels,
        max_decoded_bytes=settings.max_decoded_bytes,
    )
    async with (
        watch_replicas(settings.encoder, "encoder", description.fingerprint) as encoders,
        watch_replicas(settings.decoder, "decoder", description.fingerprint) as decoders,
        aclosing(Media(settings)) as media,
    ):
        router = Router(encoders, decoders)
        gateway = Gateway(settings, description, prompts, router, media)
        add_service = partial(
            inference_pb2_grpc.add_InferenceServiceServicer_to_server, InferenceService(gateway)
        )
        name = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
        address = partial(host_and_port, settings.host)
        most = settings.max_request_bytes
        async with (
            http_server(gateway, settings.host, settings.port, most) as http_port,
            grpc_server(address(settings.grpc_port), add_service, [name], most) as (
                port,
                set_serving,
            ),
        ):
            while problem := await _problem_after(router, _REPORT_SECONDS):
                logger.info("waiting, with HTTP at %s: %s", address(http_port), problem)
            await set_serving(True)
            logger.info("ready: HTTP on http://%s, gRPC on %s", address(http_port), address(port))
            on_ready(address(http_port), address(port))
            while True:
                await asyncio.sleep(_HEALTH_SECONDS)
                await set_serving(router.problem() is None)


async def _problem_after(router: Router, seconds: float) -> RequestError | None:
    """Returns early, with None, once a request could be served."""
    deadline = time.monotonic() + seconds
    while (problem := router.problem()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_HEALTH_SECONDS)
    return problem
