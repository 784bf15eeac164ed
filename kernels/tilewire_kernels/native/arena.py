"""Memory for weights, in huge pages where the system has them: a step reads them all in order."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_CHUNK_BYTES, _LINE_BYTES = 64 << 20, 64


class Arena:
    """A chunk takes memory only where it is written, and is freed with its last tensor."""

    def __init__(self) -> None:
        self._rest = self._rest_before = torch.empty(0, dtype=torch.uint8)

    def words(self, *shape: int) -> Tensor:
        size = 4 * math.prod(shape)
        if size > len(self._rest):
            chunk = mmap.mmap(-1, max(size, _CHUNK_BYTES), access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(chunk, dtype=torch.uint8)
        self._rest_before = self._rest
        taken, self._rest = self._rest[:size], self._rest[size + -size % _LINE_BYTES :]
        return taken.view(torch.int32).view(shape)

    def take_back_last(self) -> None:
        """The next words will overwrite the last."""
        self._rest = self._rest_before
