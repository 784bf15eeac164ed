"""The tuned CPU form of each operation."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tilewire_kernels.drawing import Draw
from tilewire_kernels.native.arena import Arena
from tilewire_kernels.native.library import (
    BatchStruct,
    DrawStruct,
    HeadsStruct,
    LayerStruct,
    NativeLibrary,
    NormStruct,
    address,
)
from tilewire_kernels.native.linear import PanelLinear
from tilewire_kernels.native.packing import Format
from tilewire_kernels.onednn import OneDnnKernels, has_amx
from tilewire_kernels.paging import BLOCK_SIZE, KvCache, PagedBatch
from tilewire_kernels.reference import (
    Activation,
    DecoderLayer,
    HeadNorms,
    Linear,
    Norm,
    Rejoin,
    Stack,
)

_MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class _LoneRejoin:
    """One that needs no sum over ranks, and so can be part of a native stack."""

    project: PanelLinear
    norm: Norm
    normalize: Callable[[Tensor, Norm], Tensor]

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        stream = self.project(x, residual)
        return stream, self.normalize(stream, self.norm)


class NativeKernels(OneDnnKernels):
    """For float32, whose products may be in int16, and bfloat16. Sums end in float32."""

    def __init__(
        self,
        dtype: torch.dtype,
        library: NativeLibrary,
        int8: bool = False,
        int16: bool = False,
        squeeze: bool = False,
    ) -> None:
        if int16 and dtype != torch.float32:
            raise ValueError(f"int16 products take float32 rows, not {dtype}")
        super().__init__(dtype)
        self.name = f"native {library.name}"
        self._library = library
        self._bfloat16 = dtype == torch.bfloat16
        self._int8, self._int16 = int8, int16
        # AMX multiplies several times faster than any vector instruction, and oneDNN uses it.
        self._amx = self._bfloat16 and not int8 and has_amx()
        self.squeezes = squeeze and self._bfloat16 and not self._amx and library.squeezes
        self.stream_dtype = dtype if self._amx else torch.float32
        self._arena = Arena()

    def __str__(self) -> str:
        linear = " (linear layers: int8)" * self._int8 + " (linear layers: oneDNN)" * self._amx
        linear += " (linear layers: squeezed)" * self.squeezes
        return "int16 and " * self._int16 + super().__str__() + linear

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        scale: Tensor | None = None,
    ) -> Linear:
        if self._amx:
            return super().linear(weight, bias, activation, scale)
        return self._panel_linear(weight, bias, activation, scale)

    def head(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        if self._amx:
            return super().head(weight)
        return partial(self._panel_linear(weight, None, None, None), wide=True)

    def _panel_linear(
        self, weight: Tensor, bias: Tensor | None, then: Activation | None, scale: Tensor | None
    ) -> PanelLinear:
        if self._int8:
            form = Format.INT8_QUADS
        elif self._int16:
            form = Format.INT16_CROSSED if self._library.crosses else Format.INT16_PAIRS
        elif self.squeezes:
            form = Format.SQUEEZED_PAIRS
        elif self._bfloat16 and self._library.multiplies_bfloat16:
            form = Format.BFLOAT16_PAIRS
        elif self._bfloat16 or weight.dtype == torch.bfloat16:
            form = Format.WIDENED_BFLOAT16
        else:
            form = Format.FLOATS
        return PanelLinear(self._library, self._arena, self.dtype, form, weight, bias, then, scale)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        x, out = x.contiguous(), torch.empty(x.shape, dtype=self.dtype)
        types = self._bfloat16, x.dtype == torch.float32
        self._library.norm(_norm(norm), x.data_ptr(), out.data_ptr(), *x.shape, *types)
        return out

    def rejoin(
        self,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        norm: Norm | None,
        total: Callable[[Tensor], Tensor] | None = None,
    ) -> Rejoin:
        if total or not norm or self._amx:
            return super().rejoin(weight, bias, scale, norm, total)
        return _LoneRejoin(self._panel_linear(weight, bias, None, scale), norm, self.norm)

    def stack(self, layers: Sequence[DecoderLayer], kv_heads: int, head_dim: int) -> Stack:
        structs = [found for layer in layers if (found := _layer(layer, kv_heads, head_dim))]
        if len(structs) < len(layers) or not self._handles(head_dim):
            return super().stack(layers, kv_heads, head_dim)
        array = (LayerStruct * len(layers))(*structs)

        def run(
            stream: Tensor,
            normed: Tensor,
            rotation: Tensor,
            caches: Sequence[KvCache],
            batch: PagedBatch,
        ) -> Tensor:
            stream, normed = stream.float().contiguous(), normed.contiguous()
            pages = [part.data_ptr() for cache in caches for part in (cache.keys, cache.values)]
            self._library.stack(
                array,
                (ctypes.c_void_p * len(pages))(*pages),
                _batch(batch, rotation, causal=True),
                stream.data_ptr(),
                normed.data_ptr(),
                len(layers),  # which also keeps their tensors alive
                self._bfloat16,
            )
            return normed

        return run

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
        return self._attend(qkv, cache, _batch(batch, rotation, causal=True), norms)

    def tile_attention(self, qkv: Tensor, tiles: int, heads: int) -> Tensor:
        positions, head_dim = len(qkv) // tiles, qkv.shape[1] // (3 * heads)
        if self._int16 and head_dim <= _MAX_HEAD_DIM:
            qkv, out = qkv.contiguous(), qkv.new_empty(len(qkv), heads * head_dim)
            sizes = tiles, positions, heads, head_dim
            self._library.int16_tile_attention(qkv.data_ptr(), out.data_ptr(), *sizes)
            return out
        if not self._handles(head_dim):
            return super().tile_attention(qkv, tiles, heads)
        blocks = math.ceil(positions / BLOCK_SIZE)
        batch = PagedBatch.of(
            [(0, positions, range(tile * blocks, (tile + 1) * blocks)) for tile in range(tiles)],
            self.transfers,
        )
        cache = self.kv_cache(tiles * blocks, heads, head_dim)
        return self._attend(qkv, cache, _batch(batch, None, causal=False), None)

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        structs = (DrawStruct * len(draws))()  # zeros are greedy, which spares those rows a copy
        for row, draw in enumerate(draws):
            if draw.gain or draw.allowed is not None:
                structs[row] = _draw(draw)
        tokens = torch.empty(len(draws), dtype=torch.int64)
        self._library.draw(structs, logits.data_ptr(), tokens.data_ptr(), *logits.shape)
        return tokens

    def _handles(self, head_dim: int) -> bool:
        return head_dim % (2 * self._library.lanes) == 0 and head_dim <= _MAX_HEAD_DIM

    def _attend(
        self, qkv: Tensor, cache: KvCache, batch: BatchStruct, norms: HeadNorms | None
    ) -> Tensor:
        qkv = qkv.contiguous()
        heads = _heads(qkv.shape[1], cache.kv_heads, cache.head_dim, norms)
        out = torch.empty(len(qkv), heads.heads * cache.head_dim, dtype=self.dtype)
        tensors = qkv, cache.keys, cache.values, out
        self._library.attention(heads, batch, *map(address, tensors), self._bfloat16)
        return out


def _norm(norm: Norm) -> NormStruct:
    return NormStruct(address(norm.weight), address(norm.bias), norm.epsilon)


def _heads(width: int, kv_heads: int, head_dim: int, norms: HeadNorms | None) -> HeadsStruct:
    own = [_norm(Norm(w, None, norms.epsilon)) for w in (norms.query, norms.key)] if norms else []
    return HeadsStruct(width // head_dim - 2 * kv_heads, kv_heads, head_dim, *own)


def _batch(batch: PagedBatch, rotation: Tensor | None, causal: bool) -> BatchStruct:
    tensors = rotation, batch.slots, batch.query_starts, batch.context_lengths, batch.block_tables
    sequences, table_width = batch.block_tables.shape
    return BatchStruct(*map(address, tensors), table_width, sequences, causal)


def _draw(draw: Draw) -> DrawStruct:
    allowed = (None, 0) if draw.allowed is None else (draw.allowed.ctypes.data, len(draw.allowed))
    chances = draw.group_chance, draw.member_chance
    return DrawStruct(*allowed, draw.top_k, draw.gain, draw.top_p, *chances)


def _layer(layer: DecoderLayer, kv_heads: int, head_dim: int) -> LayerStruct | None:
    match layer:
        case DecoderLayer(
            qkv=PanelLinear() as qkv,
            out=_LoneRejoin() as out,
            gate_up=PanelLinear() as gate_up,
            down=_LoneRejoin() as down,
        ):
            linears = qkv.struct, out.project.struct, gate_up.struct, down.project.struct
            heads = _heads(qkv.struct.columns, kv_heads, head_dim, layer.head_norms)
            return LayerStruct(*linears, heads, _norm(out.norm), _norm(down.norm))
    return None
