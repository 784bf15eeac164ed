"""What pyproject.toml cannot say: packages in several folders, and kernels by architecture."""

import platform
import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup

ROOTS = {
    "tilewire": "tilewire",
    "tilewire_gateway": "gateway/tilewire_gateway",
    "tilewire_encoder": "encoder_svc/tilewire_encoder",
    "tilewire_decoder": "decoder_svc/tilewire_decoder",
    "tilewire_kernels": "kernels/tilewire_kernels",
}
NATIVE = Path(ROOTS["tilewire_kernels"], "native")
CHECKSUM = runpy.run_path(str(NATIVE / "sources.py"))["checksum"]()

builds: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    builds["avx2"] = ["-mavx2", "-mfma"]
    builds["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
    builds["avx512_vnni"] = [*builds["avx512"], "-mavx512vnni"]
    builds["avx512_bf16"] = [*builds["avx512_vnni"], "-mavx512bf16"]
    builds["avx512_zen4"] = builds["avx512_zen5"] = builds["avx512_bf16"]

setup(
    package_dir=ROOTS,
    packages=[
        *ROOTS,
        *(f"{name}.{p}" for name, root in ROOTS.items() for p in find_packages(root)),
    ],
    ext_modules=[
        Extension(
            f"tilewire_kernels.native._{name}",
            sources=[str(NATIVE / f"{name}.cpp")],
            depends=[str(header) for header in [*NATIVE.glob("*.h"), *NATIVE.glob("*.cpp")]],
            define_macros=[("CHECKSUM", str(CHECKSUM))],
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-fopenmp",
                "-ffp-contract=fast",
                "-fno-math-errno",  # or no square root is vectorized
                *flags,
            ],
            extra_link_args=["-fopenmp"],
            py_limited_api=True,
            optional=True,  # without a compiler, torch's own kernels serve
        )
        for name, flags in builds.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
