"""The public gRPC API."""

import asyncio
from contextlib import aclosing

from tilewire.errors import Reason, RequestError
from tilewire.serving.status import Context, as_request_error, errors_as_status
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceServicer
from tilewire_gateway.gateway import Gateway

_MAX_BATCH_REQUESTS, _BATCH_CONCURRENCY = 1024, 64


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

    async def GenerateBatch(
        self, request: api.GenerateBatchRequest, context: Context
    ) -> api.GenerateBatchResponse:
        turns = asyncio.Semaphore(_BATCH_CONCURRENCY)

        async def outcome(one: api.GenerateRequest) -> api.BatchResult:
            async with turns:
                own = api.GenerateRequest()  # fetched images must not stay with the whole batch
                own.CopyFrom(one)
                try:
                    return api.BatchResult(response=await self._gateway.generate(own))
                except Exception as caught:
                    error = as_request_error(caught, "gateway")
            code, reason = error.code.value[0], error.reason.name
            return api.BatchResult(error=api.Error(code=code, reason=reason, message=str(error)))

        async with errors_as_status(context, "gateway"):
            if (count := len(request.requests)) > _MAX_BATCH_REQUESTS:
                raise RequestError(
                    Reason.REQUEST_TOO_LARGE,
                    f"the batch has {count:,} requests; send at most {_MAX_BATCH_REQUESTS:,}",
                )
            results = await asyncio.gather(*map(outcome, request.requests))
            return api.GenerateBatchResponse(results=results)

    async def GetModelInfo(
        self, _request: api.GetModelInfoRequest, context: Context
    ) -> api.GetModelInfoResponse:
        async with errors_as_status(context, "gateway"):
            return self._gateway.model_info()
