"""Puts each image's bytes in place of its URL, within the request's limits."""

import asyncio
import base64
import re
import string
import time
from collections.abc import Callable

from tilewire.errors import Reason, RequestError
from tilewire.settings import GatewaySettings
from tilewire.v1.inference_pb2 import GenerateRequest, Image
from tilewire_gateway.checks import check_tile_budget
from tilewire_gateway.fetching import Fetcher
from tilewire_gateway.local_files import LocalFiles

_TO_PLAIN_BASE64 = str.maketrans("-_", "+/", string.whitespace)
# All that quoting makes of base64. urllib's `unquote` can take 50 times a text's size in memory.
_ESCAPES = {f"%{ord(c):02{case}}": c for c in "+/=" + string.whitespace for case in "Xx"}


class _Allowance:
    """Only for the event loop: a thread could still spend after its request has ended."""

    def __init__(self, limit: int, hold: Callable[[int], None]) -> None:
        self._limit = limit
        self._hold = hold
        self._used = 0

    def spend(self, size: int) -> None:
        self._used += size
        if self._used > self._limit:
            raise RequestError(
                Reason.REQUEST_TOO_LARGE,
                f"the request and its images are at least {self._used:,} bytes, over the limit of "
                f"{self._limit:,}; save the images smaller or raise --max-request-bytes",
            )
        self._hold(self._used)


class Media:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings.allowed_media_domains, settings.allowed_media_networks)
        self._files = LocalFiles(settings.allowed_local_media_path)

    async def aclose(self) -> None:
        await self._fetcher.aclose()

    async def load(
        self, request: GenerateRequest, hold: Callable[[int], None], deadline: float
    ) -> None:
        """`hold` is told the request's new size before it grows, and raises if there is no room."""
        allowance = _Allowance(self._settings.max_request_bytes, hold)
        allowance.spend(request.ByteSize())
        remote = await asyncio.to_thread(self._load_inline, request)
        seconds = min(self._settings.media_fetch_timeout, deadline - time.monotonic())

        async def fetch(index: int, image: Image) -> None:
            try:
                if image.url[:8].lower().startswith(("http://", "https://")):
                    image.data = await self._fetcher.fetch(image.url, allowance.spend, seconds)
                else:
                    image.data = await self._files.read(image.url, allowance.spend, seconds)
            except RequestError as error:
                raise error.about_image(index) from error

        fetches = [asyncio.create_task(fetch(index, image)) for index, image in remote.items()]
        try:
            await asyncio.gather(*fetches)
        finally:
            for task in fetches:
                task.cancel()

    def _load_inline(self, request: GenerateRequest) -> dict[int, Image]:
        """Returns the images that are still to be fetched or read."""
        images = [
            part.image for m in request.messages for part in m.parts if part.HasField("image")
        ]
        if len(images) > (most := self._settings.limit_mm_per_prompt):
            raise RequestError(
                Reason.INVALID_REQUEST,
                f"the request has {len(images):,} images, over the limit of {most:,}; "
                "send fewer or raise --limit-mm-per-prompt",
                "messages",
            )
        remote = {}
        for index, image in enumerate(images):
            try:
                check_tile_budget(image)
                if not image.HasField("url"):
                    continue
                if is_data_url(url := image.url):
                    image.data = read_data_url(url)
                else:
                    remote[index] = image
            except RequestError as error:
                raise error.about_image(index) from error
        return remote


def count_images(request: GenerateRequest) -> int:
    return sum(part.HasField("image") for m in request.messages for part in m.parts)


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError(
            Reason.INVALID_IMAGE, "a data URL must have the form data:image/jpeg;base64,..."
        )
    if "%" in payload:
        for escape, character in _ESCAPES.items():
            payload = payload.replace(escape, character)
    if "+" not in payload and "-" not in payload and _has_scattered_spaces(payload.strip()):
        raise RequestError(
            Reason.INVALID_IMAGE,
            "its base64 has scattered spaces and no +, as when a web form or query string has "
            "turned each + into a space; keep each + or write it as %2B",
        )
    digits = payload.translate(_TO_PLAIN_BASE64).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        message = f"it is not valid base64 ({error}); put only the encoded file after the comma"
        raise RequestError(Reason.INVALID_IMAGE, message) from None


def _has_scattered_spaces(text: str) -> bool:
    """As opposed to those that break or indent lines of one length."""
    if " " not in text or not (gap := re.search(r"\s+", text)):
        return False
    breaks = text[gap.start() :: gap.end()]
    return not breaks.isspace() or text.count(" ") != len(breaks) * gap[0].count(" ")
