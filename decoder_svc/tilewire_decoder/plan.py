"""A step as plain numbers: all that the other ranks are told. They decide nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

from torch import Tensor

from tilewire_decoder.scheduling.request import PENDING, Request
from tilewire_decoder.scheduling.step import Step
from tilewire_kernels.paging import BLOCK_SIZE

EMBEDDED = -1  # in place of a token whose row comes from a tile
LAST_SAMPLES = -2  # less i: the token in row i of the last step's samples, still on the device


@dataclass(frozen=True)
class Plan:
    number: int
    tokens: Sequence[int]  # empty in a heartbeat
    sampled_rows: Sequence[int]
    runs: Sequence[tuple[int, int, Sequence[int]]]  # (start, end, blocks) of each chunk

    @classmethod
    def of(
        cls, number: int, step: Step, last_rows: Mapping[Request, int]
    ) -> tuple[Self, list[tuple[int, Tensor]]]:
        """Also returns the embeddings, each with its first row. They stay on rank 0."""
        tokens: list[int] = []
        sampled_rows, inlays = [], []
        for chunk in step:
            own = chunk.request.tokens[chunk.start : chunk.end]
            if own[-1] == PENDING:
                own[-1] = LAST_SAMPLES - last_rows[chunk.request]
            for inlay in chunk.inlays:
                own[inlay.offset : inlay.offset + inlay.rows] = [EMBEDDED] * inlay.rows
                rows = inlay.embeddings[inlay.first : inlay.first + inlay.rows]
                inlays.append((len(tokens) + inlay.offset, rows))
            tokens += own
            if chunk.samples:
                sampled_rows.append(len(tokens) - 1)
        runs = [(c.start, c.end, c.blocks[: -(-c.end // BLOCK_SIZE)]) for c in step]
        return cls(number, tokens, sampled_rows, runs), inlays

    def pack(self) -> list[int]:
        numbers = [self.number, len(self.tokens), len(self.sampled_rows), len(self.runs)]
        numbers += [*self.tokens, *self.sampled_rows]
        for start, end, blocks in self.runs:
            numbers += [start, end, len(blocks), *blocks]
        return numbers

    @classmethod
    def unpack(cls, numbers: Sequence[int]) -> Self:
        stream = iter(numbers)

        def take(count: int) -> list[int]:
            return list(islice(stream, count))

        number, tokens, sampled_rows, runs = take(4)
        return cls(
            number,
            take(tokens),
            take(sampled_rows),
            [(next(stream), next(stream), take(next(stream))) for _ in range(runs)],
        )
