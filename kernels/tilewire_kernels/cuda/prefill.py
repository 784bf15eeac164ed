"""Causal attention for runs of any length, over the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from tilewire_kernels.cuda.softmax import absorb, padded_head, score_scale
from tilewire_kernels.paging import BLOCK_SIZE, KvCache, PagedBatch


@triton.jit(do_not_specialize=["table_stride", "first_sequence", "group"])
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    tables: tl.tensor,
    query_stride: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    first_sequence: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    start = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    # A run's last rows see the most, so they start first.
    first_row = (tl.cdiv(count, ROWS) - 1 - tl.program_id(1)) * ROWS
    if first_row < 0:
        return
    length = tl.load(context_lengths + sequence).to(tl.int32)
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    tokens, inside = (start + rows)[:, None], (rows < count)[:, None] & (dims < HEAD_DIM)
    own = tl.load(queries + tokens * query_stride + head * HEAD_DIM + dims, inside, 0)

    peak = tl.full([ROWS], -float("inf"), tl.float32)
    total, mixed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    keys += head // group * (BLOCK * HEAD_DIM)
    values += head // group * (BLOCK * HEAD_DIM)
    table = tables + sequence.to(tl.int64) * table_stride
    earlier = length - count
    seen_by_all = (earlier + first_row) // STEP * STEP
    end = tl.minimum(earlier + first_row + ROWS, length)
    limits = tl.minimum(earlier + rows + 1, length)
    peak, total, mixed = absorb(
        own, peak, total, mixed, keys, values, table, block_stride, scale,
        0, seen_by_all, None, HEAD_DIM, PADDED, STEP, BLOCK,
    )  # fmt: skip
    peak, total, mixed = absorb(
        own, peak, total, mixed, keys, values, table, block_stride, scale,
        seen_by_all, end, limits, HEAD_DIM, PADDED, STEP, BLOCK,
    )  # fmt: skip
    places = (tokens * tl.num_programs(0) + head) * HEAD_DIM + dims
    tl.store(out + places, mixed / total[:, None], inside)


def prefill(queries: Tensor, cache: KvCache, batch: PagedBatch, out: Tensor, roomy: bool) -> None:
    """Fills `out` for the runs after the decodes. `roomy` chips have 160 KiB of shared memory."""
    _, heads, head_dim = queries.shape
    padded, runs = padded_head(head_dim), batch.runs[batch.decodes :]
    wide = padded * queries.itemsize > 256
    rows, step = (32, 32) if wide else (128, 64)
    longest = max(end - start for start, end in runs)
    _prefill[heads, triton.cdiv(longest, rows), len(runs)](
        queries,
        cache.keys,
        cache.values,
        out,
        batch.query_starts,
        batch.context_lengths,
        batch.block_tables,
        queries.stride(0),
        cache.values.stride(0),
        batch.block_tables.stride(0),
        batch.decodes,
        heads // cache.kv_heads,
        score_scale(head_dim),
        HEAD_DIM=head_dim,
        PADDED=padded,
        ROWS=rows,
        STEP=step,
        BLOCK=BLOCK_SIZE,
        num_warps=4 if wide else 8,
        num_stages=5 if roomy and not wide else 3,
    )
