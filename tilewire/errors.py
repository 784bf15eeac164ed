"""What can go wrong, in a form that crosses every tier and both doors unchanged."""

import enum
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

from grpc import StatusCode


class Reason(enum.Enum):
    """The machine-readable cause of a failed request. Names are public; values are not."""

    INVALID_REQUEST = enum.auto()
    INVALID_IMAGE = enum.auto()
    FETCH_FAILED = enum.auto()
    REQUEST_TOO_LARGE = enum.auto()
    CONTEXT_LENGTH_EXCEEDED = enum.auto()
    UNSUPPORTED = enum.auto()
    MODEL_NOT_FOUND = enum.auto()
    UNAUTHENTICATED = enum.auto()
    QUARANTINED = enum.auto()
    OVERLOADED = enum.auto()
    UNAVAILABLE = enum.auto()
    TIMEOUT = enum.auto()
    NOT_STAGED = enum.auto()
    MISMATCH = enum.auto()
    NON_FINITE = enum.auto()
    INTERNAL = enum.auto()


_PROBLEMS_SHOWN = 5
_CODES = {
    Reason.INVALID_REQUEST: StatusCode.INVALID_ARGUMENT,
    Reason.INVALID_IMAGE: StatusCode.INVALID_ARGUMENT,
    Reason.FETCH_FAILED: StatusCode.UNAVAILABLE,
    Reason.REQUEST_TOO_LARGE: StatusCode.INVALID_ARGUMENT,
    Reason.CONTEXT_LENGTH_EXCEEDED: StatusCode.INVALID_ARGUMENT,
    Reason.UNSUPPORTED: StatusCode.INVALID_ARGUMENT,
    Reason.MODEL_NOT_FOUND: StatusCode.NOT_FOUND,
    Reason.UNAUTHENTICATED: StatusCode.UNAUTHENTICATED,
    Reason.QUARANTINED: StatusCode.FAILED_PRECONDITION,
    Reason.OVERLOADED: StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAVAILABLE: StatusCode.UNAVAILABLE,
    Reason.TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    Reason.NOT_STAGED: StatusCode.NOT_FOUND,
}


class RequestError(Exception):
    """Fails one request. The message says what happened, with the numbers, and what to do."""

    def __init__(self, reason: Reason, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.param = param  # the request's field at fault
        self.code = _CODES.get(reason, StatusCode.INTERNAL)
        self.retry_after: int | None = None  # seconds; the gateway sets it as the error leaves

    def about_image(self, index: int) -> "RequestError":
        param = "messages" if self.code is StatusCode.INVALID_ARGUMENT else None
        return RequestError(self.reason, f"image {index + 1}: {self}", param)


class PeerLostError(RequestError):
    """A call broke off without a word from the other side, which may have died of it."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.UNAVAILABLE, message)


class StartupError(Exception):
    """Stops a command: a bad model, flag or port, or a process that it needs has ended."""

    def __init__(self, *problems: str) -> None:
        more = len(problems) - _PROBLEMS_SHOWN
        rest = [f"... and {more:,} more, which `tilewire check` lists"] * (more > 0)
        super().__init__("\n".join([*problems[:_PROBLEMS_SHOWN], *rest]))
        self.problems = problems

    @classmethod
    def raise_any(cls, problems: list[str]) -> None:
        if problems:
            raise cls(*problems)


class ReplicaLostError(StartupError):
    """Its device or its group cannot take another step, so the process ends, to be replaced."""


@contextmanager
def stopping_the_start(*kinds: type[Exception]) -> Iterator[None]:
    """For other packages' errors whose message is all that a user needs."""
    try:
        yield
    except kinds as error:
        raise StartupError(str(error)) from error


def non_finite(tier: str, dtype: str) -> RequestError:
    remedy = (
        "they overflowed its range, so start with --dtype bfloat16"
        if dtype == "float16"
        else "run `tilewire check` on the model"
    )
    return RequestError(
        Reason.NON_FINITE, f"the {tier} computed non-finite values in {dtype}; {remedy}"
    )


def quoted(value: object) -> str:
    """A client's value, escaped and short enough for a log line or a gRPC trailer."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 80, 1
    return shortener.repr(value)
