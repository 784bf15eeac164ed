"""The public gRPC API."""

from contextlib import aclosing

from tilewire.serving.status import Context, errors_as_status
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceServicer
from tilewire_gateway.gateway import Gateway


class InferenceService(InferenceServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        async with errors_as_status(context, "gateway"):
            return await self._gateway.generate(request)

    async def GenerateStream(self, request: api.GenerateStreamRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            errors_as_status(context, "gateway"),
            aclosing(self._gateway.stream(request.request)) as pieces,
        ):
            async for piece in pieces:
                await context.write(piece)

    async def GetModelInfo(
        self, _request: api.GetModelInfoRequest, context: Context
    ) -> api.GetModelInfoResponse:
        async with errors_as_status(context, "gateway"):
            return self._gateway.model_info()
