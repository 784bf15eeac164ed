"""The tuned CPU form of each operation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewire_kernels.native.library import NativeLibrary
from tilewire_kernels.onednn import OneDnnKernels, has_bfloat16_instructions
from tilewire_kernels.paging import BLOCK_SIZE, KvCache, PagedBatch
from tilewire_kernels.reference import Activation, HeadNorms, Linear, Norm

_ACTIVATION_CODES = {None: 0, "gelu_tanh": 1, "silu_gate": 2, "gelu": 3}
_MAX_HEAD_DIM = 256


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _pack(parts: Sequence[Tensor], lanes: int) -> Tensor:
    """Panels of 2 * lanes output columns: from one matrix, or half each from a gate and its values.

    It copies straight into place, since the largest matrix sets a rank's peak memory.
    """
    (columns, depth), halves = parts[0].shape, 2 // len(parts)
    whole, rest = divmod(columns, halves * lanes)
    if parts[0].dtype == torch.bfloat16:
        packed = torch.zeros(whole + bool(rest), depth, lanes, 2, dtype=torch.bfloat16)
        panels = packed.permute(0, 3, 2, 1)  # [panels, left or right, lanes, depth]
    else:
        packed = torch.zeros(whole + bool(rest), depth, 2, lanes)
        panels = packed.permute(0, 2, 3, 1)
    for part, target in zip(parts, panels.split(halves, dim=1), strict=True):
        target[:whole] = part[: columns - rest].reshape(whole, halves, lanes, depth)
        if rest:
            last = torch.nn.functional.pad(part[-rest:], (0, 0, 0, halves * lanes - rest))
            target[whole] = last.reshape(halves, lanes, depth)
    return packed


class _PanelLinear:
    """A linear layer whose weights are laid out in the order that linear.h reads them."""

    def __init__(
        self,
        library: NativeLibrary,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None,
        scale: Tensor | None,
    ) -> None:
        self._multiply = library.linear
        self._activation = _ACTIVATION_CODES[activation]
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._depth = weight.shape[1]
        self._bfloat16 = weight.dtype == torch.bfloat16

        self._scale = None if scale is None else scale.to(torch.float32, copy=True)
        parts = weight.chunk(2) if activation == "silu_gate" else (weight,)
        self._columns = len(parts[0])
        self._weights = _pack(parts, library.lanes)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.dtype != torch.float32:
            return self(x.float(), None if residual is None else residual.float()).to(x.dtype)
        rows, depth = x.shape
        out = torch.empty(rows, self._columns)
        if depth != self._depth or (residual is not None and residual.shape != out.shape):
            raise ValueError(f"{x.shape} does not fit a {self._depth} to {self._columns} layer")
        x = x.contiguous()
        residual = None if residual is None else residual.contiguous()
        self._multiply(
            x.data_ptr(),
            self._weights.data_ptr(),
            _address(self._bias),
            _address(self._scale),
            _address(residual),
            out.data_ptr(),
            rows,
            depth,
            self._columns,
            self._activation,
            self._bfloat16,
        )
        return out


class NativeKernels(OneDnnKernels):
    """For float32 and bfloat16. Sums are always taken in float32."""

    def __init__(self, dtype: torch.dtype, library: NativeLibrary) -> None:
        super().__init__(dtype)
        self.name = f"native {library.name}"
        self._library = library
        self._bfloat16 = dtype == torch.bfloat16

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        scale: Tensor | None = None,
    ) -> Linear:
        if self._bfloat16 and has_bfloat16_instructions():
            return super().linear(weight, bias, activation, scale)
        if self._bfloat16:
            weight = weight.bfloat16()
        return _PanelLinear(self._library, weight, bias, activation, scale)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is not None:
            return super().norm(x, norm)
        x, weight, epsilon = x.contiguous(), norm.weight, norm.epsilon
        out = torch.empty_like(x)
        self._library.rms_norm(
            x.data_ptr(), weight.data_ptr(), out.data_ptr(), *x.shape, epsilon, self._bfloat16
        )
        return out

    def paged_attention(
        self,
        qkv: Tensor,
        rotation: Tensor,
        cache: KvCache,
        batch: PagedBatch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        if not self._handles(cache.head_dim):
            return super().paged_attention(qkv, rotation, cache, batch, norms)
        self._norm_heads(qkv, cache, norms)
        return self._attend(qkv, rotation, cache, batch, causal=True)

    def tile_attention(self, qkv: Tensor, tiles: int, heads: int) -> Tensor:
        positions, head_dim = len(qkv) // tiles, qkv.shape[1] // (3 * heads)
        if not self._handles(head_dim):
            return super().tile_attention(qkv, tiles, heads)
        blocks = math.ceil(positions / BLOCK_SIZE)
        batch = PagedBatch.of(
            [(0, positions, range(tile * blocks, (tile + 1) * blocks)) for tile in range(tiles)],
            self.transfers,
        )
        cache = self.kv_cache(tiles * blocks, heads, head_dim)
        return self._attend(qkv, None, cache, batch, causal=False)

    def _handles(self, head_dim: int) -> bool:
        return head_dim % (2 * self._library.lanes) == 0 and head_dim <= _MAX_HEAD_DIM

    def _attend(
        self, qkv: Tensor, rotation: Tensor | None, cache: KvCache, batch: PagedBatch, causal: bool
    ) -> Tensor:
        qkv = qkv.contiguous()
        tokens, width = qkv.shape
        heads = width // cache.head_dim - 2 * cache.kv_heads
        out = torch.empty(tokens, heads * cache.head_dim, dtype=self.dtype)
        sequences, table_width = batch.block_tables.shape
        self._library.attention(
            qkv.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            out.data_ptr(),
            _address(rotation),
            batch.slots.data_ptr(),
            batch.query_starts.data_ptr(),
            batch.context_lengths.data_ptr(),
            batch.block_tables.data_ptr(),
            table_width,
            sequences,
            heads,
            cache.kv_heads,
            cache.head_dim,
            causal,
            self._bfloat16,
        )
        return out
