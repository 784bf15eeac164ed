"""The public gRPC API."""

import asyncio
from contextlib import aclosing
from heapq import nlargest

from tilewire.errors import Reason, RequestError
from tilewire.serving import tracing
from tilewire.serving.status import Context, errors_as_status, headers_of
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceServicer
from tilewire_gateway.entrance import Entrance
from tilewire_gateway.gateway import Gateway, further_calls
from tilewire_gateway.media import count_images

_MAX_BATCH_REQUESTS, _BATCH_CONCURRENCY = 1024, 64


def _authorization(context: Context) -> str:
    return headers_of(context).get("authorization", "")


class InferenceService(InferenceServiceServicer):
    def __init__(self, gateway: Gateway, entrance: Entrance) -> None:
        self._gateway = gateway
        self._entrance = entrance

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        async with (
            errors_as_status(context, "gateway"),
            self._entrance.visit(_authorization(context), request.ByteSize()) as visit,
        ):
            return await self._gateway.generate(request, visit)

    async def GenerateStream(self, request: api.GenerateStreamRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context, "gateway"):
            try:
                async with (
                    self._entrance.visit(_authorization(context), request.ByteSize()) as visit,
                    aclosing(self._gateway.stream(request.request, visit)) as pieces,
                ):
                    async for piece in pieces:
                        await self._entrance.deliver(context.write(piece))
            except ConnectionError:
                raise RequestError(
                    Reason.TIMEOUT,
                    "the answer was not read for longer than --stall-timeout; read it as it comes",
                ) from None

    async def GenerateBatch(
        self, request: api.GenerateBatchRequest, context: Context
    ) -> api.GenerateBatchResponse:
        turns, authorization = asyncio.Semaphore(_BATCH_CONCURRENCY), _authorization(context)

        async def outcome(index: int, one: api.GenerateRequest) -> api.BatchResult:
            tracing.request_id.set(f"{tracing.request_id.get()}-{index}")
            try:
                async with turns, self._entrance.visit(authorization, 0, batch) as visit:
                    own = api.GenerateRequest()  # fetched images must not stay with the whole batch
                    own.CopyFrom(one)
                    return api.BatchResult(response=await self._gateway.generate(own, visit))
            except RequestError as error:
                code, reason = error.code.value[0], error.reason.name
                failed = api.Error(code=code, reason=reason, message=str(error))
                return api.BatchResult(error=failed)

        with_images = any(map(count_images, request.requests))
        further = nlargest(_BATCH_CONCURRENCY, map(further_calls, request.requests))
        size = request.ByteSize()
        async with (
            errors_as_status(context, "gateway"),
            self._entrance.batch(authorization, size, with_images, sum(further)) as batch,
        ):
            if (count := len(request.requests)) > _MAX_BATCH_REQUESTS:
                raise RequestError(
                    Reason.REQUEST_TOO_LARGE,
                    f"the batch has {count:,} requests; send at most {_MAX_BATCH_REQUESTS:,}",
                )
            results = await asyncio.gather(*map(outcome, range(count), request.requests))
            return api.GenerateBatchResponse(results=results)

    async def GetModelInfo(
        self, _request: api.GetModelInfoRequest, context: Context
    ) -> api.GetModelInfoResponse:
        async with errors_as_status(context, "gateway"):
            self._entrance.keys.tenant_of(_authorization(context))
            return self._gateway.model_info()
