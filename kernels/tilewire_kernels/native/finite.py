"""A screen for infinities and NaNs that reads memory once, where numpy needs two passes."""

import torch
from torch import Tensor

from tilewire_kernels.native.library import NativeLibrary

_EXPONENTS = {torch.float32: 0x7F80_0000, torch.bfloat16: 0x7F80_7F80, torch.float16: 0x7C00_7C00}


def has_non_finite(library: NativeLibrary, x: Tensor) -> bool:
    """`x` is contiguous, and in the host's memory."""
    return bool(library.has_non_finite(x.data_ptr(), x.nbytes, _EXPONENTS[x.dtype]))
