"""The loop that prefill and decode share: a running softmax over part of a paged context."""

import math

import triton
import triton.language as tl


def padded_head(head_dim: int) -> int:
    return max(16, int(triton.next_power_of_2(head_dim)))  # tl.dot takes nothing narrower


def score_scale(head_dim: int) -> float:
    """For exp2, which is one instruction."""
    return math.log2(math.e) / math.sqrt(head_dim)


@triton.jit
def absorb(
    queries: tl.tensor,  # [rows, PADDED]
    peak: tl.tensor,  # [rows], the highest score so far
    total: tl.tensor,  # [rows], the weights so far, relative to the peak
    mixed: tl.tensor,  # [rows, PADDED], the weighted values so far
    keys: tl.tensor,  # at this KV head in block 0
    values: tl.tensor,
    table: tl.tensor,
    block_stride: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    limits: tl.tensor,  # [rows], where each row's view ends; None if all see whole steps
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    dims = tl.arange(0, PADDED)[None, :]
    for start in range(first, end, STEP):
        at = start + tl.arange(0, STEP)
        readable = dims < HEAD_DIM
        if limits is not None:
            # What lies past the end is another request's leftovers, and may be NaN.
            blocks = tl.load(table + at // BLOCK, at < end, 0)
            readable = readable & (at < end)[:, None]
        else:
            blocks = tl.load(table + at // BLOCK)
        # The table is int64, so these are too: a pool passes 2^31 elements.
        places = (blocks * block_stride + at % BLOCK * HEAD_DIM)[:, None] + dims
        step_keys = tl.load(keys + places, readable, 0)
        scores = tl.dot(queries, tl.trans(step_keys), input_precision="ieee")
        if limits is not None:
            scores = tl.where(at[None, :] < limits[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        step_values = tl.load(values + places, readable, 0)
        mixed = tl.dot(
            weights.to(step_values.dtype),
            step_values,
            mixed * fade[:, None],
            input_precision="ieee",
        )
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
    return peak, total, mixed
