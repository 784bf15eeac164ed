"""Room for embeddings that have been asked for and not yet prefilled."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tilewire_decoder.scheduling.request import Request


@dataclass(frozen=True)
class Pull:
    """Room is reserved: fetch these of `request.tiles`. They are consecutive in one image."""

    request: Request
    tiles: range


@dataclass(frozen=True)
class Abandon:
    """The request lost its room: stop fetching for it."""

    request: Request


class EmbeddingBuffer:
    """A request's room is always for its next tiles, so what arrives can always be used up."""

    def __init__(self, capacity_rows: int) -> None:
        self.capacity_rows = capacity_rows
        self.reserved_rows = 0
        self._orders: list[Pull | Abandon] = []

    def take_orders(self) -> Sequence[Pull | Abandon]:
        orders, self._orders = self._orders, []
        return orders

    def reserve(self, request: Request) -> bool:
        """Reserves in prompt order as far as room goes. True if no tile is left without."""
        while request.reserved < len(request.tiles):
            if not (count := self._next_that_fit(request)):
                return False
            tiles = range(request.reserved, request.reserved + count)
            self.reserved_rows += sum(request.tiles[index].rows for index in tiles)
            request.reserved = tiles.stop
            self._orders.append(Pull(request, tiles))
        return True

    def _next_that_fit(self, request: Request) -> int:
        # Each pull may cost the encoder a decode, so an image is split only if it can never fit.
        rest = request.tiles[request.reserved :]
        image = list(takewhile(lambda tile: tile.image == rest[0].image, rest))
        rows, free = sum(tile.rows for tile in image), self.capacity_rows - self.reserved_rows
        if rows <= free:
            return len(image)
        return free // image[0].rows if rows > self.capacity_rows else 0

    def deliver(self, request: Request, tile: int, embeddings: Any) -> None:
        if request.consumed <= tile < request.reserved:
            request.arrived[tile] = embeddings

    def follow(self, request: Request) -> None:
        """Frees the tiles that `request.computed` has passed, or starts over if it moved back."""
        first_needed = bisect_right(request.tiles, request.computed, key=lambda tile: tile.end)
        if first_needed < request.consumed:
            self.abandon(request)
            request.reserved = first_needed
        else:
            self._free(request, range(request.consumed, min(first_needed, request.reserved)))
            request.reserved = max(request.reserved, first_needed)
        request.consumed = first_needed

    def abandon(self, request: Request) -> None:
        if request.reserved > request.consumed:
            self._free(request, range(request.consumed, request.reserved))
            request.reserved = request.consumed
            self._orders.append(Abandon(request))

    def _free(self, request: Request, tiles: range) -> None:
        for index in tiles:
            self.reserved_rows -= request.tiles[index].rows
            request.arrived.pop(index, None)
