"""The one exception that the client raises, and how a gRPC status becomes it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from grpc import StatusCode

from tilewire.serving.status import REASON_TRAILER


class Error(Exception):
    """A failed call. `reason` is a string, since a newer server may have reasons of its own."""

    def __init__(
        self, code: StatusCode, reason: str, message: str, retry_after: float | None = None
    ) -> None:
        super().__init__(code, reason, message)  # those it needs, so that it can be pickled
        self.code = code
        self.reason = reason
        self.message = message
        self.retry_after = retry_after  # seconds, if the server says when to try again

    def __str__(self) -> str:
        return self.message


def invalid(message: str, reason: str = "INVALID_REQUEST") -> Error:
    return Error(StatusCode.INVALID_ARGUMENT, reason, message)


def stream_left() -> Error:
    message = "the stream was cancelled; read it inside its `with` block"
    return Error(StatusCode.CANCELLED, "CANCELLED", message)


def stream_interrupted() -> Error:
    message = "the stream was cancelled when a read of it was interrupted; ask again"
    return Error(StatusCode.CANCELLED, "CANCELLED", message)


def cancelled() -> Error:
    message = "the call was cancelled, as its client or its stream was closed; close it later"
    return Error(StatusCode.CANCELLED, "CANCELLED", message)


def detached(error: Error) -> Error:
    """A copy to keep, without the traceback that holds the request's images in memory."""
    return Error(error.code, error.reason, error.message, error.retry_after)


_UNREACHED = (
    "UNAVAILABLE",
    "did not answer ({}); check that it runs, its gRPC port, and whether it uses TLS",
)
# For statuses that gRPC itself or a proxy made. Our own overload always comes with its reason.
_BARE = {
    StatusCode.UNAVAILABLE: _UNREACHED,
    StatusCode.CANCELLED: _UNREACHED,
    StatusCode.DEADLINE_EXCEEDED: ("TIMEOUT", "did not finish in time ({}); raise the timeout"),
    StatusCode.RESOURCE_EXHAUSTED: (
        "REQUEST_TOO_LARGE",
        "refused the request as too large ({}); send fewer or smaller images",
    ),
    StatusCode.UNAUTHENTICATED: ("UNAUTHENTICATED", "refused the call ({}); give a valid API key"),
    StatusCode.UNIMPLEMENTED: (
        "UNSUPPORTED",
        "does not know this call ({}); check that it is a Tilewire gateway",
    ),
}


@contextmanager
def client_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, message = error.code(), error.details() or ""
        pairs: Any = error.trailing_metadata() or ()
        trailers = dict(iter(pairs))
        if not (reason := trailers.get(REASON_TRAILER)):
            reason, what = _BARE.get(code, (code.name, "failed ({})"))
            message = f"the server at {address} {what.format(message)}"
        raise Error(code, reason, message, _seconds(trailers.get("retry-after", ""))) from None


def _seconds(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d{1,9}(\.\d+)?", text) else None
