"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Self, Unpack

import grpc

from tilewire.client.answers import (
    Answer,
    ModelInfo,
    Piece,
    read_answer,
    read_model_info,
    read_piece,
)
from tilewire.client.connection import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Connection, Tls
from tilewire.client.errors import Error, client_errors, detached, stream_left
from tilewire.client.requests import Images, Options, Prompt, Request, request_message, requests_of
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from tilewire.v1.inference_pb2_grpc import InferenceServiceAsyncStub


class AsyncClient:
    """Client's calls as coroutines. Cancelling one cancels its request."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        tls: Tls = False,
    ) -> None:
        self._connection = Connection(address, timeout, api_key, tls)
        self._channels: dict[asyncio.AbstractEventLoop, grpc.aio.Channel] = {}

    @property
    def address(self) -> str:
        return self._connection.address

    async def generate(
        self, prompt: Prompt, images: Images = (), **options: Unpack[Options]
    ) -> Answer:
        """Answers a string or a conversation. `images` are shown before the last user text."""
        arguments = self._connection.call_arguments(options.get("timeout"))
        request = await asyncio.to_thread(request_message, Request(prompt, images, **options))
        with client_errors(self.address):
            return read_answer(await self._stub().Generate(request, **arguments))

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt, images: Images = (), **options: Unpack[Options]
    ) -> AsyncIterator[AsyncIterator[Piece]]:
        """Gives the pieces to an `async with` block. Leaving the block cancels the request."""
        arguments = self._connection.call_arguments(options.get("timeout"))
        request = await asyncio.to_thread(request_message, Request(prompt, images, **options))
        call = self._stub().GenerateStream(api.GenerateStreamRequest(request=request), **arguments)

        async def pieces() -> AsyncIterator[Piece]:
            with client_errors(self.address):
                # gRPC would raise CancelledError, which ends a task in silence.
                while not left:
                    if (response := await anext(responses, None)) is None:
                        return
                    yield read_piece(response)
            raise stream_left()

        responses, left = aiter(call), False
        try:
            yield pieces()
        finally:
            left = True
            call.cancel()

    async def generate_all(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        concurrency: int = 64,
        **options: Unpack[Options],
    ) -> list[Answer | Error]:
        """Each prompt's answer or error, in order. A Request's own options override `options`."""
        results: dict[int, Answer | Error] = {}
        waiting = enumerate(requests_of(prompts, options, concurrency))

        async def work() -> None:
            for index, one in waiting:
                try:
                    results[index] = await self.generate(one.prompt, one.images, **one.options)
                except Error as error:
                    results[index] = detached(error)

        workers = [asyncio.create_task(work()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [results[index] for index in range(len(results))]

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        arguments = self._connection.call_arguments(timeout)
        with client_errors(self.address):
            response = await self._stub().GetModelInfo(api.GetModelInfoRequest(), **arguments)
        return read_model_info(response)

    async def close(self) -> None:
        """Cancels the calls that still run."""
        if (channel := self._channels.pop(asyncio.get_running_loop(), None)) is not None:
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()

    def _stub(self) -> "InferenceServiceAsyncStub":
        # A channel belongs to the loop that makes it, and each asyncio.run has a loop of its own.
        loop = asyncio.get_running_loop()
        if (channel := self._channels.get(loop)) is None:
            for ended in [other for other in [*self._channels] if other.is_closed()]:
                self._channels.pop(ended, None)
            channel = self._channels[loop] = self._connection.async_channel()
        return InferenceServiceStub(channel)
