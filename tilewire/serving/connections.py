"""Keeps HTTP connections within the limit on open files, where asyncio's own server would choke.

A new file gets the lowest free number, so a connection's number says how full the process is.
"""

import asyncio
import os
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from tilewire.errors import Reason, RequestError

# Shares of the limit. The rest is for the files and sockets that requests need.
_KEPT_ALIVE, _SERVED, _ACCEPTED = 1 / 2, 3 / 4, 7 / 8
_PAUSE_SECONDS = 0.05


def _file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _is_past(share: float, request: web.Request) -> bool:
    connection = request.get_extra_info("socket")
    return connection is not None and connection.fileno() >= share * _file_limit()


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
            f"the gateway's connections are near its limit of {_file_limit():,} open files; "
            "try again or raise `ulimit -Hn`",
        )


async def accept(
    listener: socket.socket,
    protocol: Callable[[], asyncio.Protocol],
    context: ssl.SSLContext | None,
) -> None:
    """Connections that find no room wait in the listener's backlog."""
    loop = asyncio.get_running_loop()

    async def greet(connection: socket.socket) -> None:
        with suppress(OSError):  # a failed handshake
            await loop.connect_accepted_socket(protocol, connection, ssl=context)

    async with asyncio.TaskGroup() as greetings:
        while True:
            with suppress(OSError):
                os.close(next_file := os.dup(listener.fileno()))
                if next_file < _ACCEPTED * _file_limit():
                    connection, _ = await loop.sock_accept(listener)
                    greetings.create_task(greet(connection))
                    continue
            await asyncio.sleep(_PAUSE_SECONDS)
