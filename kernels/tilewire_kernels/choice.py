"""The one place where device, collective backend, dtype and kernels are chosen."""

import logging

import torch

from tilewire_kernels.native.kernels import NativeKernels
from tilewire_kernels.native.library import runnable_libraries
from tilewire_kernels.onednn import OneDnnKernels, can_prepack, has_bfloat16_instructions
from tilewire_kernels.reference import Kernels

logger = logging.getLogger(__name__)


class NoDeviceError(Exception):
    pass


def choose_device(kind: str, local_rank: int = 0) -> torch.device:
    """`kind` is "auto", "cpu" or the accelerator's type. Raises NoDeviceError if there is none."""
    found = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU has no collectives, and on it the reference kernels lose to the CPU's.
    if kind == "cpu" or (kind == "auto" and (found is None or found.type == "mps")):
        return torch.device("cpu")
    count = torch.accelerator.device_count() if found and kind in ("auto", found.type) else 0
    if found is None or local_rank >= count:
        raise NoDeviceError(
            f"--device {kind} needs {local_rank + 1} such devices here, but torch finds {count}; "
            "lower --tensor-parallel-size or use --device cpu"
        )
    torch.accelerator.set_device_index(local_rank)  # for this thread
    return torch.device(found.type, local_rank)


def collective_backend(device: torch.device) -> str:
    """gloo on CPUs, NCCL on CUDA, and whatever another device's plugin registers (npu: hccl)."""
    return torch.distributed.get_default_backend_for_device(device)


def choose_kernels(dtype_name: str, device: torch.device | None = None) -> Kernels:
    """The fastest kernels for the device, by default the CPU. `dtype_name` may be "auto"."""
    on_cpu = device is None or device.type == "cpu"
    if dtype_name == "auto":
        dtype_name = "float32" if on_cpu and not has_bfloat16_instructions() else "bfloat16"
    dtype: torch.dtype = getattr(torch, dtype_name)
    if not on_cpu or dtype == torch.float16:
        return Kernels(dtype, device)
    if libraries := runnable_libraries():
        return NativeKernels(dtype, libraries[0])
    logger.warning(
        "the native kernels are not built, so answers will be slower; "
        "reinstall tilewire where a C++ compiler with OpenMP is available"
    )
    return OneDnnKernels(dtype) if can_prepack(dtype) else Kernels(dtype)
