"""The image files that gateways have staged, each for as long as a gateway holds it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from math import ceil

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.encoder_pb2 import StageRequest
from tilewire.turns import bound_for, weight_of


class Staging:
    def __init__(self, capacity_bytes: int, capacity_tiles: int) -> None:
        self.used_bytes = 0
        self.tiles = Fraction()  # a very large request's tiles count for less than one each
        self.capacity_tiles = capacity_tiles
        self._capacity_bytes = capacity_bytes
        self._images: dict[bytes, StageRequest] = {}
        self._holders: Counter[bytes] = Counter()

    def get(self, image_key: bytes) -> StageRequest:
        if image_key not in self._images:
            raise RequestError(Reason.NOT_STAGED, "it is not staged on its encoder; try again")
        return self._images[image_key]

    @contextmanager
    def hold(self, image: StageRequest, uncached_tiles: int = 0) -> Iterator[None]:
        # Every holder's call keeps its own copy of the bytes alive, so each one counts.
        key, size = image.image_key, len(image.data)
        if size > self._capacity_bytes:
            raise RequestError(
                Reason.INVALID_IMAGE,
                f"its {size:,} bytes are more than the encoder's --max-staged-bytes of "
                f"{self._capacity_bytes:,}; save it smaller or raise that",
            )
        if self.used_bytes + size > self._capacity_bytes:
            raise RequestError(
                Reason.OVERLOADED,
                f"the encoder holds {self.used_bytes:,} bytes of images, and {size:,} more would "
                f"pass its limit of {self._capacity_bytes:,}; try again "
                "or raise --max-staged-bytes",
            )
        whole = max(1, image.request_tiles)
        tiles = Fraction(uncached_tiles * weight_of(whole, self.capacity_tiles), whole)
        if tiles and self.tiles + tiles > bound_for(self.capacity_tiles, image.admitted):
            raise RequestError(
                Reason.OVERLOADED,
                f"{ceil(self.tiles):,} tiles wait on the encoder, and {ceil(tiles):,} more would "
                f"pass its limit of {self.capacity_tiles:,}; try again, add encoders "
                "or raise --max-queued-tiles",
            )
        self._images.setdefault(key, image)
        self.tiles += tiles
        self._holders[key] += 1
        self.used_bytes += size
        try:
            yield
        finally:
            self.tiles -= tiles
            self.used_bytes -= size
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key], self._images[key]
