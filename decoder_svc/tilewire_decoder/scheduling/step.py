"""What the model is to compute next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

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

    @property
    def is_last(self) -> bool:
        """Whether the token that it samples is the last that max_tokens allows."""
        return self.end + 1 >= self.request.prompt_length + self.request.sampling.max_tokens

    @classmethod
    def of(cls, request: Request, count: int) -> Self:
        start, end = request.computed, request.computed + count
        samples = end == len(request.tokens)
        if request.consumed == request.reserved:
            return cls(request, start, end, request.blocks, (), samples)
        inlays = []
        for index in range(request.consumed, request.reserved):
            tile = request.tiles[index]
            if tile.offset >= end:
                break
            low, high = max(start, tile.offset), min(end, tile.end)
            inlays.append(Inlay(low - start, request.arrived[index], low - tile.offset, high - low))
        return cls(request, start, end, request.blocks, inlays, samples)


Step = Sequence[Chunk]
