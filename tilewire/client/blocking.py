"""The client whose calls block."""

import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, Unpack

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
from tilewire.client.errors import Error, client_errors, detached, stream_interrupted, stream_left
from tilewire.client.requests import Images, Options, Prompt, Request, request_message, requests_of
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub


class _Pieces:
    """Not a generator, which a read that fails would end as if the answer were whole."""

    def __init__(self, call: Any, address: str) -> None:
        self._call, self._address = call, address
        self._turn = threading.Lock()
        self._cancelled: Error | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        with self._turn, client_errors(self._address):
            if self._cancelled:
                raise detached(self._cancelled)
            try:
                return read_piece(next(self._call))
            except (StopIteration, grpc.RpcError):
                raise  # as each further read will
            except BaseException:  # such as Ctrl-C, after which gRPC would skip a piece
                self.cancel(stream_interrupted())
                raise

    def cancel(self, why: Error) -> None:
        self._cancelled = why
        self._call.cancel()


class Client:
    """Calls a server at its gRPC address. Threads may share one. `timeout` is for each call."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        tls: Tls = False,
    ) -> None:
        self._connection = Connection(address, timeout, api_key, tls)

    @property
    def address(self) -> str:
        return self._connection.address

    def generate(self, prompt: Prompt, images: Images = (), **options: Unpack[Options]) -> Answer:
        """Answers a string or a conversation. `images` are shown before the last user text."""
        call = self._start(Request(prompt, images, **options))
        try:
            return self._answer(call)
        finally:
            call.cancel()  # after Ctrl-C, the server would work on

    @contextmanager
    def stream(
        self, prompt: Prompt, images: Images = (), **options: Unpack[Options]
    ) -> Iterator[Iterator[Piece]]:
        """Gives the answer's pieces to a `with` block. Leaving the block cancels the request."""
        request = request_message(Request(prompt, images, **options))
        call = self._stub.GenerateStream(
            api.GenerateStreamRequest(request=request),
            **self._connection.call_arguments(options.get("timeout")),
        )
        pieces = _Pieces(call, self.address)
        try:
            yield pieces
        finally:
            pieces.cancel(stream_left())

    def generate_all(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        concurrency: int = 64,
        **options: Unpack[Options],
    ) -> list[Answer | Error]:
        """Each prompt's answer or error, in order. A Request's own options override `options`."""
        results: dict[int, Answer | Error] = {}
        running: dict[Any, int] = {}
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()  # holds only calls in `running`

        def collect_one() -> None:
            call = ended.get()  # each call ends by its deadline
            index = running.pop(call)
            try:
                results[index] = self._answer(call)
            except Error as error:
                results[index] = detached(error)

        try:
            for index, request in enumerate(requests_of(prompts, options, concurrency)):
                if len(running) == concurrency:
                    collect_one()
                try:
                    call = self._start(request)
                except Error as error:
                    results[index] = detached(error)
                else:
                    running[call] = index
                    call.add_done_callback(ended.put)
            while running:
                collect_one()
        finally:
            for call in running:
                call.cancel()
        return [results[index] for index in range(len(results))]

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        arguments = self._connection.call_arguments(timeout)
        with client_errors(self.address):
            return read_model_info(self._stub.GetModelInfo(api.GetModelInfoRequest(), **arguments))

    def close(self) -> None:
        """Cancels the calls that still run."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @cached_property
    def _channel(self) -> grpc.Channel:
        """Made at the first call, so that forks can inherit a client that is still unused."""
        return self._connection.channel()

    @property
    def _stub(self) -> InferenceServiceStub:
        return InferenceServiceStub(self._channel)

    def _start(self, request: Request) -> Any:
        arguments = self._connection.call_arguments(request.options.get("timeout"))
        return self._stub.Generate.future(request_message(request), **arguments)

    def _answer(self, call: Any) -> Answer:
        with client_errors(self.address):
            return read_answer(call.result())
