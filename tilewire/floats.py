"""Finds infinities and NaNs in raw bytes, without torch."""

from typing import Any

import numpy as np

# By safetensors' name for the type: the bits that are all set in an infinity or a NaN.
EXPONENTS: dict[str, np.unsignedinteger[Any]] = {
    "F32": np.uint32(0x7F80_0000),
    "BF16": np.uint16(0x7F80),
    "F16": np.uint16(0x7C00),
}


def count_non_finite(data: bytes | bytearray, dtype: str) -> int:
    exponent = EXPONENTS[dtype]
    return int(np.count_nonzero((np.frombuffer(data, exponent.dtype) & exponent) == exponent))
