"""The image files that gateways have staged, each for as long as a gateway holds it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.encoder_pb2 import StageRequest


class Staging:
    def __init__(self, capacity_bytes: int) -> None:
        self.used_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._images: dict[bytes, StageRequest] = {}
        self._holders: Counter[bytes] = Counter()

    def get(self, image_key: bytes) -> StageRequest:
        if image_key not in self._images:
            raise RequestError(Reason.NOT_STAGED, "it is not staged on its encoder; try again")
        return self._images[image_key]

    @contextmanager
    def hold(self, image: StageRequest) -> Iterator[None]:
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
        self._images.setdefault(key, image)
        self._holders[key] += 1
        self.used_bytes += size
        try:
            yield
        finally:
            self.used_bytes -= size
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key], self._images[key]
