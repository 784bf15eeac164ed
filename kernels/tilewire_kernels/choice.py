"""The one place where device, dtype and kernels are chosen."""

import logging

import torch

from tilewire_kernels.native.kernels import NativeKernels
from tilewire_kernels.native.library import runnable_libraries
from tilewire_kernels.onednn import OneDnnKernels, can_prepack, has_bfloat16_instructions
from tilewire_kernels.reference import Kernels

logger = logging.getLogger(__name__)


def choose_kernels(dtype_name: str) -> Kernels:
    """The fastest kernels for this CPU. `dtype_name` is "auto", "float32" or "bfloat16"."""
    if dtype_name == "auto":
        dtype_name = "bfloat16" if has_bfloat16_instructions() else "float32"
    dtype: torch.dtype = getattr(torch, dtype_name)
    if libraries := runnable_libraries():
        return NativeKernels(dtype, libraries[0])
    logger.warning(
        "the native kernels are not built, so answers will be slower; "
        "reinstall tilewire where a C++ compiler with OpenMP is available"
    )
    return OneDnnKernels(dtype) if can_prepack(dtype) else Kernels(dtype)
