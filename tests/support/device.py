"""Where the GPU path's tests run: on a GPU if there is one, otherwise in Triton's interpreter."""

import os

import torch

from tilewire_kernels.choice import choose_kernels

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPES = [
    torch.float32,
    torch.float16,
    *[torch.bfloat16] * ON_GPU,
]  # the interpreter lacks the last

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def triton_kernels(dtype, disabled=()):
    return choose_kernels(str(dtype).removeprefix("torch."), DEVICE, "triton", disabled)
