"""What --quantization int8 computes, in plain torch. The native kernels are tested against it.

A linear layer's weights and its inputs are both rounded to int8, in groups along the depth.
"""

import torch
from torch import Tensor

GROUP = 64  # values that share a scale; native/quads.h has the same figure


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers within 127 as [..., groups, GROUP], and their scales as [..., groups, 1]."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).div_(127).clamp_(min=1e-30)
    return (groups / scales).round_(), scales


def rounded(x: Tensor) -> Tensor:
    """What is left of [rows, depth] after quantization, in float64."""
    values, scales = quantize(torch.nn.functional.pad(x, (0, -x.shape[1] % GROUP)))
    return (values.double() * scales).flatten(1)[:, : x.shape[1]]
