"""gRPC's standard health, reflection and rich status, which only outside tools need."""

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status

from tilewire.errors import RequestError

HEALTH_SERVICE = health.SERVICE_NAME


class StandardServices:
    def __init__(self, server: grpc.aio.Server, names: list[str]) -> None:
        self._names = names
        self._checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._checks, server)
        reflection.enable_server_reflection(
            [*names, HEALTH_SERVICE, reflection.SERVICE_NAME], server
        )

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._checks.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)


def rich_trailers(error: RequestError, message: str) -> list[tuple[str, str | bytes]]:
    rich = status_pb2.Status(code=error.code.value[0], message=message)
    rich.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason.name, domain="tilewire")
    )
    if error.retry_after:
        rich.details.add().Pack(
            error_details_pb2.RetryInfo(retry_delay={"seconds": error.retry_after})
        )
    return list(rpc_status.to_status(rich).trailing_metadata)
