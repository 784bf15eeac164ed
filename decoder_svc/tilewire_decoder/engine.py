"""The model loop. The scheduler stays on the event loop and needs no lock; steps run off it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

from torch import Tensor

from tilewire.errors import Reason, ReplicaLostError, RequestError
from tilewire.progress import HEARTBEAT_SECONDS
from tilewire.serving.metrics import STAGE_SECONDS
from tilewire.serving.status import as_request_error
from tilewire.serving.worker import ModelThread
from tilewire.v1.inference_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason
from tilewire_decoder import metrics
from tilewire_decoder.runner import Outcomes, Runner
from tilewire_decoder.sampler import Sample
from tilewire_decoder.scheduling.backlog import Bounds
from tilewire_decoder.scheduling.buffer import Pull
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.scheduler import Scheduler
from tilewire_decoder.scheduling.step import Step

Result = TypeVar("Result")

_ANNOUNCE_SECONDS = 2.0  # every other request waits for so long, at worst
_STEP_SECONDS = STAGE_SECONDS.labels("step")


class Listener(Protocol):
    """A request's link to the outside. Only `announce` may wait."""

    def begin(self) -> None: ...
    async def announce(self, alone: bool) -> None: ...
    def pull(self, tiles: range) -> None: ...
    def abandon_pulls(self) -> None: ...
    def emit(self, sample: Sample, finish_reason: FinishReason.ValueType) -> None: ...
    def fail(self, error: RequestError) -> None: ...


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        thread: ModelThread,
        bounds: Bounds,
        patience: float,  # seconds that decodes may wait for a fuller step
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._thread = thread
        self._under_way: tuple[Step, Callable[[], Outcomes]] | None = None
        self._bounds = bounds
        self._patience = patience
        self._listeners: dict[Request, Listener] = {}
        self._changed = asyncio.Event()

    @contextmanager
    def serving(self, request: Request, listener: Listener, admitted: bool) -> Iterator[None]:
        """Works on the request within the block, and frees all that it holds on the way out."""
        self._bounds.admit(self._scheduler, request, admitted)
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
        next_heartbeat = decodes_due = 0.0
        while True:
            self._changed.clear()
            started = time.monotonic()
            step = self._next_step(is_patient=started < decodes_due)
            if is_solo := bool(step and step[0].request.probation):
                await self._run_alone(step)
            elif step and self._runner.overlaps:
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
            if step:
                _STEP_SECONDS.observe(time.monotonic() - started)
            if step and not is_solo:
                decodes_due = time.monotonic() + self._patience

    def _next_step(self, is_patient: bool) -> Step:
        preemptions, step = self._scheduler.preemptions, self._scheduler.next_step(is_patient)
        metrics.PREEMPTIONS.inc(self._scheduler.preemptions - preemptions)
        if self._runner.shared_cores:
            self._runner.encoder_is_busy = self._scheduler.awaits_tiles
        for chunk in step:
            if not chunk.request.has_begun:
                chunk.request.has_begun = True
                self._listeners[chunk.request].begin()
        for order in self._scheduler.buffer.take_orders():
            if listener := self._listeners.get(order.request):
                if isinstance(order, Pull):
                    listener.pull(order.tiles)
                else:
                    listener.abandon_pulls()
        return step

    async def _run_alone(self, step: Step) -> None:
        """Its gateway knows for just how long nothing else runs, and so whom a death is due to."""
        request = step[0].request
        await self._finish_last()
        await self._announce(request, alone=True)
        step = [] if request.has_left else step
        outcomes = await self._attempt(step, self._runner.run, step)
        await self._announce(request, alone=False)
        self._commit(step, outcomes)

    async def _announce(self, request: Request, alone: bool) -> None:
        if not request.has_left:
            try:
                await asyncio.wait_for(self._listeners[request].announce(alone), _ANNOUNCE_SECONDS)
            except TimeoutError:
                message = f"the gateway did not reply within {_ANNOUNCE_SECONDS:g} s; try again"
                self._fail(request, RequestError(Reason.UNAVAILABLE, message))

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
            elif outcome and not chunk.request.has_left:
                samples[chunk.request] = outcome
        tokens = [outcome.token if isinstance(outcome, Sample) else None for outcome in outcomes]
        endings = self._scheduler.commit(step, tokens)
        for request, sample in samples.items():
            self._listeners[request].emit(sample, endings.get(request, FINISH_REASON_UNSPECIFIED))
