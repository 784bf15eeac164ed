"""`tilewire.local`: a server that lives as long as a `with` block."""

import json
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO
from weakref import WeakSet

from grpc import StatusCode

from tilewire.cli.children import how_it_ended
from tilewire.cli.flags import command_line
from tilewire.client.blocking import Client
from tilewire.client.connection import KEY_VARIABLE
from tilewire.client.errors import Error
from tilewire.progress import START_SECONDS

_PRIVATE = {"host": "127.0.0.1", "port": 0, "grpc_port": 0, "disable_log_requests": True}
_STOP_SECONDS, _DRAIN_SECONDS = 30, 5
_LINES_KEPT = 20

_lifelines: WeakSet[IO[str]] = WeakSet()


def _drop_lifelines() -> None:
    """Or a forked worker that outlives a killed Python would keep its servers running."""
    for each in [*_lifelines]:
        each.close()


os.register_at_fork(after_in_child=_drop_lifelines)


@contextmanager
def local(
    model: str | os.PathLike[str], *, start_timeout: float = START_SECONDS, **flags: object
) -> Iterator[Client]:
    """Starts all tiers and gives a client of them. `flags` are those of `tilewire serve`."""
    values = {name: _flag_value(value) for name, value in (_PRIVATE | flags).items()}
    given = values.pop("api_key", None) or ()
    keys = [*map(str, given if isinstance(given, tuple) else [given])]
    try:
        arguments = command_line(values, values)
    except KeyError as error:
        raise _failed(f"has no flag {error}; see `tilewire serve --help`") from None
    command = [sys.executable, "-P", "-m", "tilewire", "serve", "--supervised"]
    # No asyncio here, since a notebook's loop is already running.
    server = subprocess.Popen(
        [*command, "--report-addresses", *arguments, "--", model],
        stdin=subprocess.PIPE,  # closes however this process ends, and the server follows
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        # Anyone on the machine can read a command line.
        env=os.environ | {KEY_VARIABLE: " ".join(keys)} if keys else None,
        start_new_session=True,  # interrupting a call must not stop the server
    )
    assert server.stdin and server.stdout  # noqa: PT018
    _lifelines.add(server.stdin)
    last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
    relay = threading.Thread(target=_relay, args=(server.stderr, last_lines), daemon=True)
    relay.start()
    try:
        with selectors.DefaultSelector() as selector:
            selector.register(server.stdout, selectors.EVENT_READ)
            if not selector.select(start_timeout):
                raise _failed(f"was not ready after {start_timeout:g} s; raise start_timeout")
        if not (line := server.stdout.readline()):
            relay.join(_DRAIN_SECONDS)
            ending = how_it_ended(_stop(server))
            raise _failed(f"{ending} before it was ready:\n{''.join(last_lines).rstrip()}")
        with Client(json.loads(line)["grpc"], api_key=keys[0] if keys else None) as client:
            yield client
    finally:
        with server.stdin, server.stdout:
            _stop(server)
        relay.join(_DRAIN_SECONDS)


def _flag_value(value: object) -> object:
    value = _plain(value)
    if isinstance(value, dict):
        return json.dumps({name: _plain(each) for name, each in value.items()})
    return tuple(value) if isinstance(value, list) else value


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers and arrays


def _relay(log: IO[str], last_lines: deque[str]) -> None:
    """Through sys.stderr, which is what a notebook shows."""
    with log:
        for line in log:
            last_lines.append(line)
            # If this stopped reading, the tiers would block on their next log line.
            with suppress(OSError, ValueError):
                print(line, end="", file=sys.stderr, flush=True)


def _stop(server: subprocess.Popen[str]) -> int:
    server.send_signal(signal.SIGINT)  # SIGTERM would wait for the requests that still run
    with suppress(subprocess.TimeoutExpired):
        server.wait(_STOP_SECONDS)
    server.kill()
    return server.wait()


def _failed(what: str) -> Error:
    return Error(StatusCode.FAILED_PRECONDITION, "START_FAILED", f"the server {what}")
