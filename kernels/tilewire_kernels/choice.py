"""The one place where device, collective backend, dtype and kernels are chosen."""

import logging
import os
from collections.abc import Collection
from importlib.util import find_spec

import torch

from tilewire_kernels.native.kernels import NativeKernels
from tilewire_kernels.native.library import NativeLibrary, runnable_libraries
from tilewire_kernels.onednn import OneDnnKernels, can_prepack, has_bfloat16_instructions
from tilewire_kernels.reference import Kernels

logger = logging.getLogger(__name__)

_AMPERE = 8  # the first generation with bfloat16, and the oldest that Triton supports


class UnavailableError(Exception):
    """A flag asks for a device or a backend that this machine lacks."""


def choose_device(kind: str, index: int = 0) -> torch.device:
    """`kind` is "auto", "cpu" or the accelerator's type."""
    found = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU has no collectives, and on it the reference kernels lose to the CPU's.
    if kind == "cpu" or (kind == "auto" and (found is None or found.type == "mps")):
        return torch.device("cpu")
    count = torch.accelerator.device_count() if found and kind in ("auto", found.type) else 0
    if found is None or index >= count:
        raise UnavailableError(
            f"--device {kind} needs device number {index}, but torch finds {count} here; "
            "lower --tensor-parallel-size, change --device-ids or use --device cpu"
        )
    torch.accelerator.set_device_index(index)  # for this thread
    return torch.device(found.type, index)


def collective_backend(device: torch.device) -> str:
    """gloo on CPUs, NCCL on CUDA, and whatever another device's plugin registers (npu: hccl)."""
    return torch.distributed.get_default_backend_for_device(device)


def choose_kernels(
    dtype_name: str,
    device: torch.device | None = None,
    attention: str = "auto",
    disabled: Collection[str] = (),
    quantization: str | None = None,
    for_tower: bool = False,
) -> Kernels:
    """The fastest kernels for the device, by default the CPU. `dtype_name` may be "auto"."""
    device = device or torch.device("cpu")
    if dtype_name == "auto":
        dtype_name = _best_dtype(device, attention, for_tower)
    int16 = dtype_name == "int16"  # only the products: what lies between them is float32
    dtype: torch.dtype = torch.float32 if int16 else getattr(torch, dtype_name)
    if quantization or int16:
        flag = "--quantization int8" if quantization else "--dtype int16"
        library = _library_for(flag, dtype, device, attention)
        if quantization and for_tower and not library.has_vnni:
            logger.warning(
                "without AVX-512 VNNI, --quantization int8 speeds up only decoding, and images "
                "take longer; leave it out unless answers are long"
            )
        return NativeKernels(dtype, library, int8=bool(quantization), int16=int16)
    if device.type == "cuda":
        return _gpu_kernels(dtype, device, attention, disabled)
    if attention == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        from tilewire_kernels.cuda.kernels import Chip, TritonKernels

        return TritonKernels(dtype, device, Chip(processors=1, shared_bytes=0), None, disabled)
    if attention in ("triton", "flash-attn"):
        raise UnavailableError(
            f"--attention-backend {attention} needs a GPU, but the device is {device}; leave it out"
        )
    if device.type != "cpu" or dtype == torch.float16 or attention == "reference":
        return Kernels(dtype, device)
    if libraries := runnable_libraries():
        # A tower is not bound by memory, and would only pay for the unpacking.
        return NativeKernels(dtype, libraries[0], squeeze=not for_tower)
    logger.warning(
        "the native kernels are not built, so answers will be slower; "
        "reinstall tilewire where a C++ compiler with OpenMP is available"
    )
    return OneDnnKernels(dtype) if can_prepack(dtype) else Kernels(dtype)


def _library_for(
    flag: str, dtype: torch.dtype, device: torch.device, attention: str
) -> NativeLibrary:
    if device.type != "cpu":
        problem, remedy = f"runs only on CPUs, but the device is {device}", "use --device cpu"
    elif dtype == torch.float16:
        problem, remedy = "has no float16 kernels", "use --dtype auto"
    elif attention != "auto":
        problem = f"needs the native kernels, which --attention-backend {attention} replaces"
        remedy = "use --attention-backend auto"
    elif libraries := runnable_libraries():
        return libraries[0]
    else:
        problem = "needs the native kernels, which are not built"
        remedy = "reinstall tilewire where a C++ compiler with OpenMP is available"
    raise UnavailableError(f"{flag} {problem}; leave it out, or {remedy}")


def _best_dtype(device: torch.device, attention: str, for_tower: bool) -> str:
    """The fastest of 16 bits or more."""
    if device.type == "cpu":
        floats = "bfloat16" if has_bfloat16_instructions() else "float32"
        best = runnable_libraries()[:1] if attention == "auto" else []
        return "int16" if any(_int16_beats(floats, each, for_tower) for each in best) else floats
    if device.type == "cuda" and torch.cuda.get_device_properties(device).major < _AMPERE:
        return "float16"
    return "bfloat16"


def _int16_beats(floats: str, library: NativeLibrary, for_tower: bool) -> bool:
    """A small lead counts only in a tower, since a decoder's steps are bound by memory."""
    if floats == "bfloat16":
        return for_tower and library.crosses
    return library.has_vnni or (for_tower and library.name != "baseline")


def _gpu_kernels(
    dtype: torch.dtype, device: torch.device, attention: str, disabled: Collection[str]
) -> Kernels:
    card = torch.cuda.get_device_properties(device)
    if card.major < _AMPERE or not find_spec("triton"):
        problem = "the GPU kernels need Triton and compute capability 8.0 or more"
        if attention in ("triton", "flash-attn"):
            raise UnavailableError(f"{problem}; leave out --attention-backend {attention}")
        logger.warning("%s, so answers on this %s will be slower", problem, card.name)
        return Kernels(dtype, device)

    from tilewire_kernels.cuda.flash import find_flash_attention
    from tilewire_kernels.cuda.kernels import Chip, TritonKernels

    flash = find_flash_attention(card.major, dtype) if attention in ("auto", "flash-attn") else None
    if attention == "flash-attn" and not flash:
        raise UnavailableError(
            f"no flash-attn is installed that runs {dtype} on this {card.name}; "
            "install the flash-attn extra, or use --attention-backend triton"
        )
    if attention == "reference":
        disabled = [*disabled, "prefill", "decode"]
    shared_bytes = getattr(card, "shared_memory_per_block_optin", 0)  # ROCm's builds lack it
    return TritonKernels(
        dtype, device, Chip(card.multi_processor_count, shared_bytes), flash, disabled
    )
