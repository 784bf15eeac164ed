"""The towers' attention and prefill through flash-attn, where that is installed."""

import logging
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from tilewire_kernels.paging import BLOCK_SIZE, KvCache, PagedBatch

logger = logging.getLogger(__name__)


class FlashAttention2:
    """It takes pages only in multiples of 256 tokens, so contexts are first laid end to end.

    That copy is small beside a prefill's arithmetic. Larger pages would cost every request memory
    and prefix cache hits.
    """

    name, module, generations = "flash-attn 2", "flash_attn", range(8, 13)

    def __init__(self, library: ModuleType) -> None:
        self._library = library
        # Every layer of a step gets the same batch.
        self._batch: PagedBatch | None = None
        self._indices: tuple[Tensor, ...] = ()

    def handles(self, head_dim: int) -> bool:
        return head_dim % 8 == 0 and head_dim <= 256

    def tile_attention(self, qkv: Tensor, tiles: int, heads: int) -> Tensor:
        queries, keys, values = qkv.view(tiles, len(qkv) // tiles, 3, heads, -1).unbind(2)
        mixed = self._library.flash_attn_func(queries, keys, values)
        # Early releases of version 3 return the softmax's normalizers too.
        return (mixed if isinstance(mixed, Tensor) else mixed[0]).reshape(len(qkv), -1)

    def prefill(self, queries: Tensor, cache: KvCache, batch: PagedBatch) -> Tensor:
        """For the runs after the decodes: [their tokens, heads, head_dim]."""
        if batch is not self._batch:
            self._batch, self._indices = batch, self._index(batch)
        runs = batch.runs[batch.decodes :]
        return self._prefill(
            queries[batch.decodes :],
            cache.keys.permute(0, 3, 1, 2),  # [blocks, BLOCK_SIZE, kv_heads, head_dim]
            cache.values.transpose(1, 2),
            (max(end - start for start, end in runs), max(end for _, end in runs)),
        )

    def _index(self, batch: PagedBatch) -> tuple[Tensor, ...]:
        starts, lengths, tables = _prompts(batch)
        context_starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        total = sum(end for _, end in batch.runs[batch.decodes :])
        owners = torch.repeat_interleave(lengths, output_size=total)
        positions = torch.arange(total, device=lengths.device) - context_starts[owners]
        blocks = tables[owners, positions // BLOCK_SIZE]
        return starts.int(), context_starts.int(), blocks, positions % BLOCK_SIZE

    def _prefill(
        self, queries: Tensor, keys: Tensor, values: Tensor, longest: tuple[int, int]
    ) -> Tensor:
        starts, context_starts, blocks, offsets = self._indices
        keys, values = (part[blocks, offsets].contiguous() for part in (keys, values))
        mixed: Tensor = self._library.flash_attn_varlen_func(
            queries, keys, values, starts, context_starts, *longest, causal=True
        )
        return mixed


class FlashAttention3(FlashAttention2):
    """For Hopper. It reads pages of any size in place."""

    name, module, generations = "flash-attn 3", "flash_attn_interface", range(9, 10)

    def _index(self, batch: PagedBatch) -> tuple[Tensor, ...]:
        return tuple(each.int() for each in _prompts(batch))

    def _prefill(
        self, queries: Tensor, keys: Tensor, values: Tensor, longest: tuple[int, int]
    ) -> Tensor:
        starts, lengths, tables = self._indices
        mixed: Tensor = self._library.flash_attn_with_kvcache(
            queries,
            keys,
            values,
            cache_seqlens=lengths,
            page_table=tables,
            cu_seqlens_q=starts,
            max_seqlen_q=longest[0],
            causal=True,
        )
        return mixed


def _prompts(batch: PagedBatch) -> tuple[Tensor, Tensor, Tensor]:
    skip = batch.decodes
    return batch.query_starts[skip:] - skip, batch.context_lengths[skip:], batch.block_tables[skip:]


def find_flash_attention(generation: int, dtype: torch.dtype) -> FlashAttention2 | None:
    """The newest that is installed and runs on a chip of this major compute capability."""
    for version in FlashAttention3, FlashAttention2:
        if (
            dtype != torch.float32
            and generation in version.generations
            and find_spec(version.module)
        ):
            try:
                library = import_module(version.module)
            except ImportError as error:  # usually built for another torch
                logger.warning("%s is installed but does not load (%s)", version.name, error)
                continue
            if hasattr(library, "flash_attn_func"):  # version 4 alone leaves an empty namespace
                return version(library)
    return None
