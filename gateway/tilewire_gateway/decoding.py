"""One answer, from as many decoders as it takes: each goes on from the tokens of the last."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from tilewire.errors import PeerLostError, Reason, RequestError
from tilewire.internal.v1.decoder_pb2 import GenerateRequest, GenerateResponse, Start, Tokens
from tilewire.internal.v1.decoder_pb2_grpc import DecoderServiceStub
from tilewire.serving import tracing
from tilewire.serving.replicas import ANSWER_LOAD, Replica, send
from tilewire_gateway import metrics
from tilewire_gateway.preparing import Prepared
from tilewire_gateway.quarantine import Quarantine
from tilewire_gateway.routing import Router
from tilewire_gateway.staging import StagedImages

logger = logging.getLogger(__name__)

# Tokens to compute alone, by how many decoders were lost. At one more, the request fails.
_PROBATION = (0, 2, 64, 4096)
_TRIES = 32


class Decoding:
    def __init__(
        self,
        prepared: Prepared,
        index: int,
        images: StagedImages,
        router: Router,
        quarantine: Quarantine,
        deadline: float,
    ) -> None:
        self._prepared = prepared
        self._index = index
        self._images = images
        self._router = router
        self._quarantine = quarantine
        self._deadline = deadline
        self._losses = 0
        self._is_alone = False
        self._start = start = Start()
        start.CopyFrom(prepared.start)
        start.sampling.seed = (start.sampling.seed + index + 2**63) % 2**64 - 2**63
        start.admitted = index > 0  # with the first answer

    async def tokens(self, waits: bool) -> AsyncGenerator[Tokens, None]:
        """Yields until the caller leaves, which it does at a finish reason if not before.

        With `waits`, full queues delay it until its deadline, and do not refuse it. The same
        holds once its request is admitted, whose client may have a part of the answer already.
        """
        while True:
            try:
                async with aclosing(self._from_any_decoder()) as stream:
                    async for tokens in stream:
                        yield tokens
            except RequestError as error:
                may_wait = (waits or self._start.admitted) and time.monotonic() < self._deadline
                if error.reason is not Reason.OVERLOADED or not may_wait:
                    raise
            # Or waiters could fill an encoder with a few images each.
            if self._index or self._start.generated_token_ids:
                self._images.let_go(self._index)
            else:  # the other answers have not begun
                self._images.release()
            await self._router.wait_for_room(self._deadline)

    async def _from_any_decoder(self) -> AsyncGenerator[Tokens, None]:
        start, has_images = self._start, bool(self._prepared.images)
        for tries_left in reversed(range(_TRIES)):
            decoder = await self._router.patiently(self._choose, has_images, self._deadline)
            try:
                async with aclosing(self._attempt(decoder)) as stream:
                    async for tokens in stream:
                        yield tokens
            except PeerLostError as error:
                self._count_loss(error)
            except RequestError as error:
                if error.reason not in (Reason.UNAVAILABLE, Reason.OVERLOADED) or not tries_left:
                    raise
                if error.reason is Reason.UNAVAILABLE:  # as from a drain, so nobody is suspected
                    metrics.FAILOVERS.labels("decoder").inc(start.admitted)
                    start.admitted = True
                elif start.admitted and not decoder.refusal(admitted=True):
                    raise  # the encoders are full, and another decoder would not help
        raise RequestError(Reason.UNAVAILABLE, f"it was tried {_TRIES} times; try again later")

    @property
    def _size(self) -> int:
        return len(self._start.prompt_token_ids) + len(self._start.generated_token_ids)

    def _choose(self) -> Replica:
        prepared, admitted = self._prepared, self._start.admitted
        if self._quarantine:
            self._quarantine.check(prepared.identity)
        return self._router.decoder(
            prepared.conversation, self._size, bool(prepared.images), admitted
        )

    def _count_loss(self, error: PeerLostError) -> None:
        if self._is_alone:
            logger.warning("the request is quarantined: the decoder was lost in a step of its own")
            raise self._quarantine.add(self._prepared.identity, "decoder") from error
        self._losses += 1
        if self._losses == len(_PROBATION):
            raise RequestError(
                Reason.UNAVAILABLE,
                f"{self._losses} decoders were lost while they worked on this request; see their "
                "logs, and raise --stall-timeout if they are only slow",
            ) from error
        self._start.probation, self._start.admitted = _PROBATION[self._losses], True
        metrics.FAILOVERS.labels("decoder").inc()
        done = len(self._start.generated_token_ids)
        logger.info("the decoder was lost after %d tokens, and another goes on", done)

    async def _attempt(self, decoder: Replica) -> AsyncGenerator[Tokens, None]:
        start, self._is_alone = self._start, False
        with decoder.loaded_with(ANSWER_LOAD), ExitStack() as until_prefilled:
            until_prefilled.enter_context(decoder.loaded_with(self._size))
            assignments = await self._images.assign(self._index, decoder, start.admitted)
            del start.assignments[:]
            start.assignments.extend(assignments)
            call = DecoderServiceStub(decoder.channel).Generate(
                timeout=self._deadline - time.monotonic(), metadata=tracing.outgoing()
            )
            with decoder.calling(call, start.admitted):
                await send(call, GenerateRequest(start=start))
                while isinstance(message := await call.read(), GenerateResponse):
                    start.admitted = True
                    if message.HasField("tokens"):
                        until_prefilled.close()
                        self._images.let_go(self._index)
                        start.generated_token_ids.extend(message.tokens.token_ids)
                        start.probation = max(0, start.probation - len(message.tokens.token_ids))
                        yield message.tokens
                    else:
                        await send(call, await self._reply_to(message, decoder))
        raise PeerLostError("the decoder stopped in mid-answer; try again")

    async def _reply_to(self, message: GenerateResponse, decoder: Replica) -> GenerateRequest:
        if message.HasField("alone"):
            self._is_alone = message.alone.begins
            return GenerateRequest(noted=message.alone)
        if message.HasField("need_spellings"):
            assert self._prepared.speller is not None  # only a request with a form is asked
            return GenerateRequest(spellings=self._prepared.speller.message)
        assignment = await self._images.reassign(self._index, decoder, message.need_tiles)
        return GenerateRequest(reassign=assignment)
