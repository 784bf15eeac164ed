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
from tilewire.client.connection import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Connection
from tilewire.client.errors import Error, client_errors, detached
from tilewire.client.requests import Images, Options, Prompt, Request, request_message, requests_of
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from tilewire.v1.inference_pb2_grpc import InferenceServiceAsyncStub


class AsyncClient:
    """Client's calls as coroutines. Cancelling one cancels its request."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._connection = Connection(address, timeout)
        self._channel: grpc.aio.Channel | None = None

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
                async for response in call:
                    yield read_piece(response)

        try:
            yield pieces()
        finally:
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
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()

    def _stub(self) -> "InferenceServiceAsyncStub":
        # A channel belongs to the loop that makes it, and a client may be made before any runs.
        if self._channel is None:
            self._channel = self._connection.async_channel()
        return InferenceServiceStub(self._channel)
