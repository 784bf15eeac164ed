"""How both clients reach a server: the channel, and what every call carries."""

import os
import re
import ssl
from numbers import Real
from pathlib import Path
from typing import Any

import grpc

from tilewire.client.errors import invalid
from tilewire.errors import quoted
from tilewire.serving.rpc import CHANNEL_OPTIONS

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 1860.0  # just past the server's own, whose message says more
KEY_VARIABLE = "TILEWIRE_API_KEY"
_MAX_TIMEOUT = 365 * 86400  # gRPC takes a far larger one as already passed

# Many long answers with logprobs can be larger than any request.
_OPTIONS = [*(dict(CHANNEL_OPTIONS) | {"grpc.max_receive_message_length": -1}).items()]

Tls = bool | str | os.PathLike[str]  # off, the system's roots, or a CA file


class Connection:
    def __init__(self, address: str, timeout: float, api_key: str | None, tls: Tls) -> None:
        if address.lower().startswith(("http://", "https://")):
            raise invalid(
                f"{quoted(address)} is a URL; give the server's gRPC address, "
                f"such as {DEFAULT_ADDRESS}"
            )
        self.address = address
        self._process: int | None = None  # that of the first call
        self._timeout = timeout
        self._metadata = _authorization(api_key)
        self._credentials = grpc.ssl_channel_credentials(_roots(tls)) if tls else None

    def channel(self) -> grpc.Channel:
        if self._credentials:
            return grpc.secure_channel(self.address, self._credentials, _OPTIONS)
        return grpc.insecure_channel(self.address, _OPTIONS)

    def async_channel(self) -> grpc.aio.Channel:
        if self._credentials:
            return grpc.aio.secure_channel(self.address, self._credentials, _OPTIONS)
        return grpc.aio.insecure_channel(self.address, _OPTIONS)

    def call_arguments(self, timeout: float | None) -> dict[str, Any]:
        """The keywords of every call on a stub: its deadline, and any metadata."""
        self._process = self._process or os.getpid()
        if os.getpid() != self._process:  # the call could hang past its deadline, or crash
            raise invalid(
                "this client was used before a fork, which gRPC does not survive; make one in "
                'each process, and start those with multiprocessing\'s "spawn"'
            )
        seconds = self._timeout if timeout is None else timeout
        if not (isinstance(seconds, float | Real) and seconds > 0):
            raise invalid(f"timeout is {quoted(seconds)}; it must be a number of seconds above 0")
        return {"timeout": float(min(seconds, _MAX_TIMEOUT)), "metadata": self._metadata}


def _authorization(key: str | None) -> tuple[tuple[str, str], ...]:
    if key is None:  # a server's variable may list several
        key = next(iter(os.environ.get(KEY_VARIABLE, "").split()), "")
    # Checked here, since gRPC's own complaint would show the key.
    if not (isinstance(key, str) and re.fullmatch(r"[ -~]*", key := key.strip())):
        raise invalid(
            f"the API key is not one line of printable ASCII; correct it or {KEY_VARIABLE}"
        )
    return (("authorization", f"Bearer {key}"),) if key else ()


def _roots(tls: Tls) -> bytes | None:
    """None leaves the roots that gRPC ships, for a system that keeps no file of its own."""
    path = ssl.get_default_verify_paths().cafile if isinstance(tls, bool) else tls
    if path is None:
        return None
    try:
        ssl.create_default_context(cafile=path)  # gRPC would fail only later, and name no file
        return Path(path).read_bytes()
    except OSError as error:
        raise invalid(
            f"cannot read certificates from {str(path)!r} ({error.strerror}); "
            "name a CA file in PEM form",
            "UNREADABLE_FILE",
        ) from error
