"""Linear layers on oneDNN's prepacked weights: for AMX, and for installs without a compiler."""

import torch
from torch import Tensor

from tilewire_kernels.reference import Activation, Kernels, Linear, finish


def has_bfloat16_instructions() -> bool:
    # oneDNN accepts bfloat16 on any AVX-512 CPU, but without these it is slower than float32.
    return torch.cpu._is_avx512_bf16_supported() and can_prepack(torch.bfloat16)


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported() and has_bfloat16_instructions()


def can_prepack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


_FUSED: dict[Activation | None, tuple[str, list[float], str]] = {
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
}


class OneDnnKernels(Kernels):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.name = "oneDNN"

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        scale: Tensor | None = None,
    ) -> Linear:
        packed = torch.ops.mkldnn._reorder_linear_weight(self.parameter(weight))
        bias = None if bias is None else self.parameter(bias)
        scale = None if scale is None else self.parameter(scale)
        fused = _FUSED.get(activation, ("none", [], ""))

        def layer(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, *fused)
            if activation == "silu_gate":
                out = self.activate(out, activation)
            return finish(out, scale, residual)

        return layer
