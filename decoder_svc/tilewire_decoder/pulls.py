"""Fetches one request's tiles from the encoders that hold them, and again when one is lost."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import aclosing
from itertools import groupby

from torch import Tensor

from tilewire.errors import PeerLostError, Reason, RequestError
from tilewire.internal.v1.decoder_pb2 import Assignment, GenerateResponse, NeedTiles, Start
from tilewire.serving import tracing
from tilewire.serving.status import as_request_error
from tilewire_decoder.encoders import Encoders
from tilewire_decoder.scheduling.request import Request

_RESTAGINGS = 8
_REASSIGN_SECONDS = 300.0  # the gateway may first have to try the image alone


class Pulls:
    def __init__(
        self,
        start: Start,
        request: Request,
        encoders: Encoders,
        deliver: Callable[[int, Tensor], None],
        post: Callable[[GenerateResponse | RequestError], None],
    ) -> None:
        self._request = request
        self._encoders = encoders
        self._deliver = deliver
        self._post = post
        self._image_keys = {span.image: span.image_key for span in start.spans}
        self._holders = {each.image: each.encoders for each in start.assignments}
        self._reassigned: dict[int, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._variables = contextvars.copy_context()  # the call's, though the engine starts pulls
        if any(tile.index >= len(self._holders.get(tile.image, ())) for tile in request.tiles):
            raise RequestError(
                Reason.MISMATCH, "a tile has no encoder; run the same version of every tier"
            )

    def start(self, tiles: range) -> None:
        """`tiles` index the request's, and are of one image."""
        self._spread(tiles, asyncio.Event(), leads=True, restagings=0)

    def abandon(self) -> None:
        for task in self._tasks:
            task.cancel()

    def reassign(self, assignment: Assignment) -> None:
        if waiting := self._reassigned.pop(assignment.image, None):
            self._holders[assignment.image] = assignment.encoders
            waiting.set()

    def _spread(
        self, tiles: Iterable[int], decoded: asyncio.Event, leads: bool, restagings: int
    ) -> None:
        for holder, run in groupby(tiles, self._holder_of):
            pull = self._pull(holder, deque(run), decoded, leads, restagings)
            task = asyncio.create_task(pull, context=self._variables.copy())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            leads = False

    def _holder_of(self, index: int) -> str:
        tile = self._request.tiles[index]
        return self._holders[tile.image][tile.index]

    async def _pull(
        self, holder: str, missing: deque[int], decoded: asyncio.Event, leads: bool, restagings: int
    ) -> None:
        """Only the leader goes before the image has decoded: a fatal one then ends one encoder."""
        image = self._request.tiles[missing[0]].image
        try:
            if not leads:
                await decoded.wait()
            try:
                await self._fetch(holder, image, missing, decoded)
            except RequestError as error:
                may_pass = error.reason in (Reason.NOT_STAGED, Reason.UNAVAILABLE)
                if not may_pass or restagings == _RESTAGINGS:
                    raise
                await self._restage(image, holder if isinstance(error, PeerLostError) else "")
                self._spread(missing, decoded, leads, restagings + 1)
        except Exception as error:
            self._post(as_request_error(error, "decoder").about_image(image))

    async def _fetch(
        self, holder: str, image: int, missing: deque[int], decoded: asyncio.Event
    ) -> None:
        tiles = [self._request.tiles[index] for index in missing]
        ahead = max(0, missing[0] - self._request.consumed)
        pull = self._encoders.pull(holder, self._image_keys[image], tiles, ahead, decoded.set)
        with tracing.stage("pull_tiles"):
            async with aclosing(pull):
                async for embeddings in pull:
                    decoded.set()
                    self._deliver(missing.popleft(), embeddings)

    async def _restage(self, image: int, unreachable: str) -> None:
        if image not in self._reassigned:
            self._reassigned[image] = asyncio.Event()
            need = NeedTiles(image=image, unreachable_encoder=unreachable)
            self._post(GenerateResponse(need_tiles=need))
        try:
            await asyncio.wait_for(self._reassigned[image].wait(), _REASSIGN_SECONDS)
        except TimeoutError:
            raise RequestError(
                Reason.TIMEOUT,
                f"it was not staged again within {_REASSIGN_SECONDS:.0f} s; try again",
            ) from None
