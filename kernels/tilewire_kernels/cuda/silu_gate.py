"""SiLU of a row's first half, times its second half."""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


@triton.jit
def _silu_gate(x: tl.tensor, out: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    gate = tl.load(x + 2 * row * width + columns, inside, 0).to(tl.float32)
    value = tl.load(x + (2 * row + 1) * width + columns, inside, 0).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * value, inside)


def silu_gate(x: Tensor) -> Tensor:
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty(rows, width)
    _silu_gate[rows, triton.cdiv(width, _COLUMNS)](x.contiguous(), out, width, COLUMNS=_COLUMNS)
    return out
