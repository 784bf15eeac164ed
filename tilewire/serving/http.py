"""HTTP as every tier sets it up, and the private port for metrics and probes."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import generate_latest

from tilewire.errors import StartupError
from tilewire.serving.connections import accept, close_if_crowded, note_request
from tilewire.serving.metrics import REGISTRY
from tilewire.serving.rpc import host_and_port
from tilewire.serving.tls import Identity
from tilewire.settings import TierSettings

logger = logging.getLogger(__name__)

_BACKLOG = 2048  # a burst of clients must get refusals, not dropped connections


@asynccontextmanager
async def http_server(
    app: web.Application,
    host: str,
    port: int,
    flag: str,
    identity: Identity | None = None,
    *,
    for_probes: bool = False,
) -> AsyncIterator[int]:
    """Serves within the block, and yields the port."""
    try:
        listeners = await _listeners(host, port)
    except OSError as error:
        raise StartupError(
            f"cannot listen on {host_and_port(host, port)} for HTTP ({error.strerror}); "
            f"choose another {flag} or --host"
        ) from error
    app.middlewares.append(note_request)
    app.on_response_prepare.append(close_if_crowded)
    # Cancelling the handler when its client leaves is what stops the work in the other tiers.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    assert runner.server is not None
    context = identity.context if identity else None
    accepting = [
        asyncio.create_task(accept(each, runner.server, context, for_probes)) for each in listeners
    ]
    try:
        yield listeners[0].getsockname()[1]
    finally:
        for task in accepting:
            task.cancel()
        await asyncio.wait(accepting)
        for each in listeners:
            each.close()
        await runner.cleanup()


async def _listeners(host: str, port: int) -> list[socket.socket]:
    if host == "::" and socket.has_dualstack_ipv6():  # with IPv4, as gRPC listens
        listeners = [
            socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
        ]
    else:  # one for each of the host's addresses
        bind = asyncio.get_running_loop().create_server
        async with await bind(asyncio.Protocol, host, port, start_serving=False) as bound:
            listeners = [each.dup() for each in bound.sockets]
    for each in listeners:
        each.setblocking(False)
        each.listen(_BACKLOG)
    return listeners


async def own_metrics() -> bytes:
    return generate_latest(REGISTRY)


def metrics_response(text: bytes) -> web.Response:
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})


@asynccontextmanager
async def probe_server(
    settings: TierSettings,
    problem: Callable[[], object],
    metrics: Callable[[], Awaitable[bytes]] = own_metrics,
    image_problem: Callable[[], object] = lambda: None,
) -> AsyncIterator[None]:
    """Without TLS or keys, which a kubelet's probes cannot present."""
    if settings.metrics_port is None:
        yield
        return

    async def scrape(_request: web.Request) -> web.Response:
        return metrics_response(await metrics())

    async def health(request: web.Request) -> web.Response:
        found = problem() or (request.path.endswith("images") and image_problem())
        return web.Response(status=503 if found else 200, text=f"{found or 'ok'}\n")

    async def live(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", scrape), web.get("/live", live)])
    app.add_routes(web.get(path, health) for path in ("/health", "/health/images"))
    async with http_server(
        app, settings.host, settings.metrics_port, "--metrics-port", for_probes=True
    ) as port:
        logger.info("metrics on http://%s/metrics", host_and_port(settings.host, port))
        yield
