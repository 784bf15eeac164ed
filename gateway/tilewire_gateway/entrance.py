"""What both doors do around a request: its key, its room, its metrics and its line in the log."""

import asyncio
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager

import grpc

from tilewire.errors import Reason, RequestError
from tilewire.serving import tracing
from tilewire.serving.lifetime import OpenCalls
from tilewire.serving.metrics import MISMATCHES
from tilewire.serving.status import as_request_error
from tilewire.settings import GatewaySettings
from tilewire.v1.inference_pb2 import Usage
from tilewire_gateway import metrics
from tilewire_gateway.keys import Keys
from tilewire_gateway.routing import Router

logger = logging.getLogger(__name__)

_LEAST_BYTES = 64 << 10  # what a request or a further call costs beside the request's size
_LOGPROB_BYTES = 256  # as a message, as JSON and on its way out
_LOGPROBS_AT_ONCE = 4096  # so that ordinary answers are never refused midway
_MAX_RETRY_SECONDS = 60


class Entrance:
    def __init__(self, settings: GatewaySettings, router: Router) -> None:
        self.keys = Keys(settings.api_key, settings.api_key_file)
        self.calls = OpenCalls("gateway")
        self.held_bytes, self.max_bytes = 0, settings.max_inflight_bytes
        self.first_token_seconds = 0.0  # a running mean
        self._settings = settings
        self._router = router
        metrics.OPEN_REQUESTS.set_function(lambda: len(self.calls))
        metrics.INFLIGHT_BYTES.set_function(lambda: self.held_bytes)

    def problem(self) -> RequestError | None:
        return self.calls.refusal() if self.calls.draining else self._router.problem()

    @asynccontextmanager
    async def visit(
        self, authorization: str, size: int, batch: "Visit | None" = None
    ) -> AsyncIterator["Visit"]:
        """For one generation of `size` bytes. It refuses before those are read or parsed."""
        visit = Visit(self, batch)
        with tracing.span("request"), self._accounting(visit):
            visit.tenant = self.keys.tenant_of(authorization)
            async with self.calls.open(new_work=not batch):
                if not batch:
                    self._router.check_room(has_images=False)
                try:
                    visit.hold(size)
                    yield visit
                finally:
                    self.held_bytes -= visit.held_bytes

    @asynccontextmanager
    async def batch(
        self, authorization: str, size: int, has_images: bool, further_calls: int
    ) -> AsyncIterator["Visit"]:
        """Around the visits of a batch, whose bytes and answers stay until the last one has ended.

        It is refused whole or not at all, since its own requests may be what fills the queues.
        """
        self.keys.tenant_of(authorization)
        size += min(further_calls * _LEAST_BYTES, self.max_bytes // 2)
        async with self.calls.open():
            try:
                self._router.check_room(has_images)
            except RequestError as error:
                raise self._with_hint(error) from None
            whole = Visit(self, None)
            try:
                whole.hold(size)
                yield whole
            finally:
                self.held_bytes -= whole.held_bytes

    def take(self, size: int, own: int) -> None:
        """Any one request fits when it is alone."""
        most = self.max_bytes
        if self.held_bytes > own and self.held_bytes + size > most:
            error = RequestError(
                Reason.OVERLOADED,
                f"the gateway holds {self.held_bytes:,} bytes of requests, and {size:,} more would "
                f"pass its limit of {most:,}; try again or raise --max-inflight-bytes",
            )
            raise self._with_hint(error)
        self.held_bytes += size

    async def deliver(self, write: Awaitable[object]) -> None:
        """A client that takes nothing for long is dropped, as one that has left would be."""
        try:
            async with asyncio.timeout(self._settings.stall_timeout):
                await write
        except TimeoutError:
            raise ConnectionAbortedError("the client has stopped reading") from None

    @contextmanager
    def _accounting(self, visit: "Visit") -> Iterator[None]:
        outcome, level = "cancelled", logging.INFO
        try:
            yield
            outcome = "ok"
            metrics.REQUEST_TIME.observe(visit.seconds)
        except (ConnectionError, grpc.aio.InternalError):  # the client has left
            raise
        except Exception as caught:
            error = as_request_error(caught, "gateway")
            outcome = error.reason.name.lower()
            MISMATCHES.inc(error.reason is Reason.MISMATCH)
            if error.reason is Reason.OVERLOADED:
                level = logging.DEBUG  # they come in floods, just when time is short
            raise self._with_hint(error) from None
        finally:
            metrics.REQUESTS.labels(outcome).inc()
            if not self._settings.disable_log_requests:
                # Only the reason, since an error's message may quote the request.
                counts = visit.usage.prompt_tokens, visit.usage.completion_tokens
                logger.log(level, "%s: %d + %d tokens in %.3f s", outcome, *counts, visit.seconds)

    def _with_hint(self, error: RequestError) -> RequestError:
        """About half the time that the queues now take, and scattered, so that they stay filled."""
        if error.reason in (Reason.OVERLOADED, Reason.UNAVAILABLE):
            seconds = max(2, self.first_token_seconds) * random.uniform(0.25, 0.75)
            error.retry_after = min(_MAX_RETRY_SECONDS, math.ceil(seconds))
        return error


class Visit:
    """One request's stay, or a whole batch's."""

    def __init__(self, entrance: Entrance, batch: "Visit | None") -> None:
        self.in_batch = batch is not None
        self.tenant = b""
        self.usage = Usage()
        self.held_bytes = 0
        self._size, self._calls, self._logprobs = 0, 1, 0
        self._entrance, self._batch, self._own_logprobs = entrance, batch, 0
        self._arrived = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._arrived

    def hold(self, size: int) -> None:
        """Raises what it counts for to `size`, as when its images turn out larger than its text."""
        self._size = max(self._size, size)
        counted = self._logprobs - self._logprobs % _LOGPROBS_AT_ONCE
        total = self._size + self._calls * _LEAST_BYTES + counted * _LOGPROB_BYTES
        if (more := total - self.held_bytes) > 0:
            self._entrance.take(more, own=self.held_bytes)
            self.held_bytes += more

    def expect(self, further_calls: int) -> None:
        if not self.in_batch:  # which has counted them
            self._calls += further_calls
            self.hold(0)

    def keep_logprobs(self, count: int) -> None:
        """Those of an answer that is not streamed, which can far outgrow its request."""
        keeper = self._batch or self
        keeper._logprobs += count
        self._own_logprobs += count
        most = max(_LOGPROBS_AT_ONCE, self._entrance.max_bytes // 2 // _LOGPROB_BYTES)
        if keeper._logprobs > most:
            keeper._logprobs -= self._own_logprobs  # at once, so that the rest of a batch goes on
            what, remedy = ("batch", "split") if self.in_batch else ("answer", "stream")
            raise RequestError(
                Reason.REQUEST_TOO_LARGE,
                f"the {what} has over {most:,} logprobs, too many to keep; {remedy} it, "
                "ask for fewer, or raise --max-inflight-bytes",
            )
        keeper.hold(0)

    def first_token(self, prompt_tokens: int, cached_tokens: int) -> None:
        self.usage.prompt_tokens, self.usage.cached_tokens = prompt_tokens, cached_tokens
        metrics.PROMPT_TOKENS.inc(prompt_tokens)
        metrics.CACHED_TOKENS.inc(cached_tokens)
        metrics.FIRST_TOKEN.observe(seconds := self.seconds)
        self._entrance.first_token_seconds += (seconds - self._entrance.first_token_seconds) / 8
