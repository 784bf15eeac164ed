"""From uint8 pixels to normalized patches, so that only a byte a value crosses to the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _patches(
    pixels: tl.tensor,
    mean: tl.tensor,
    deviation: tl.tensor,
    out: tl.tensor,
    across: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    # Tiles lie one below the other, so together they are one tall image.
    patch, values = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = values < 3 * SIZE * SIZE
    line = patch // across * SIZE + values // (3 * SIZE)
    source = (line * across + patch % across) * 3 * SIZE + values % (3 * SIZE)
    level = tl.load(pixels + source, inside, 0).to(tl.float32) / 255
    normalized = (level - tl.load(mean + values % 3)) / tl.load(deviation + values % 3)
    tl.store(out + patch * 3 * SIZE * SIZE + values, normalized, inside)


def patches(
    pixels: Tensor, size: int, mean: Tensor, deviation: Tensor, dtype: torch.dtype
) -> Tensor:
    values = 3 * size * size
    out = torch.empty(pixels.numel() // values, values, dtype=dtype, device=pixels.device)
    _patches[(len(out),)](
        pixels.contiguous(),
        mean,
        deviation,
        out,
        pixels.shape[2] // size,
        SIZE=size,
        PADDED=triton.next_power_of_2(values),
    )
    return out
