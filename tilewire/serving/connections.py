"""Keeps HTTP connections within the limit on open files, where asyncio's own server would choke.

A new file gets the lowest free number, so a connection's number says how full the process is.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

from aiohttp import web
from aiohttp.typedefs import Handler

from tilewire.errors import Reason, RequestError
from tilewire.serving.rpc import file_limit

# Shares of the limit. The rest is for the files and sockets that requests need.
_KEPT_ALIVE, _SERVED, _ACCEPTED = 1 / 2, 3 / 4, 7 / 8
_PAUSE_SECONDS, _SILENT_SECONDS = 0.05, 5

_Factory = Callable[[], asyncio.Protocol]
_have_asked: WeakSet[asyncio.BaseTransport] = WeakSet()


def _is_past(share: float, request: web.Request) -> bool:
    connection = request.get_extra_info("socket")
    return connection is not None and connection.fileno() >= share * file_limit()


async def close_if_crowded(request: web.Request, response: web.StreamResponse) -> None:
    """Or idle connections could shut out all new ones."""
    if _is_past(_KEPT_ALIVE, request):
        close_after(response)


def close_after(response: web.StreamResponse) -> None:
    response.force_close()
    response.headers["Connection"] = "close"


def refuse_if_crowded(request: web.Request) -> None:
    if _is_past(_SERVED, request):
        raise RequestError(
            Reason.OVERLOADED,
            f"the gateway's connections are near its limit of {file_limit():,} open files; "
            "try again or raise `ulimit -Hn`",
        )


@web.middleware
async def note_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.transport:
        _have_asked.add(request.transport)
    return await handler(request)


async def accept(
    listener: socket.socket, protocol: _Factory, context: ssl.SSLContext | None, for_probes: bool
) -> None:
    """Connections that find no room wait in the listener's backlog."""
    async with asyncio.TaskGroup() as greetings:
        while True:
            with suppress(OSError):
                os.close(next_file := os.dup(listener.fileno()))
                if for_probes or next_file < _ACCEPTED * file_limit():
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                    greetings.create_task(_greet(connection, protocol, context))
                    continue
            await asyncio.sleep(_PAUSE_SECONDS)


async def _greet(
    connection: socket.socket, protocol: _Factory, context: ssl.SSLContext | None
) -> None:
    is_crowded = connection.fileno() >= _KEPT_ALIVE * file_limit()
    connect = asyncio.get_running_loop().connect_accepted_socket
    with suppress(OSError):  # a handshake that fails, or is late
        async with asyncio.timeout(_SILENT_SECONDS if is_crowded else None):
            transport, _ = await connect(protocol, connection, ssl=context)
        if is_crowded:
            await asyncio.sleep(_SILENT_SECONDS)
            if transport not in _have_asked:
                transport.abort()
