"""The model loop. The scheduler stays on the event loop and needs no lock; steps run off it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from torch import Tensor

from tilewire.errors import Reason, RequestError
from tilewire.progress import HEARTBEAT_SECONDS
from tilewire.serving.status import as_request_error
from tilewire_decoder.group import BrokenGroupError
from tilewire_decoder.scheduling.buffer import Pull
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.scheduler import Output, Scheduler
from tilewire_decoder.scheduling.step import Step

RunStep = Callable[[Step], Awaitable[Sequence[int | RequestError | None]]]


class Listener(Protocol):
    """A request's link to the outside. No method may wait."""

    def pull(self, tiles: range) -> None: ...
    def abandon_pulls(self) -> None: ...
    def emit(self, output: Output) -> None: ...
    def fail(self, error: RequestError) -> None: ...


class Engine:
    def __init__(self, scheduler: Scheduler, run_step: RunStep, max_requests: int) -> None:
        self._scheduler = scheduler
        self._run_step = run_step
        self._max_requests = max_requests
        self._listeners: dict[Request, Listener] = {}
        self._changed = asyncio.Event()

    @contextmanager
    def serving(self, request: Request, listener: Listener) -> Iterator[None]:
        """Works on the request within the block, and frees all that it holds on the way out."""
        if len(self._listeners) >= self._max_requests:
            raise RequestError(
                Reason.OVERLOADED,
                f"the decoder already has {len(self._listeners):,} requests; "
                "try again or raise --max-queued-requests",
            )
        self._scheduler.add(request)
        self._listeners[request] = listener
        self._changed.set()
        try:
            yield
        finally:
            del self._listeners[request]
            self._scheduler.remove(request)
            self._changed.set()

    def deliver(self, request: Request, tile: int, embeddings: Tensor) -> None:
        self._scheduler.buffer.deliver(request, tile, embeddings)
        self._changed.set()

    async def run(self) -> None:
        next_heartbeat = 0.0
        while True:
            self._changed.clear()
            step = self._scheduler.next_step()
            self._pass_on_orders()
            if step or time.monotonic() >= next_heartbeat:
                await self._run(step)
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(next_heartbeat - time.monotonic()):
                        await self._changed.wait()

    def _pass_on_orders(self) -> None:
        for order in self._scheduler.buffer.take_orders():
            if listener := self._listeners.get(order.request):
                if isinstance(order, Pull):
                    listener.pull(order.tiles)
                else:
                    listener.abandon_pulls()

    async def _run(self, step: Step) -> None:
        try:
            outcomes = await self._run_step(step)
        except BrokenGroupError:
            raise
        except Exception as error:
            outcomes = [as_request_error(error, "decoder")] * len(step)
        for chunk, outcome in zip(step, outcomes, strict=True):
            if isinstance(outcome, RequestError) and chunk.request in self._listeners:
                self._scheduler.remove(chunk.request)
                self._listeners[chunk.request].fail(outcome)
        tokens = [outcome if isinstance(outcome, int) else None for outcome in outcomes]
        for output in self._scheduler.commit(step, tokens):
            self._listeners[output.request].emit(output)
