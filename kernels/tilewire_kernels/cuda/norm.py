"""Layer scale, residual and RMS or layer norm, in one pass over each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewire_kernels.reference import Norm


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    PADDED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, inside, 0).to(tl.float32)
    if residual is not None:
        if scale is not None:
            values *= tl.load(scale + columns, inside, 0).to(tl.float32)
        values += tl.load(residual + row * width + columns, inside, 0).to(tl.float32)
        rounded = values.to(x.dtype.element_ty)
        tl.store(x + row * x_stride + columns, rounded, inside)
        values = rounded.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / width, 0)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
    values *= tl.load(weight + columns, inside, 0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0).to(tl.float32)
    tl.store(out + row * out_stride + columns, values, inside)


def normalize(
    x: Tensor,
    norm: Norm,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """With a `residual`, `x` first becomes x * scale + residual, in place."""
    rows, width = x.shape
    out = torch.empty(rows, width, dtype=x.dtype, device=x.device) if out is None else out
    padded = triton.next_power_of_2(width)
    _norm[(rows,)](
        x,
        None if residual is None else residual.contiguous(),
        scale,
        norm.weight,
        norm.bias,
        out,
        x.stride(0),
        out.stride(0),
        width,
        float(norm.epsilon),
        PADDED=padded,
        num_warps=min(16, max(1, padded // 512)),
    )
    return out
