"""One Generate call: carries a request's messages between the engine and its gateway."""

import asyncio
import contextvars
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.decoder_pb2 import (
    Alone,
    GenerateRequest,
    GenerateResponse,
    NeedSpellings,
    Start,
)
from tilewire.serving import tracing
from tilewire.serving.status import Context
from tilewire.v1.inference_pb2 import FinishReason
from tilewire_decoder.encoders import Encoders
from tilewire_decoder.engine import Engine
from tilewire_decoder.pulls import Pulls
from tilewire_decoder.sampler import Sample
from tilewire_decoder.scheduling.request import Request

if TYPE_CHECKING:
    from tilewire_decoder.grammars.compiler import Compiler

_SPELLINGS_SECONDS = 60.0
# A message becomes one line of JSON, and some clients read lines of only 64 KiB.
_MERGED_TOKENS, _MERGED_LOGPROBS = 32, 64


class Call:
    def __init__(
        self, start: Start, request: Request, context: Context, engine: Engine, encoders: Encoders
    ) -> None:
        self._start = start
        self._request = request
        self._context = context
        self._engine = engine
        self._pulls = Pulls(start, request, encoders, partial(engine.deliver, request), self._post)
        # Tokens merge while the gateway is behind, so this stays within max_tokens.
        self._outbox: deque[GenerateResponse | RequestError] = deque()
        logprobs_each = 1 + (request.sampling.logprobs or 0)
        self._most_merged = min(_MERGED_TOKENS, _MERGED_LOGPROBS // logprobs_each)
        self._has_mail = asyncio.Event()
        self._spellings: asyncio.Future[Sequence[bytes]] = asyncio.Future()
        self._noted = asyncio.Event()
        self._variables = contextvars.copy_context()
        self._stage, self._since = "queue", time.monotonic()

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
            with self._engine.serving(self._request, self, start.admitted):
                await self._write()
        finally:
            # An answer often ends by the gateway hanging up: at a stop string, or on reading the
            # last token before its write has returned here.
            self._enter("", completed=self._stage == "decode", error=sys.exception())
            reader.cancel()
            self.abandon_pulls()
            self._noted.set()

    def begin(self) -> None:
        self._enter("prefill")

    async def announce(self, alone: bool) -> None:
        self._noted.clear()
        self._post(GenerateResponse(alone=Alone(begins=alone)))
        await self._noted.wait()

    def pull(self, tiles: range) -> None:
        self._pulls.start(tiles)

    def abandon_pulls(self) -> None:
        self._pulls.abandon()

    def emit(self, sample: Sample, finish_reason: FinishReason.ValueType) -> None:
        last = self._outbox[-1] if self._outbox else None
        most = self._most_merged
        if not (isinstance(last, GenerateResponse) and 0 < len(last.tokens.token_ids) < most):
            self._post(last := GenerateResponse())
        last.tokens.token_ids.append(sample.token)
        if sample.logprobs is not None:
            last.tokens.logprobs.append(sample.logprobs)
        last.tokens.cached_tokens = self._request.cached_tokens or 0
        last.tokens.finish_reason = finish_reason
        if self._stage == "prefill":
            self._enter("decode")
        self.abandon_pulls()  # the prompt is done, even if the prefix cache overtook a pull

    def fail(self, error: RequestError) -> None:
        self._post(error)

    def _enter(
        self, stage: str, completed: bool = True, error: BaseException | None = None
    ) -> None:
        now = time.monotonic()
        self._variables.run(tracing.stage_ended, self._stage, now - self._since, completed, error)
        self._stage, self._since = stage, now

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
            if message.HasField("reassign"):
                self._pulls.reassign(message.reassign)
            elif message.HasField("noted"):
                self._noted.set()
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
