"""How --dtype int16 rounds weights.

Each group along the depth is scaled to a fixed Euclidean length, as native/int16_rounding.h does to
the inputs. Rounding adds at most 8 to either length, and their product is still under 2**31. No
value reaches 2**14, so that a weight plus an input fits int16, as crossed sums need.
"""

import torch
from torch import Tensor

GROUP = 256  # values that share a scale
_LENGTH, _LARGEST, _LEAST_SCALE = 65500, 16383, 1e-18


def quantize(group: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers that fit int16, and one scale for each row. A row is at most GROUP long."""
    group = group.float()
    lengths = torch.linalg.vector_norm(group, dim=-1, keepdim=True)
    scales = torch.maximum(lengths / _LENGTH, group.abs().amax(-1, keepdim=True) / _LARGEST)
    return (group / scales.clamp_(min=_LEAST_SCALE)).round_(), scales
