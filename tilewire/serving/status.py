"""Carries a RequestError across a gRPC call, in a plain trailer and as the rich status."""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from tilewire.errors import PeerLostError, Reason, RequestError
from tilewire.serving import tracing
from tilewire.serving.rpc import standard

logger = logging.getLogger(__name__)

# Streaming handlers write to this rather than yield: a cancelled call abandons a generator
# without closing it, and what it holds would wait for the garbage collector.
Context = grpc.aio.ServicerContext[Any, Any]

# The message travels twice in trailers, once percent-encoded, and peers drop those over 8 KiB.
_MAX_MESSAGE_BYTES = 1500
REASON_TRAILER = "tilewire-reason"
_PARAM_TRAILER = "tilewire-param"

# What gRPC itself reports when a connection breaks or a server stops in mid-call.
_LOST = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
}


def as_request_error(error: Exception, tier: str) -> RequestError:
    """Anything else is a bug: it is logged, and still fails only its own request."""
    if isinstance(error, RequestError):
        return error
    if refusal := as_shortage(error, tier):
        return refusal
    logger.error("a request failed unexpectedly", exc_info=error)
    return RequestError(
        Reason.INTERNAL, f"the {tier} failed with {type(error).__name__}; its log has the details"
    )


def as_shortage(error: Exception, tier: str) -> RequestError | None:
    """An overload, if the error says that the process has met one of the system's limits."""
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        lacking = "open files (ulimit -Hn)"
    elif isinstance(error, BlockingIOError) or str(error) == "can't start new thread":
        lacking = "threads and processes (ulimit -u, or a container's pids limit)"
    else:
        return None
    logger.warning("a request was refused for want of %s", lacking)
    return RequestError(
        Reason.OVERLOADED, f"the {tier} has run out of {lacking}; try again or raise that limit"
    )


def headers_of(context: Context) -> dict[str, str]:
    metadata: Any = context.invocation_metadata() or ()
    return {name: value for name, value in metadata if isinstance(value, str)}


@contextmanager
def _ending_if_the_caller_left() -> Iterator[None]:
    """Which a write finds out. After a plain return, gRPC would log a failure to end the call."""
    try:
        yield
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None


@asynccontextmanager
async def errors_as_status(context: Context, tier: str) -> AsyncIterator[None]:
    """For the serving side of a call."""
    own_id = tracing.adopt(headers_of(context))
    with _ending_if_the_caller_left():
        try:
            yield
        except grpc.aio.InternalError:
            raise
        except Exception as caught:
            error = as_request_error(caught, tier)
            message = str(error).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
            trailers = standard.rich_trailers(error, message) if standard else []
            trailers += [(REASON_TRAILER, error.reason.name), (tracing.ID_HEADER, own_id)]
            if error.param:
                trailers.append((_PARAM_TRAILER, error.param))
            if error.retry_after:
                trailers.append(("retry-after", str(error.retry_after)))
            await context.abort(error.code, message, tuple(trailers))


def error_from(failure: grpc.RpcError, peer: str) -> RequestError:
    metadata: Any = failure.trailing_metadata() or ()
    trailers = dict(iter(metadata))
    if name := trailers.get(REASON_TRAILER):
        reason = Reason.__members__.get(name, Reason.INTERNAL)
        return RequestError(reason, failure.details() or "", trailers.get(_PARAM_TRAILER))
    message = f"the {peer} did not answer ({failure.details()}); try again"
    if failure.code() in _LOST:
        return PeerLostError(message)
    timed_out = failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    return RequestError(Reason.TIMEOUT if timed_out else Reason.INTERNAL, message)
