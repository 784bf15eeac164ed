"""A linear layer on the native products."""

import torch
from torch import Tensor

from tilewire_kernels.native.arena import Arena
from tilewire_kernels.native.library import LinearStruct, NativeLibrary, address
from tilewire_kernels.native.packing import Format, pack
from tilewire_kernels.reference import Activation

_ACTIVATION_CODES = {None: 0, "gelu_tanh": 1, "silu_gate": 2, "gelu": 3}


class PanelLinear:
    def __init__(
        self,
        library: NativeLibrary,
        arena: Arena,
        dtype: torch.dtype,
        form: Format,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None,
        scale: Tensor | None,
        out_dtype: torch.dtype,
    ) -> None:
        """`out_dtype` is `dtype`, or float32 for a layer that is never given a residual."""
        parts = weight.chunk(2) if activation == "silu_gate" else (weight,)
        self._multiply = library.linear
        self._dtype, self._out_dtype = dtype, out_dtype
        self._columns, self._depth = parts[0].shape
        packed, form = pack(parts, library, form, arena)
        self._tensors = [  # the struct only points at them
            packed,
            *(None if t is None else t.to(torch.float32, copy=True) for t in (bias, scale)),
        ]
        code = _ACTIVATION_CODES[activation]
        self.struct = LinearStruct(
            *map(address, self._tensors), self._depth, self._columns, code, form, out_dtype != dtype
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        (rows, depth), dtype = x.shape, self._dtype
        out = torch.empty(rows, self._columns, dtype=self._out_dtype)
        if depth != self._depth or (residual is not None and residual.shape != out.shape):
            raise ValueError(f"{x.shape} does not fit a {self._depth} to {self._columns} layer")
        x = x.to(dtype).contiguous()
        residual = None if residual is None else residual.to(dtype).contiguous()
        bfloat16 = dtype == torch.bfloat16
        self._multiply(self.struct, x.data_ptr(), address(residual), out.data_ptr(), rows, bfloat16)
        return out
