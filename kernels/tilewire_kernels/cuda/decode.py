"""Attention for runs of one token. It is bound by reading the cache.

A program takes all the query heads of one KV head, so each key is read once. Contexts are split so
that a small batch still fills the chip. The number of splits follows from the batch size alone, and
each context divides itself among them on the device, so a CUDA graph can replay the launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewire_kernels.cuda.softmax import absorb, padded_head, score_scale
from tilewire_kernels.paging import BLOCK_SIZE, KvCache, PagedBatch

_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 6  # a few rounds of them, so that one long context leaves no long tail


@triton.jit(do_not_specialize=["table_stride", "group"])
def _decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,  # float32 [sequences, heads, splits, HEAD_DIM]
    part_weights: tl.tensor,  # float32 [sequences, heads, splits], as logarithms
    context_lengths: tl.tensor,
    tables: tl.tensor,
    query_stride: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    length = tl.load(context_lengths + sequence).to(tl.int32)
    share = tl.cdiv(tl.cdiv(length, STEP), tl.num_programs(2)) * STEP
    end = tl.minimum((split + 1) * share, length)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    heads, inside = kv_head * group + rows, (rows < group)[:, None] & (dims < HEAD_DIM)
    own = tl.load(queries + sequence * query_stride + heads[:, None] * HEAD_DIM + dims, inside, 0)
    peak, total, mixed = absorb(
        own,
        tl.full([ROWS], -float("inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, PADDED], tl.float32),
        keys + kv_head * (BLOCK * HEAD_DIM),
        values + kv_head * (BLOCK * HEAD_DIM),
        tables + sequence * table_stride,
        block_stride,
        scale,
        split * share,
        end,
        tl.zeros([ROWS], tl.int32) + end,
        HEAD_DIM,
        PADDED,
        STEP,
        BLOCK,
    )
    total = tl.where(total == 0, 1, total)  # an empty split, whose peak of -inf gives it no weight
    places = (sequence * tl.num_programs(1) * group + heads) * tl.num_programs(2) + split
    tl.store(parts + places[:, None] * HEAD_DIM + dims, mixed / total[:, None], inside)
    tl.store(part_weights + places, peak + tl.log2(total), rows < group)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)  # counted through all sequences
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED)
    places = head * splits + split
    logarithms = tl.load(part_weights + places, split < splits, -float("inf"))
    weights = tl.exp2(logarithms - tl.max(logarithms))
    inside = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    own = tl.load(parts + places[:, None] * HEAD_DIM + dims[None, :], inside, 0)
    mixed = tl.sum(own * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + dims, mixed, dims < HEAD_DIM)


def decode(
    queries: Tensor, cache: KvCache, batch: PagedBatch, out: Tensor, processors: int
) -> None:
    """Fills `out` for the batch's leading decodes."""
    (_, heads, head_dim), sequences = queries.shape, batch.decodes
    padded, group = padded_head(head_dim), heads // cache.kv_heads
    wanted = triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors, sequences * cache.kv_heads)
    splits = min(_MAX_SPLITS, wanted)
    parts = queries.new_empty(sequences, heads, splits, head_dim, dtype=torch.float32)
    part_weights = parts.new_empty(sequences, heads, splits)
    _decode[sequences, cache.kv_heads, splits](
        queries,
        cache.keys,
        cache.values,
        parts,
        part_weights,
        batch.context_lengths,
        batch.block_tables,
        queries.stride(0),
        cache.values.stride(0),
        batch.block_tables.stride(0),
        group,
        score_scale(head_dim),
        HEAD_DIM=head_dim,
        PADDED=padded,
        ROWS=padded_head(group),
        STEP=32 if padded * queries.itemsize > 256 else 64,
        BLOCK=BLOCK_SIZE,
        num_warps=4,
        num_stages=5,
    )
    _join_splits[(sequences * heads,)](
        parts, part_weights, out, splits, HEAD_DIM=head_dim, PADDED=padded, MAX_SPLITS=_MAX_SPLITS
    )
