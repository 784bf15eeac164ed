"""Finds infinities and NaNs in raw bytes, without torch."""

from typing import Any

import numpy as np

# By safetensors' name for the type: the bits that are all set in an infinity or a NaN.
EXPONENTS: dict[str, np.unsignedinteger[Any]] = {
    "F32": np.uint32(0x7F80_0000),
    "BF16": np.uint16(0x7F80),
    "F16": np.uint16(0x7C00),
}


def count_non_finite(data: bytes | bytearray | memoryview, dtype: str) -> int:
    exponent = EXPONENTS[dtype]
    bits = np.frombuffer(data, exponent.dtype)
    # As integers they are the largest of their sign, and two maxima need no copy of the data.
    positive, negative = bits.view(f"i{bits.itemsize}").max(initial=0), bits.max(initial=0)
    if positive < exponent and negative < exponent | 1 << (8 * bits.itemsize - 1):
        return 0
    return int(np.count_nonzero((bits & exponent) == exponent))
