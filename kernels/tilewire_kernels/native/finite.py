"""A screen for infinities and NaNs that reads memory once, where numpy needs two passes."""

from functools import cache

import torch
from torch import Tensor

from tilewire_kernels.native.library import NativeLibrary


@cache
def _exponents(dtype: torch.dtype) -> int:
    """A 32-bit word of infinities, which have just their exponent's bits set."""
    return int(torch.full([4 // dtype.itemsize], torch.inf, dtype=dtype).view(torch.int32))


def has_non_finite(library: NativeLibrary, x: Tensor) -> bool:
    """`x` is contiguous, and in the host's memory."""
    return bool(library.has_non_finite(x.data_ptr(), x.nbytes, _exponents(x.dtype)))
