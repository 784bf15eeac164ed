"""One Generate call: pulls its request's tiles, and carries messages to and from its gateway."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.decoder_pb2 import (
    GenerateRequest,
    GenerateResponse,
    NeedSpellings,
    NeedTiles,
    Start,
)
from tilewire.serving.status import Context, as_request_error
from tilewire.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, TokenLogprobs
from tilewire_decoder.encoders import Encoders
from tilewire_decoder.engine import Engine
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.scheduler import Output

if TYPE_CHECKING:
    from tilewire_decoder.grammars.compiler import Compiler

_RESTAGINGS = 3
_REASSIGN_SECONDS = _SPELLINGS_SECONDS = 60.0


class Call:
    def __init__(
        self, start: Start, request: Request, context: Context, engine: Engine, encoders: Encoders
    ) -> None:
        self._start = start
        self._request = request
        self._context = context
        self._engine = engine
        self._encoders = encoders
        self._image_keys = {span.image: span.image_key for span in start.spans}
        self._holders = {span.image: span.encoder for span in start.spans}
        self._reassigned = {span.image: asyncio.Event() for span in start.spans}
        self._pulls: set[asyncio.Task[None]] = set()
        # Tokens merge while the gateway is behind, so this stays within max_tokens.
        self._outbox: deque[GenerateResponse | RequestError] = deque()
        self._has_mail = asyncio.Event()
        self._spellings: asyncio.Future[Sequence[bytes]] = asyncio.Future()

    async def run(
        self, incoming: AsyncIterator[GenerateRequest], compiler: Callable[[], "Compiler"]
    ) -> None:
        reader, start = asyncio.create_task(self._read(incoming)), self._start
        try:
            if self._request.sampling.structured_outputs is not None:
                self._request.grammar = await compiler().grammar(
                    self._request.sampling,
                    start.cache_salt,
                    start.spellings_key,
                    self._ask_for_spellings,
                )
            with self._engine.serving(self._request, self):
                await self._write()
        finally:
            reader.cancel()
            self.abandon_pulls()

    def pull(self, tiles: range) -> None:
        task = asyncio.create_task(self._pull(tiles))
        self._pulls.add(task)
        task.add_done_callback(self._pulls.discard)

    def abandon_pulls(self) -> None:
        for task in self._pulls:
            task.cancel()

    def emit(self, output: Output, logprobs: TokenLogprobs | None) -> None:
        last = self._outbox[-1] if self._outbox else None
        if not (isinstance(last, GenerateResponse) and last.HasField("tokens")):
            self._post(last := GenerateResponse())
        last.tokens.token_ids.append(output.token)
        if logprobs is not None:
            last.tokens.logprobs.append(logprobs)
        last.tokens.cached_tokens = self._request.cached_tokens or 0
        if output.stopped or output.at_length:
            last.tokens.finish_reason = (
                FINISH_REASON_STOP if output.stopped else FINISH_REASON_LENGTH
            )
        self.abandon_pulls()  # the prompt is done, even if the prefix cache overtook a pull

    def fail(self, error: RequestError) -> None:
        self._post(error)

    def _post(self, mail: GenerateResponse | RequestError) -> None:
        self._outbox.append(mail)
        self._has_mail.set()

    async def _write(self) -> None:
        while True:
            await self._has_mail.wait()
            self._has_mail.clear()
            while self._outbox:
                mail = self._outbox.popleft()
                if isinstance(mail, RequestError):
                    raise mail
                await self._context.write(mail)
                if mail.tokens.finish_reason:
                    return

    async def _read(self, incoming: AsyncIterator[GenerateRequest]) -> None:
        async for message in incoming:
            if message.HasField("reassign") and (image := message.reassign.image) in self._holders:
                self._holders[image] = message.reassign.encoder
                self._reassigned[image].set()
            elif message.HasField("spellings") and not self._spellings.done():
                self._spellings.set_result(message.spellings.tokens)

    async def _ask_for_spellings(self) -> Sequence[bytes]:
        await self._context.write(GenerateResponse(need_spellings=NeedSpellings()))
        try:
            return await asyncio.wait_for(self._spellings, _SPELLINGS_SECONDS)
        except TimeoutError:
            raise RequestError(
                Reason.TIMEOUT,
                f"the gateway did not send its tokens within {_SPELLINGS_SECONDS:.0f} s; try again",
            ) from None

    async def _pull(self, wanted: range) -> None:
        image = self._request.tiles[wanted.start].image
        try:
            await self._pull_with_restaging(image, deque(wanted))
        except Exception as error:
            self.fail(as_request_error(error, "decoder").about_image(image))

    async def _pull_with_restaging(self, image: int, missing: deque[int]) -> None:
        for restagings_left in range(_RESTAGINGS, -1, -1):
            holder = self._holders[image]
            tiles = [self._request.tiles[index] for index in missing]
            pull = self._encoders.pull(
                holder, self._image_keys[image], tiles, self._context.time_remaining()
            )
            try:
                async with aclosing(pull):
                    async for embeddings in pull:
                        self._engine.deliver(self._request, missing.popleft(), embeddings)
                return
            except RequestError as error:
                if not restagings_left or error.reason not in (
                    Reason.NOT_STAGED,
                    Reason.UNAVAILABLE,
                ):
                    raise
                await self._restage(image, holder if error.reason is Reason.UNAVAILABLE else "")

    async def _restage(self, image: int, unreachable: str) -> None:
        self._reassigned[image].clear()
        self._post(
            GenerateResponse(need_tiles=NeedTiles(image=image, unreachable_encoder=unreachable))
        )
        try:
            await asyncio.wait_for(self._reassigned[image].wait(), _REASSIGN_SECONDS)
        except TimeoutError:
            raise RequestError(
                Reason.TIMEOUT,
                f"it was not staged again within {_REASSIGN_SECONDS:.0f} s; try again",
            ) from None
