"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self, Unpack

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
from tilewire.client.errors import Error, cancelled, client_errors, detached, stream_left
from tilewire.client.requests import Images, Options, Prompt, Request, request_message, requests_of
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from tilewire.v1.inference_pb2_grpc import InferenceServiceAsyncStub

_Prepared = tuple[api.GenerateRequest, dict[str, Any]]  # and the keywords of its call


@contextmanager
def _call_errors(address: str) -> Iterator[None]:
    """gRPC raises CancelledError for a call that was closed, which would end a task in silence."""
    try:
        with client_errors(address):
            yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise cancelled() from None


class _Pieces:
    """Not a generator, which a read that times out would end as if the answer were whole."""

    def __init__(self, call: Any, address: str) -> None:
        self._call, self._address = call, address
        self._read: asyncio.Task[Any] | None = None
        self._turn = asyncio.Lock()
        self._is_left = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        async with self._turn:
            if self._is_left:
                raise stream_left()
            self._read = self._read or asyncio.create_task(self._call.read())
            with _call_errors(self._address):
                response = await asyncio.shield(self._read)
            self._read = None
        if not isinstance(response, api.GenerateStreamResponse):
            raise StopAsyncIteration
        return read_piece(response)

    async def aclose(self) -> None:
        self._is_left = True
        self._call.cancel()
        if self._read:
            self._read.cancel()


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
        return await self._answer(await self._prepare(Request(prompt, images, **options)))

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt, images: Images = (), **options: Unpack[Options]
    ) -> AsyncIterator[AsyncIterator[Piece]]:
        """Gives the pieces to an `async with` block. Leaving the block cancels the request."""
        request, arguments = await self._prepare(Request(prompt, images, **options))
        call = self._stub().GenerateStream(api.GenerateStreamRequest(request=request), **arguments)
        pieces = _Pieces(call, self.address)
        try:
            yield pieces
        finally:
            await pieces.aclose()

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
        # A generator may reuse or close its image as it moves on, as a TIFF's pages do.
        until_copied = nullcontext() if isinstance(prompts, list | tuple) else asyncio.Lock()

        async def work() -> None:
            while True:
                index = None
                try:
                    async with until_copied:
                        if (taken := next(waiting, None)) is None:
                            return
                        index, one = taken
                        prepared = await self._prepare(one)
                    results[index] = await self._answer(prepared)
                except Error as error:
                    if index is None or error.reason == "CANCELLED":  # no prompt's own
                        raise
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
        with _call_errors(self.address):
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

    async def _prepare(self, request: Request) -> _Prepared:
        arguments = self._connection.call_arguments(request.options.get("timeout"))
        return await asyncio.to_thread(request_message, request), arguments

    async def _answer(self, prepared: _Prepared) -> Answer:
        request, arguments = prepared
        with _call_errors(self.address):
            return read_answer(await self._stub().Generate(request, **arguments))

    def _stub(self) -> "InferenceServiceAsyncStub":
        # A channel belongs to the loop that makes it, and each asyncio.run has a loop of its own.
        loop = asyncio.get_running_loop()
        if (channel := self._channels.get(loop)) is None:
            for ended in [other for other in [*self._channels] if other.is_closed()]:
                self._channels.pop(ended, None)
            channel = self._channels[loop] = self._connection.async_channel()
        return InferenceServiceStub(channel)
