"""What encoders and decoders have in common: a model thread, and a server that describes itself."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from tilewire.internal.v1 import replica_pb2, replica_pb2_grpc
from tilewire.internal.v1.replica_pb2 import DescribeRequest, DescribeResponse
from tilewire.serving.replicas import PROTOCOL_VERSION
from tilewire.serving.rpc import grpc_server, host_and_port
from tilewire.settings import WorkerSettings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class ModelThread:
    """Loads and runs a model off the event loop. Just one: each thread gets an OpenMP pool."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="model")

    def run(self, function: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)


class _ReplicaService(replica_pb2_grpc.ReplicaServiceServicer):
    def __init__(self, describe: Callable[[], DescribeResponse]) -> None:
        self._describe = describe
        self._id = secrets.token_hex(8)

    async def Describe(self, _request: DescribeRequest, _context: object) -> DescribeResponse:
        response = self._describe()
        response.protocol_version, response.replica_id = PROTOCOL_VERSION, self._id
        return response


async def serve_worker(
    settings: WorkerSettings,
    service_name: str,
    add_service: Callable[[grpc.aio.Server], None],
    describe: Callable[[], DescribeResponse],
    model_loop: Callable[[], Any],
) -> None:
    """Serves for as long as the model loop runs, so that a dead loop leaves no live socket."""

    def add_services(server: grpc.aio.Server) -> None:
        add_service(server)
        replica_pb2_grpc.add_ReplicaServiceServicer_to_server(_ReplicaService(describe), server)

    socket = settings.grpc_socket
    address = f"unix:{socket}" if socket else host_and_port(settings.host, settings.grpc_port)
    names = [service_name, replica_pb2.DESCRIPTOR.services_by_name["ReplicaService"].full_name]
    async with grpc_server(address, add_services, names) as (port, set_serving):
        await set_serving(True)
        logger.info("ready%s", "" if socket else f" on {host_and_port(settings.host, port)}")
        await model_loop()
