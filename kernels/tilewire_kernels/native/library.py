"""Finds the compiled kernels that this CPU can run, and binds them."""

import ctypes
from importlib.util import find_spec

import torch  # first, so that the kernels join torch's OpenMP threads and start none of their own

_POINTER, _INDEX = ctypes.c_void_p, ctypes.c_int64

# By torch's name for the CPU's vector level, widest first.
_BUILDS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}


class NativeLibrary:
    """One build of the functions in exports.h. They check nothing: callers vouch for layouts."""

    def __init__(self, name: str, path: str) -> None:
        library = ctypes.CDLL(path)
        self.name = name
        self.lanes: int = library.tilewire_lanes()
        self.linear = library.tilewire_linear
        self.linear.argtypes = [_POINTER] * 6 + [_INDEX] * 5
        self.rms_norm = library.tilewire_rms_norm
        self.rms_norm.argtypes = [_POINTER] * 3 + [_INDEX] * 2 + [ctypes.c_float, _INDEX]
        self.attention = library.tilewire_attention
        self.attention.argtypes = [_POINTER] * 9 + [_INDEX] * 7


def runnable_libraries() -> list[NativeLibrary]:
    """Fastest first. Empty after an install without a compiler."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))
    specs = {name: find_spec(f"{__package__}._{name}") for name in names}
    return [NativeLibrary(name, s.origin) for name, s in specs.items() if s and s.origin]
