"""Keeps the memory that one layer of a tower, or one tile's message, frees for the next."""

import ctypes
import platform

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3


def keep_freed_memory() -> None:
    """Or glibc hands it back to the system, and each tile takes thousands of faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        libc.mallopt(_M_TOP_PAD, 64 << 20)  # a whole heap of a thread
