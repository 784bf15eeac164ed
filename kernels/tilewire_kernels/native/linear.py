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
    ) -> None:
        parts = weight.chunk(2) if activation == "silu_gate" else (weight,)
        self._multiply = library.linear
        self._dtype = dtype
        self._columns, self._depth = parts[0].shape
        packed, form = pack(parts, library, form, arena)
        self._tensors = [  # the struct only points at them
            packed,
            *(None if t is None else t.to(torch.float32, copy=True) for t in (bias, scale)),
        ]
        code = _ACTIVATION_CODES[activation]
        self.struct = LinearStruct(
            *map(address, self._tensors), self._depth, self._columns, code, form
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None, wide: bool = False) -> Tensor:
        """With `wide`, or a residual in float32, the sums are not rounded to the layer's dtype."""
        (rows, depth), dtype = x.shape, self._dtype
        wide = wide or (residual is not None and residual.dtype == torch.float32)
        out = torch.empty(rows, self._columns, dtype=torch.float32 if wide else dtype)
        if depth != self._depth or (residual is not None and residual.shape != out.shape):
            raise ValueError(f"{x.shape} does not fit a {self._depth} to {self._columns} layer")
        x = x.to(dtype).contiguous()
        residual = None if residual is None else residual.to(out.dtype).contiguous()
        addresses = x.data_ptr(), address(residual), out.data_ptr()
        self._multiply(self.struct, *addresses, rows, dtype == torch.bfloat16, wide)
        return out
