"""Keeps one request's images staged on encoders while its decoder may pull them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from tilewire.errors import PeerLostError, Reason, RequestError
from tilewire.hashing import digest
from tilewire.internal.v1.decoder_pb2 import Assignment, NeedTiles
from tilewire.internal.v1.encoder_pb2 import StageRequest, StageResponse
from tilewire.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from tilewire.serving import tracing
from tilewire.serving.replicas import Replica
from tilewire_gateway import metrics
from tilewire_gateway.quarantine import Quarantine
from tilewire_gateway.routing import Router

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_TRIES = 8


@dataclass
class Image:
    message: StageRequest  # still without an encoder's share
    tiles: int
    is_suspect: bool = False
    holders: list[str] = field(default_factory=list)  # for each tile
    holds: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # by encoder
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @cached_property
    def identity(self) -> bytes:
        """Unsalted, so that a new salt does not get a fatal file a new try."""
        return digest(self.message.data)

    def is_held_by(self, encoder: str) -> bool:
        return encoder in self.holds and not (
            (hold := self.holds[encoder]).done() or hold.cancelling()
        )


class StagedImages:
    """Shared by a request's answers, and staged for as long as one of them waits for its prefill.

    It keeps the bytes after `release`, since a preempted or resumed answer needs its tiles again.
    """

    def __init__(
        self,
        images: Sequence[Image],
        router: Router,
        quarantine: Quarantine,
        deadline: float,
        answers: int,
    ) -> None:
        self._images = images
        self._router = router
        self._quarantine = quarantine
        self._deadline = deadline
        self._waiting = set(range(answers))
        self._tiles = sum(image.tiles for image in images)

    async def assign(self, answer: int, decoder: Replica, admitted: bool) -> list[Assignment]:
        self._waiting.add(answer)
        if not self._images:
            return []
        with tracing.stage("stage_images"):
            return await _all(self._place(i, decoder, admitted) for i in range(len(self._images)))

    async def reassign(self, answer: int, decoder: Replica, need: NeedTiles) -> Assignment:
        self._waiting.add(answer)
        image = self._images[need.image]
        if lost := need.unreachable_encoder:
            metrics.FAILOVERS.labels("encoder").inc()
            logger.info("image %d lost its encoder, and goes to another", need.image + 1)
            image.is_suspect = True
            if lost in (reached := decoder.info.decoder.encoders):  # until its next report
                reached.remove(lost)
        return await self._place(need.image, decoder, admitted=True)

    def let_go(self, answer: int) -> None:
        if answer in self._waiting:
            self._waiting.remove(answer)
            if not self._waiting:
                self.release()

    def release(self) -> None:
        for image in self._images:
            while image.holds:
                image.holds.popitem()[1].cancel()

    async def _place(self, index: int, decoder: Replica, admitted: bool) -> Assignment:
        image = self._images[index]
        try:
            async with image.turn:
                usable = {encoder.id for encoder in self._router.encoders_of(decoder)}
                holders = set(image.holders)
                if not (holders and holders <= usable and all(map(image.is_held_by, holders))):
                    await self._spread(image, decoder, admitted)
        except RequestError as error:
            raise error.about_image(index) from error
        return Assignment(image=index, encoders=image.holders)

    async def _spread(self, image: Image, decoder: Replica, admitted: bool) -> None:
        for tries_left in reversed(range(_TRIES)):
            if self._quarantine:
                self._quarantine.check(image.identity)
            shares = self._router.shares(image.message.image_key, image.tiles, decoder, admitted)
            # An encoder that has the image can give any of its tiles, so each is sent it once.
            counts: dict[Replica, range] = {}
            for share, encoder in shares:
                first = counts.get(encoder, range(share.start, share.start))
                counts[encoder] = range(first.start, first.stop + len(share))
            try:
                if image.is_suspect:
                    await self._stage(image, *next(iter(counts.items())), admitted)
                    image.is_suspect = False
                new = [each for each in counts.items() if not image.is_held_by(each[0].id)]
                await _all(self._stage(image, *each, admitted) for each in new)
            except RequestError as error:
                if error.reason not in (Reason.UNAVAILABLE, Reason.OVERLOADED) or not tries_left:
                    raise
            else:
                image.holders = [encoder.id for share, encoder in shares for _ in share]
                return

    async def _stage(self, image: Image, encoder: Replica, share: range, admitted: bool) -> None:
        message = StageRequest(
            first_tile=share.start,
            tile_count=len(share),
            request_tiles=self._tiles,
            admitted=admitted,
            suspect=image.is_suspect,
        )
        message.MergeFrom(image.message)
        if earlier := image.holds.get(encoder.id):
            earlier.cancel()
        staged: asyncio.Future[RequestError | None] = asyncio.Future()
        hold = asyncio.create_task(self._hold(image, encoder, message, staged))
        hold.add_done_callback(lambda _: _settle(staged, _let_go()))
        image.holds[encoder.id] = hold
        try:
            if error := await staged:
                raise error
        except BaseException:
            hold.cancel()
            raise

    async def _hold(
        self,
        image: Image,
        encoder: Replica,
        message: StageRequest,
        staged: asyncio.Future[RequestError | None],
    ) -> None:
        """Once the image is staged, it is for the decoder to notice that this call has ended."""
        call = EncoderServiceStub(encoder.channel).Stage(
            message, timeout=self._deadline - time.monotonic(), metadata=tracing.outgoing()
        )
        alone = False
        try:
            with encoder.calling(call), encoder.loaded_with(message.tile_count):
                while isinstance(reply := await call.read(), StageResponse):
                    if not (alone := reply.alone):
                        _settle(staged, None)
        except RequestError as error:
            if alone and isinstance(error, PeerLostError):
                logger.warning("an image is quarantined: the encoder was lost while decoding it")
                error = self._quarantine.add(image.identity, "encoder")
            _settle(staged, error)


def _settle(staged: asyncio.Future[RequestError | None], outcome: RequestError | None) -> None:
    if not staged.done():
        staged.set_result(outcome)


def _let_go() -> RequestError:
    return RequestError(Reason.UNAVAILABLE, "the encoder did not keep it; try again")


async def _all(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
