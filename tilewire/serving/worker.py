"""What encoders and decoders have in common: a model thread, and a server that describes itself."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import grpc

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1 import replica_pb2, replica_pb2_grpc
from tilewire.internal.v1.replica_pb2 import DescribeResponse, GetMetricsResponse
from tilewire.serving import tracing
from tilewire.serving.http import own_metrics, probe_server
from tilewire.serving.lifetime import OpenCalls, settle_heap
from tilewire.serving.metrics import MISMATCHES
from tilewire.serving.ports import refuse_taken
from tilewire.serving.replicas import PROTOCOL_VERSION
from tilewire.serving.rpc import grpc_server, host_and_port
from tilewire.serving.tls import Identity, is_loopback
from tilewire.settings import WorkerSettings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

HEALTH_SECONDS = 0.1


class Stopwatch:
    """Times the jobs under way on other threads, which cannot say that they are stuck."""

    def __init__(self) -> None:
        self._starts: dict[object, float] = {}  # oldest first

    @property
    def longest(self) -> float:
        now = time.monotonic()
        return now - next(iter(self._starts.values()), now)

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._starts[job := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._starts[job]


class ModelThread:
    """Loads and runs a model off the event loop. Keep them few: each gets an OpenMP pool."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="model")

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        loop = asyncio.get_running_loop()
        with self._stopwatch.timing():
            return await loop.run_in_executor(self._executor, function, *arguments)


class _ReplicaService(replica_pb2_grpc.ReplicaServiceServicer):
    def __init__(self, describe: Callable[[], DescribeResponse]) -> None:
        self._describe = describe

    async def Describe(self, _request: object, _context: object) -> DescribeResponse:
        return self._describe()

    async def GetMetrics(self, _request: object, _context: object) -> GetMetricsResponse:
        return GetMetricsResponse(text=(await own_metrics()).decode())


class Worker:
    def __init__(self, tier: str, settings: WorkerSettings) -> None:
        self.stopwatch = Stopwatch()
        self.thread = ModelThread(self.stopwatch)
        self._tier = tier
        self._settings = settings
        self._identity = Identity.between_tiers(settings)  # before a load that may take minutes
        self._calls = OpenCalls(tier)
        self._id = secrets.token_hex(8)

    async def check_ports(self) -> None:
        settings = self._settings
        grpc_port = None if settings.grpc_socket else settings.grpc_port
        await refuse_taken(settings.host, grpc_port=grpc_port, metrics_port=settings.metrics_port)

    @asynccontextmanager
    async def call(self, name: str, new_work: bool = True) -> AsyncIterator[None]:
        with tracing.span(name):
            try:
                async with self._calls.open(new_work):
                    yield
            except RequestError as error:
                MISMATCHES.inc(error.reason is Reason.MISMATCH)
                logger.debug("%s failed with %s", name, error.reason.name)
                raise

    async def serve(
        self,
        service_name: str,
        add_service: Callable[[grpc.aio.Server], None],
        describe: Callable[[], DescribeResponse],
        *loops: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        """Serves for as long as the loops run, so that a dead one leaves no live socket."""

        def describe_fully() -> DescribeResponse:
            response = describe()
            response.protocol_version, response.replica_id = PROTOCOL_VERSION, self._id
            response.draining, response.stalled = self._calls.draining, self._is_stalled()
            return response

        def add_services(server: grpc.aio.Server) -> None:
            add_service(server)
            service = _ReplicaService(describe_fully)
            replica_pb2_grpc.add_ReplicaServiceServicer_to_server(service, server)

        settings, socket = self._settings, self._settings.grpc_socket
        if not (socket or self._identity or is_loopback(settings.host)):
            logger.warning(
                "anybody who reaches %s can use this %s; set --tier-certfile and --tier-ca-certs, "
                "or keep the network private",
                settings.host,
                self._tier,
            )
        address = f"unix:{socket}" if socket else host_and_port(settings.host, settings.grpc_port)
        names = [service_name, replica_pb2.DESCRIPTOR.services_by_name["ReplicaService"].full_name]
        settle_heap()
        async with (
            probe_server(settings, self._problem),
            grpc_server(address, add_services, names, self._identity) as (port, set_serving),
        ):
            await set_serving(True)
            logger.info("ready%s", "" if socket else f" on {host_and_port(settings.host, port)}")
            await self._calls.serve_until_stopped(
                settings.drain_timeout, self._report_health(set_serving), *(run() for run in loops)
            )

    def _is_stalled(self) -> bool:
        return self.stopwatch.longest > self._settings.stall_timeout

    def _problem(self) -> str | None:
        return "draining" if self._calls.draining else "stalled" if self._is_stalled() else None

    async def _report_health(self, set_serving: Callable[[bool], Awaitable[None]]) -> None:
        serving = True
        while True:
            await asyncio.sleep(HEALTH_SECONDS)
            if serving != (serving := self._problem() is None):
                await set_serving(serving)
