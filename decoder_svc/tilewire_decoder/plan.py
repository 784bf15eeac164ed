"""A step as plain numbers: all that the other ranks are told. They decide nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

from tilewire_decoder.scheduling.step import Step
from tilewire_kernels.paging import BLOCK_SIZE

EMBEDDED = -1  # in place of a token whose row comes from a tile


@dataclass(frozen=True)
class Plan:
    number: int
    tokens: Sequence[int]  # empty in a heartbeat
    sampled_rows: Sequence[int]
    runs: Sequence[tuple[int, int, Sequence[int]]]  # (start, end, blocks) of each chunk

    @classmethod
    def of(cls, number: int, step: Step) -> Self:
        tokens: list[int] = []
        sampled_rows = []
        for chunk in step:
            own = chunk.request.tokens[chunk.start : chunk.end]
            for inlay in chunk.inlays:
                own[inlay.offset : inlay.offset + inlay.rows] = [EMBEDDED] * inlay.rows
            tokens += own
            if chunk.samples:
                sampled_rows.append(len(tokens) - 1)
        runs = [(c.start, c.end, c.blocks[: -(-c.end // BLOCK_SIZE)]) for c in step]
        return cls(number, tokens, sampled_rows, runs)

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
