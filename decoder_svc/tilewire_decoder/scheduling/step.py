"""What the model is to compute next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewire_decoder.scheduling.request import Request


@dataclass(frozen=True, slots=True)
class Inlay:
    """Some rows of a tile's embeddings, from `first` on, which go `offset` tokens into a chunk."""

    offset: int
    embeddings: Any
    first: int
    rows: int


@dataclass(slots=True)  # not frozen, which would make it four times as slow to build
class Chunk:
    """A run of one request's tokens: one to decode, or any part of a prompt.

    It stays valid if the request is cancelled while the step runs.
    """

    request: Request
    start: int
    end: int
    blocks: Sequence[int]
    inlays: Sequence[Inlay]
    samples: bool  # it ends at the last known token


def inlays_of(request: Request, start: int, end: int) -> list[Inlay]:
    inlays = []
    for index in range(request.consumed, request.reserved):
        tile = request.tiles[index]
        if tile.offset >= end:
            break
        low, high = max(start, tile.offset), min(end, tile.end)
        inlays.append(Inlay(low - start, request.arrived[index], low - tile.offset, high - low))
    return inlays


Step = Sequence[Chunk]
