"""The gateway's process: opens both doors, and reports healthy while a request could be served."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path

from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.model.catalog import describe
from tilewire.model.checkpoint import Checkpoint
from tilewire.model.description import Description
from tilewire.model.files import locate
from tilewire.serving.http import http_server, probe_server
from tilewire.serving.lifetime import settle_heap
from tilewire.serving.rpc import SetServing, grpc_server, host_and_port
from tilewire.serving.tls import Identity, is_loopback
from tilewire.settings import GatewaySettings
from tilewire.v1 import inference_pb2, inference_pb2_grpc
from tilewire_gateway import metrics
from tilewire_gateway.entrance import Entrance
from tilewire_gateway.gateway import Gateway
from tilewire_gateway.grpc_door import InferenceService
from tilewire_gateway.http_door import http_door
from tilewire_gateway.media import Media
from tilewire_gateway.prompt import PromptBuilder
from tilewire_gateway.routing import TICK_SECONDS, Router

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 10


def _known_fingerprints(settings: GatewaySettings, description: Description) -> Fingerprints:
    """A gateway needs no weights. If its MODEL has them, they say which replicas are right."""
    if settings.load_format == "dummy":
        return Checkpoint(description, None, settings.lora).fingerprints()
    if any((folder := Path(settings.model).expanduser()).glob("model*.safetensors")):
        return Checkpoint(description, folder, settings.lora).fingerprints()
    return Fingerprints(description=description.fingerprint)


async def serve(settings: GatewaySettings, on_ready: Callable[[str, str], None]) -> None:
    """Calls `on_ready` once, with the HTTP and the gRPC address."""
    identity = Identity.load("ssl", settings.ssl_certfile, settings.ssl_keyfile)
    folder = locate(settings.model, weights=False)
    description = describe(folder)
    router = Router(settings, _known_fingerprints(settings, description))
    entrance = Entrance(settings, router)
    if not (entrance.keys or is_loopback(settings.host)):
        logger.warning(
            "anybody who reaches %s can use this server; set --api-key-file or TILEWIRE_API_KEY",
            settings.host,
        )
    prompts = PromptBuilder(
        folder,
        description,
        dummy=settings.load_format == "dummy",
        max_image_pixels=settings.max_image_pixels,
        max_decoded_bytes=settings.max_decoded_bytes,
    )
    address, most = partial(host_and_port, settings.host), settings.max_request_bytes
    name = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
    fleets = router.encoders, router.decoders
    async with aclosing(Media(settings)) as media:
        gateway = Gateway(settings, description, prompts, router, media)
        service, app = InferenceService(gateway, entrance), http_door(gateway, entrance, most)
        add = partial(inference_pb2_grpc.add_InferenceServiceServicer_to_server, service)
        settle_heap()
        async with (
            probe_server(
                settings,
                entrance.problem,
                partial(metrics.scrape, fleets),
                partial(router.problem, True),
            ),
            http_server(app, settings.host, settings.port, "--port", identity) as http_port,
            grpc_server(address(settings.grpc_port), add, [name], identity, most) as grpc,
        ):
            http, rpc, scheme = (
                address(http_port),
                address(grpc[0]),
                "https" if identity else "http",
            )

            def announce() -> None:
                logger.info("ready: HTTP on %s://%s, gRPC on %s", scheme, http, rpc)
                if settings.encoder and router.problem(has_images=True):
                    logger.info("no encoder is ready yet, so only text is answered at once")
                on_ready(http, rpc)

            await entrance.calls.serve_until_stopped(
                settings.drain_timeout,
                *(fleet.watch() for fleet in fleets),
                _report_health(router, entrance, grpc[1], http, announce),
            )


async def _report_health(
    router: Router,
    entrance: Entrance,
    set_serving: SetServing,
    http: str,
    announce: Callable[[], None],
) -> None:
    serving, was_ready, next_report = False, False, time.monotonic() + _REPORT_SECONDS
    while True:
        router.tick()
        problem = entrance.problem()
        if serving != (serving := problem is None):
            await set_serving(serving)
        if serving and not was_ready:
            was_ready = True
            announce()
        if not was_ready and time.monotonic() > next_report:
            next_report += _REPORT_SECONDS
            logger.info("waiting, with HTTP at %s: %s", http, problem)
        await asyncio.sleep(TICK_SECONDS)
