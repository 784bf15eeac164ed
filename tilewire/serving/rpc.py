"""gRPC as every tier sets it up: message sizes, keepalive, health and reflection."""

import logging
import resource
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import grpc

from tilewire.errors import StartupError
from tilewire.serving.tls import TIER_NAME, Identity

try:
    from tilewire.serving import standard
except ModuleNotFoundError:  # a GPU image without a network must still be able to serve
    standard = None  # type: ignore[assignment]

__all__ = [
    "CHANNEL_OPTIONS",
    "DECODED_HEADER",
    "MAX_REQUEST_BYTES",
    "file_limit",
    "grpc_server",
    "host_and_port",
    "standard",
    "tier_channel",
]

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 << 20  # the default of --max-request-bytes
# Past a door's limit by this much, a request still arrives and gets a message that explains.
_MARGIN_BYTES = 1 << 20
# Tiers take whatever any door could accept, so that they need no flag to keep in step with it.
_MAX_MESSAGE_BYTES = (1 << 31) - 1

_OPTIONS: list[tuple[str, int]] = [
    # A frozen or unplugged peer is noticed within half a minute.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [
    *_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.so_reuseport", 0),  # or a second server would share a busy port in silence
    # Calls that the event loop has yet to take up. By default gRPC cancels them from 1,000 on, or
    # after 30 s, which looks like a death to their callers. Our own bounds refuse with a reason.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    ("grpc.server_max_unrequested_time_in_server", 3600),
]
CHANNEL_OPTIONS = [
    *_OPTIONS,
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),  # a proxy set for downloads must not carry the tiers' traffic
]
# A window of some five messages. If a gateway falls behind, the decoder then merges tokens into
# fewer messages, where gRPC's own megabytes would only let every answer lag further.
_TOKEN_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
DECODED_HEADER = "tilewire-decoded"
_STOP_GRACE_SECONDS = 1.0

SetServing = Callable[[bool], Awaitable[None]]


def file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def tier_channel(address: str, tier: str, identity: Identity | None) -> grpc.aio.Channel:
    options = CHANNEL_OPTIONS + (_TOKEN_WINDOW if tier == "decoder" else [])
    if identity is None:
        return grpc.aio.insecure_channel(address, options)
    named = [*options, ("grpc.ssl_target_name_override", TIER_NAME)]
    return grpc.aio.secure_channel(address, identity.for_channel(), named)


@asynccontextmanager
async def grpc_server(
    address: str,
    add_services: Callable[[grpc.aio.Server], None],
    names: list[str],
    identity: Identity | None,
    max_request_bytes: int | None = None,
) -> AsyncIterator[tuple[int, SetServing]]:
    """Serves within the block. Yields the port, and a switch for health, which starts off."""
    most = max_request_bytes + _MARGIN_BYTES if max_request_bytes else _MAX_MESSAGE_BYTES
    bounds = [
        ("grpc.max_receive_message_length", most),
        ("grpc.max_allowed_incoming_connections", file_limit() // 2),  # leaves files for probes
    ]
    server = grpc.aio.server(options=[*_SERVER_OPTIONS, *bounds])
    add_services(server)
    services = standard.StandardServices(server, names) if standard else None
    if not services:
        logger.warning("gRPC health and reflection are off, as their packages are not installed")

    async def set_serving(serving: bool) -> None:
        if services:
            await services.set_serving(serving)

    try:
        if identity:
            port = server.add_secure_port(address, identity.for_server())
        else:
            port = server.add_insecure_port(address)
    except RuntimeError as error:
        remedy = (
            "choose a --grpc-socket of under 100 bytes, in a folder that exists and allows it"
            if address.startswith("unix:")
            else "if it is taken, choose another --grpc-port"
        )
        raise StartupError(f"cannot listen on {address} for gRPC; {remedy}") from error
    await set_serving(False)
    await server.start()
    try:
        yield port, set_serving
    finally:
        await set_serving(False)
        await server.stop(_STOP_GRACE_SECONDS)
