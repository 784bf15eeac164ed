"""The paged KV cache, and where a flat batch of tokens sits in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np
from torch import Tensor

from tilewire_kernels.transfers import Transfers

BLOCK_SIZE = 32  # tokens; native/pages.h has the same figure

Run = tuple[int, int, Sequence[int]]  # first token, end token, the sequence's blocks


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values. Their order in memory is up to the kernels that made them."""

    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK_SIZE]
    values: Tensor  # [blocks, kv_heads, BLOCK_SIZE, head_dim]
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class PagedBatch:
    """Runs of tokens from several sequences, end to end. The tensors are int64."""

    positions: Tensor  # [tokens], in their own sequences
    slots: Tensor  # [tokens], block * BLOCK_SIZE + offset
    query_starts: Tensor  # [sequences + 1]
    context_lengths: Tensor  # [sequences], the new tokens included
    block_tables: Tensor  # [sequences, most blocks]
    runs: Sequence[tuple[int, int]]  # for the host
    decodes: int  # how many runs of one token come first

    @classmethod
    def of(cls, runs: Sequence[Run], transfers: Transfers) -> Self:
        tables = np.zeros((len(runs), max(len(blocks) for *_, blocks in runs)), np.int64)
        for table, (*_, blocks) in zip(tables, runs, strict=True):
            table[: len(blocks)] = blocks
        counts = [end - start for start, end, _ in runs]
        positions = np.fromiter(chain.from_iterable(range(*run[:2]) for run in runs), np.int64)
        owners = np.arange(len(runs)).repeat(counts)
        slots = tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        arrays: Sequence[Any] = (
            positions,
            slots,
            [0, *accumulate(counts)],
            [run[1] for run in runs],
            tables.ravel(),
        )

        # One upload. Each part starts at a multiple of 16 bytes, or Triton would compile again.
        starts = [0, *accumulate(len(array) + len(array) % 2 for array in arrays)]
        places = [slice(at, at + len(array)) for at, array in zip(starts, arrays, strict=False)]
        packed = np.zeros(starts[-1], np.int64)
        for place, array in zip(places, arrays, strict=True):
            packed[place] = array
        parts = list(map(transfers.upload(packed).__getitem__, places))
        return cls(
            positions=parts[0],
            slots=parts[1],
            query_starts=parts[2],
            context_lengths=parts[3],
            block_tables=parts[4].view(tables.shape),
            runs=[run[:2] for run in runs],
            decodes=next((i for i, count in enumerate(counts) if count > 1), len(runs)),
        )
