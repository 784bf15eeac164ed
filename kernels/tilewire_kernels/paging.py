"""The paged KV cache, and where a flat batch of tokens sits in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

BLOCK_SIZE = 32  # tokens; native/attention.h has the same figure


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values. Only the kernels that made it know the layout."""

    keys: Tensor
    values: Tensor
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class PagedBatch:
    """Runs of tokens from several sequences, end to end. All int64."""

    slots: Tensor  # [tokens], block * BLOCK_SIZE + offset
    query_starts: Tensor  # [sequences + 1]
    context_lengths: Tensor  # [sequences], the new tokens included
    block_tables: Tensor  # [sequences, most blocks]

    @classmethod
    def of(cls, runs: Sequence[tuple[int, int, Sequence[int]]], device: torch.device) -> Self:
        """Each run is (first token, end token, the sequence's blocks)."""
        tables = np.zeros((len(runs), max(len(blocks) for *_, blocks in runs)), np.int64)
        for table, (*_, blocks) in zip(tables, runs, strict=True):
            table[: len(blocks)] = blocks
        slots = [
            blocks[token // BLOCK_SIZE] * BLOCK_SIZE + token % BLOCK_SIZE
            for start, end, blocks in runs
            for token in range(start, end)
        ]
        starts = [0, *accumulate(end - start for start, end, _ in runs)]
        lengths = [end for _, end, _ in runs]
        arrays = (np.asarray(values, np.int64) for values in (slots, starts, lengths, tables))
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))
