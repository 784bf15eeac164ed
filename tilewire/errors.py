"""What can go wrong, in a form that crosses every tier and both doors unchanged."""

import enum
import reprlib

from grpc import StatusCode


class Reason(enum.Enum):
    """The machine-readable cause of a failed request. Names are public; values are not."""

    INVALID_REQUEST = enum.auto()
    INVALID_IMAGE = enum.auto()
    CONTEXT_LENGTH_EXCEEDED = enum.auto()
    UNSUPPORTED = enum.auto()
    MODEL_NOT_FOUND = enum.auto()
    OVERLOADED = enum.auto()
    UNAVAILABLE = enum.auto()
    TIMEOUT = enum.auto()
    NOT_STAGED = enum.auto()
    MISMATCH = enum.auto()
    NON_FINITE = enum.auto()
    INTERNAL = enum.auto()


_CODES = {
    Reason.INVALID_REQUEST: StatusCode.INVALID_ARGUMENT,
    Reason.INVALID_IMAGE: StatusCode.INVALID_ARGUMENT,
    Reason.CONTEXT_LENGTH_EXCEEDED: StatusCode.INVALID_ARGUMENT,
    Reason.UNSUPPORTED: StatusCode.INVALID_ARGUMENT,
    Reason.MODEL_NOT_FOUND: StatusCode.NOT_FOUND,
    Reason.OVERLOADED: StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAVAILABLE: StatusCode.UNAVAILABLE,
    Reason.TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    Reason.NOT_STAGED: StatusCode.NOT_FOUND,
}


class RequestError(Exception):
    """Fails one request. The message says what happened, with the numbers, and what to do."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.code = _CODES.get(reason, StatusCode.INTERNAL)

    def about_image(self, index: int) -> "RequestError":
        return RequestError(self.reason, f"image {index + 1}: {self}")


class StartupError(Exception):
    """Stops a command before it serves: a bad model, flag or port."""


def quoted(value: object) -> str:
    """A client's value, escaped and short enough for a log line or a gRPC trailer."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 80, 1
    return shortener.repr(value)
