"""Keeps one request's images staged on encoders while its decoder may pull them."""

import asyncio
import time
from collections.abc import Sequence

import grpc

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.encoder_pb2 import StageRequest, StageResponse
from tilewire.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from tilewire.serving.status import status_as_errors
from tilewire_gateway.routing import Router


class StagedImages:
    """Shared by a request's answers, and staged for as long as one of them waits for its prefill.

    It keeps the bytes after `release`, since a preempted answer needs its tiles again.
    """

    def __init__(
        self, images: Sequence[StageRequest], router: Router, deadline: float, answers: int = 1
    ) -> None:
        self._images = images
        self._router = router
        self._deadline = deadline
        self._waiting = set(range(answers))
        self._calls: dict[int, grpc.aio.UnaryStreamCall[StageRequest, StageResponse]] = {}
        self._holders: dict[int, str] = {}
        self._turn = asyncio.Lock()
        self._unreachable: set[str] = set()

    async def stage_all(self) -> list[str]:
        """Returns each image's encoder."""
        stagings = [asyncio.create_task(self._stage(index)) for index in range(len(self._images))]
        try:
            return await asyncio.gather(*stagings)
        finally:
            for staging in stagings:
                staging.cancel()

    async def stage_again(self, answer: int, index: int, unreachable: str) -> str:
        self._waiting.add(answer)
        self._unreachable.add(unreachable)
        async with self._turn:
            call, holder = self._calls.get(index), self._holders[index]
            if call and not call.done() and holder not in self._unreachable:
                return holder  # another answer has seen to it
            return await self._stage(index)

    async def _stage(self, index: int) -> str:
        image, tried = self._images[index], set()
        while True:  # ends at the latest when an encoder fails this image a second time
            encoder = self._router.choose_encoder(
                image.image_key, image.vision_fingerprint, self._unreachable
            )
            name = encoder.info.replica_id
            if earlier := self._calls.get(index):
                earlier.cancel()
            stub = EncoderServiceStub(encoder.channel)
            self._calls[index] = stub.Stage(image, timeout=self._deadline - time.monotonic())
            try:
                with status_as_errors("encoder"):
                    await self._calls[index].read()
                self._holders[index] = name
                return name
            except RequestError as error:
                if error.reason is not Reason.UNAVAILABLE or name in tried:
                    raise error.about_image(index) from error
                self._unreachable.add(name)
                tried.add(name)

    def prefilled(self, answer: int) -> None:
        self._waiting.discard(answer)
        if not self._waiting:
            self.release()

    def release(self) -> None:
        while self._calls:
            self._calls.popitem()[1].cancel()
