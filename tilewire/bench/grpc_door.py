"""Streamed answers from Tilewire's gRPC API."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import grpc

from tilewire.bench.trace import BenchError, Send, Target, Trace
from tilewire.bench.workload import Question
from tilewire.serving.rpc import CHANNEL_OPTIONS
from tilewire.serving.status import REASON_TRAILER
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub

_REMEDIES = {
    grpc.StatusCode.UNAVAILABLE: "; see the server's log",
    grpc.StatusCode.CANCELLED: "; the server dropped the call, so see its log",
    grpc.StatusCode.UNAUTHENTICATED: "; check --api-key",
    grpc.StatusCode.DEADLINE_EXCEEDED: "; raise --timeout",
}


class GrpcDoor:
    def __init__(self, target: Target, channel: grpc.aio.Channel) -> None:
        self.model = target.model or ""
        self._target = target
        self._was_reached = False
        self._stub = InferenceServiceStub(channel)
        self._call: dict[str, Any] = {
            "timeout": target.timeout,
            "metadata": tuple(target.headers.items()),
        }

    async def first_model(self) -> str:
        with self._explained():
            return (await self._stub.GetModelInfo(api.GetModelInfoRequest(), **self._call)).model

    def prepare(self, question: Question) -> Send:
        parts = [api.Part(image=api.Image(data=question.image))] if question.image else []
        request = api.GenerateRequest(
            model=self.model,
            messages=[
                api.Message(role=api.ROLE_USER, parts=[*parts, api.Part(text=question.text)])
            ],
            sampling=api.SamplingParams(
                temperature=0, max_tokens=question.max_tokens, ignore_eos=self._target.ignore_eos
            ),
            max_dynamic_patch=self._target.max_dynamic_patch,
        )
        return partial(self._send, api.GenerateStreamRequest(request=request))

    async def _send(self, request: api.GenerateStreamRequest, trace: Trace) -> None:
        with self._explained():
            async for piece in self._stub.GenerateStream(request, **self._call):
                if piece.choice.text:
                    trace.note_piece()
                if piece.HasField("usage"):
                    trace.prompt_tokens = piece.usage.prompt_tokens
                    trace.output_tokens = piece.usage.completion_tokens
                    trace.cached_tokens = piece.usage.cached_tokens

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            problem = f"{self._target.server} answered {error.code().name}: {error.details()}"
            remedy = _REMEDIES.get(error.code(), "")
            self._was_reached |= REASON_TRAILER in (error.trailing_metadata() or ())
            if error.code() == grpc.StatusCode.UNAVAILABLE and not self._was_reached:
                remedy = "; check its address, which needs http:// for HTTP"
            raise BenchError(problem + remedy) from None
        self._was_reached = True


@asynccontextmanager
async def open_grpc(target: Target) -> AsyncIterator[GrpcDoor]:
    async with grpc.aio.insecure_channel(target.server, options=CHANNEL_OPTIONS) as channel:
        door = GrpcDoor(target, channel)
        door.model = door.model or await door.first_model()
        yield door
