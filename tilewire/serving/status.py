"""Carries a RequestError across a gRPC call, in a plain trailer and as the rich status."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from tilewire.errors import Reason, RequestError
from tilewire.serving.rpc import standard

logger = logging.getLogger(__name__)

# Streaming handlers write to this rather than yield: a cancelled call abandons a generator
# without closing it, and what it holds would wait for the garbage collector.
Context = grpc.aio.ServicerContext[Any, Any]

# The message travels twice in trailers, once percent-encoded, and peers drop those over 8 KiB.
_MAX_MESSAGE_BYTES = 1500
REASON_TRAILER = "tilewire-reason"

_REASONS_OF_BARE_CODES = {
    grpc.StatusCode.UNAVAILABLE: Reason.UNAVAILABLE,
    grpc.StatusCode.CANCELLED: Reason.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: Reason.TIMEOUT,
}


def as_request_error(error: Exception, tier: str) -> RequestError:
    """Anything else is a bug: it is logged, and still fails only its own request."""
    if isinstance(error, RequestError):
        return error
    logger.error("a request failed unexpectedly", exc_info=error)
    return RequestError(
        Reason.INTERNAL, f"the {tier} failed with {type(error).__name__}; its log has the details"
    )


@asynccontextmanager
async def errors_as_status(context: Context, tier: str) -> AsyncIterator[None]:
    """For the serving side of a call."""
    try:
        yield
    except Exception as caught:
        error = as_request_error(caught, tier)
        message = str(error).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        rich = standard.rich_trailers(error, message) if standard else []
        await context.abort(error.code, message, ((REASON_TRAILER, error.reason.name), *rich))


@contextmanager
def status_as_errors(peer: str) -> Iterator[None]:
    """For the calling side."""
    try:
        yield
    except grpc.RpcError as error:
        trailers: Any = error.trailing_metadata() or ()
        if reason := dict(iter(trailers)).get(REASON_TRAILER):
            raise RequestError(Reason[reason], error.details() or "") from None
        raise RequestError(
            _REASONS_OF_BARE_CODES.get(error.code(), Reason.INTERNAL),
            f"the {peer} did not answer ({error.details()}); try again",
        ) from None
