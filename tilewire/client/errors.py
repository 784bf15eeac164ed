"""The one exception that the client raises, and how a gRPC status becomes it."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from google.rpc import error_details_pb2
from grpc import StatusCode
from grpc_status import rpc_status


class Error(Exception):
    """A failed call. `reason` is a string, since a newer server may have reasons of its own."""

    def __init__(self, code: StatusCode, reason: str, message: str) -> None:
        super().__init__(code, reason, message)  # all three, so that it can be pickled
        self.code = code
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def invalid(message: str, reason: str = "INVALID_REQUEST") -> Error:
    return Error(StatusCode.INVALID_ARGUMENT, reason, message)


def detached(error: Error) -> Error:
    """A copy to keep, without the traceback that holds the request's images in memory."""
    return Error(error.code, error.reason, error.message)


_UNREACHED = "UNAVAILABLE", "did not answer ({}); check that it runs and that this is its gRPC port"
# For statuses that gRPC itself or a proxy made. Our own overload always comes with its reason.
_BARE = {
    StatusCode.UNAVAILABLE: _UNREACHED,
    StatusCode.CANCELLED: _UNREACHED,
    StatusCode.DEADLINE_EXCEEDED: ("TIMEOUT", "did not finish in time ({}); raise the timeout"),
    StatusCode.RESOURCE_EXHAUSTED: (
        "REQUEST_TOO_LARGE",
        "refused the request as too large ({}); send fewer or smaller images",
    ),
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
        code = error.code()
        try:
            rich = rpc_status.from_call(error)  # type: ignore[arg-type]
        except ValueError:  # a proxy rewrote the status but not its details
            rich = None
        info = error_details_pb2.ErrorInfo()
        if rich and any(detail.Unpack(info) for detail in rich.details):
            raise Error(code, info.reason, rich.message) from None
        reason, what = _BARE.get(code, (code.name, "failed ({})"))
        message = f"the server at {address} {what.format(error.details())}"
        raise Error(code, reason, message) from None
