"""The model loop. The scheduler stays on the event loop and needs no lock; steps run off it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

from torch import Tensor

from tilewire.errors import Reason, ReplicaLostError, RequestError
from tilewire.progress import HEARTBEAT_SECONDS
from tilewire.serving.status import as_request_error
from tilewire.serving.worker import ModelThread
from tilewire.v1.inference_pb2 import TokenLogprobs
from tilewire_decoder.runner import Outcomes, Runner
from tilewire_decoder.sampler import Sample
from tilewire_decoder.scheduling.buffer import Pull
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.scheduler import Output, Scheduler
from tilewire_decoder.scheduling.step import Step

Result = TypeVar("Result")


class Listener(Protocol):
    """A request's link to the outside. No method may wait."""

    def pull(self, tiles: range) -> None: ...
    def abandon_pulls(self) -> None: ...
    def emit(self, output: Output, logprobs: TokenLogprobs | None) -> None: ...
    def fail(self, error: RequestError) -> None: ...


class Engine:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, thread: ModelThread, max_requests: int
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._thread = thread
        self._under_way: tuple[Step, Callable[[], Outcomes]] | None = None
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
            if step and self._runner.overlaps:
                await self._run_ahead(step)
            elif self._under_way:
                await self._finish_last()
            elif step or time.monotonic() >= next_heartbeat:
                self._commit(step, await self._attempt(step, self._runner.run, step))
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

    async def _run_ahead(self, step: Step) -> None:
        """Queues this step's forward pass before it waits for the last step's tokens.

        Its sampling is queued while that pass runs, when penalties and grammars know those tokens.
        """
        logits = await self._attempt(step, self._runner.forward, step)
        await self._finish_last()
        if logits is not None and (
            collect := await self._attempt(step, self._runner.sample, step, logits)
        ):
            self._under_way = step, collect

    async def _finish_last(self) -> None:
        if last := self._under_way:
            self._under_way = None
            self._commit(last[0], await self._attempt(*last))

    async def _attempt(
        self, step: Step, function: Callable[..., Result], *arguments: Any
    ) -> Result | None:
        """A failure ends the step's requests, unless it ends the whole replica."""
        try:
            return await self._thread.run(function, *arguments)
        except ReplicaLostError:
            raise
        except Exception as caught:
            error = as_request_error(caught, "decoder")
            for chunk in step:
                self._fail(chunk.request, error)
            return None

    def _fail(self, request: Request, error: RequestError) -> None:
        if not request.has_left:
            self._scheduler.remove(request)
            self._listeners[request].fail(error)

    def _commit(self, step: Step, outcomes: Outcomes | None) -> None:
        if outcomes is None:
            return
        samples = {}
        for chunk, outcome in zip(step, outcomes, strict=True):
            if isinstance(outcome, RequestError):
                self._fail(chunk.request, outcome)
            elif outcome:
                samples[chunk.request] = outcome
        tokens = [outcome.token if isinstance(outcome, Sample) else None for outcome in outcomes]
        for output in self._scheduler.commit(step, tokens):
            self._listeners[output.request].emit(output, samples[output.request].logprobs)
