"""The builds of the native kernels that this CPU can run."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path
from shutil import which

import pytest

from tilewire_kernels import native
from tilewire_kernels.native.library import NativeLibrary, runnable_libraries

LIBRARIES = {library.name: library for library in runnable_libraries()}
# These sources built for narrower registers, so that their shapes run on any CPU.
WIDE, CROSSED = "avx512 shapes", ("avx512_zen4 shapes", "avx512_zen5 shapes")


@cache
def native_library(name):
    if name in LIBRARIES:
        return LIBRARIES[name]
    if not which("c++"):
        pytest.skip("no compiler")
    source = Path(native.__file__).with_name(name.replace(" shapes", ".cpp"))
    # Optimizing vectors wider than the registers would take the compiler minutes.
    flags = ["-std=c++17", "-O0", "-fopenmp", "-shared", "-fPIC", "-Wno-psabi"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/wide.so"], check=True)
        return NativeLibrary(name, f"{folder}/wide.so")
