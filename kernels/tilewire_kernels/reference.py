"""Each operation in plain torch. This defines what the tuned forms must compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tilewire_kernels.drawing import Draw, draw_tokens
from tilewire_kernels.paging import BLOCK_SIZE, KvCache, PagedBatch
from tilewire_kernels.transfers import transfers_for

# "silu_gate" takes the gate's weights stacked on the values', has no bias, and halves the width.
Activation = Literal["gelu", "gelu_tanh", "silu_gate"]


@dataclass(frozen=True)
class Norm:
    """A layer norm if it has a bias, otherwise an RMS norm."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class HeadNorms:
    """RMS norm weights for each query and each key head, applied before the rotation."""

    query: Tensor
    key: Tensor
    epsilon: float


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias) * scale + residual, for x of [rows, depth]."""


class Rejoin(Protocol):
    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Ends half a layer: the new residual stream, and its norm for the next half."""


@dataclass(frozen=True)
class DecoderLayer:
    qkv: Linear
    head_norms: HeadNorms | None
    out: Rejoin
    gate_up: Linear
    down: Rejoin


# From the residual stream, its norm, the rotation, each layer's cache and the batch, to the last
# layer's norm. It may spoil the first two.
Stack = Callable[[Tensor, Tensor, Tensor, Sequence[KvCache], PagedBatch], Tensor]


def finish(out: Tensor, scale: Tensor | None, residual: Tensor | None) -> Tensor:
    out = out if scale is None else out.mul_(scale)
    return out if residual is None else out.add_(residual)


class Kernels:
    """Runs on any device. A backend overrides what it does faster."""

    def __init__(self, dtype: torch.dtype, device: torch.device | None = None) -> None:
        self.name = "reference"
        self.dtype = dtype
        self.stream_dtype = dtype  # of a language model's residual stream, where roundings add up
        self.device = device or torch.device("cpu")
        self.transfers = transfers_for(self.device)
        # Kernels that are compiled where they run, each with the flag that avoids it.
        self.unproven: dict[str, str] = {}
        # Whether calls only queue work for the device. They must then come from one thread.
        self.queues = self.device.type == "cuda"
        self.replayable = False  # whether a CUDA graph can capture a step of decodes

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return f"{self.dtype_name} on {self.device} with the {self.name} kernels"

    def parameter(self, tensor: Tensor) -> Tensor:
        """A copy to compute with, which no longer leans on the checkpoint's file."""
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        scale: Tensor | None = None,
    ) -> Linear:
        weight = self.parameter(weight)
        bias = None if bias is None else self.parameter(bias)
        scale = None if scale is None else self.parameter(scale)

        def layer(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = self.activate(functional.linear(x, weight, bias), activation)
            return finish(out, scale, residual)

        return layer

    def head(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """The layer that gives logits, in float32 where a backend can keep its sums so.

        In bfloat16 a logit over 16 moves in steps of an eighth, and the likeliest two often tie.
        """
        return self.linear(weight)

    def activate(self, x: Tensor, activation: Activation | None) -> Tensor:
        if activation == "gelu":
            return functional.gelu(x)
        if activation == "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        if activation == "silu_gate":
            gate, value = x.chunk(2, dim=-1)
            return functional.silu(gate) * value
        return x

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Of each row of [rows, width]."""
        if norm.bias is not None:
            return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.epsilon)
        return (wide * scale).to(x.dtype) * norm.weight

    def norm_in_place(self, x: Tensor, norm: Norm) -> None:
        """`x` may be some of a wider tensor's columns."""
        x.copy_(self.norm(x, norm))

    def rejoin(
        self,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        norm: Norm | None,
        total: Callable[[Tensor], Tensor] | None = None,
    ) -> Rejoin:
        """A linear layer that adds to the residual stream. `total` sums it over the ranks first."""
        project = self.linear(weight, bias, scale=scale)

        def layer(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            stream = residual + total(project(x)) if total else project(x, residual)
            return stream, self.norm(stream, norm) if norm else stream

        return layer

    def stack(self, layers: Sequence[DecoderLayer], kv_heads: int, head_dim: int) -> Stack:  # noqa: ARG002
        """A language model's layers, one after another."""

        def run(
            stream: Tensor,
            normed: Tensor,
            rotation: Tensor,
            caches: Sequence[KvCache],
            batch: PagedBatch,
        ) -> Tensor:
            stream = stream.to(self.stream_dtype)
            for layer, cache in zip(layers, caches, strict=True):
                qkv = layer.qkv(normed)
                mixed = self.paged_attention(qkv, rotation, cache, batch, layer.head_norms)
                stream, normed = layer.out(mixed, stream)
                stream, normed = layer.down(layer.gate_up(normed), stream)
            return normed

        return run

    def patches(self, pixels: Tensor, size: int, mean: Tensor, deviation: Tensor) -> Tensor:
        """uint8 [tiles, height, width, 3] to normalized [tiles * patches, size * size * 3]."""
        normalized = (pixels / 255 - mean) / deviation
        return merge_squares(normalized.to(self.dtype), size)

    def kv_cache(self, blocks: int, kv_heads: int, head_dim: int) -> KvCache:
        def empty(*page: int) -> Tensor:
            return torch.empty(blocks, kv_heads, *page, dtype=self.dtype, device=self.device)

        return KvCache(empty(head_dim, BLOCK_SIZE), empty(BLOCK_SIZE, head_dim), kv_heads, head_dim)

    def paged_attention(
        self,
        qkv: Tensor,
        rotation: Tensor,
        cache: KvCache,
        batch: PagedBatch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        """Rotates, adds the keys and values to the cache, and attends causally. May spoil `qkv`.

        qkv: [tokens, (heads + 2 * kv_heads) * head_dim]
        rotation: float32 [tokens, head_dim], cosines then sines
        """
        queries = self.rotate_and_store(qkv, rotation, cache, batch.slots, norms)
        return self.attend(queries, cache, batch)

    def rotate_and_store(
        self, qkv: Tensor, rotation: Tensor, cache: KvCache, slots: Tensor, norms: HeadNorms | None
    ) -> Tensor:
        """Returns the queries, [tokens, heads, head_dim]."""
        self._norm_heads(qkv, cache, norms)
        heads = qkv.unflatten(1, (-1, cache.head_dim))
        rotated = _rotate(heads[:, : -cache.kv_heads], rotation)
        blocks, offsets = slots // BLOCK_SIZE, slots % BLOCK_SIZE
        cache.keys[blocks, :, :, offsets] = rotated[:, -cache.kv_heads :]
        cache.values[blocks, :, offsets] = heads[:, -cache.kv_heads :]
        return rotated[:, : -cache.kv_heads]

    def attend(self, queries: Tensor, cache: KvCache, batch: PagedBatch) -> Tensor:
        """Causally, over all that the cache holds of each sequence. [tokens, heads * head_dim]"""
        return self._attend_plainly(queries, cache, batch, range(len(batch.runs))).flatten(1)

    def _attend_plainly(
        self, queries: Tensor, cache: KvCache, batch: PagedBatch, sequences: range
    ) -> Tensor:
        """`queries` starts at the first of `sequences`."""
        outputs, first = [], 0
        for sequence in sequences:
            (start, end), table = batch.runs[sequence], batch.block_tables[sequence]
            keys = cache.keys[table].permute(1, 0, 3, 2).flatten(1, 2)[None, :, :end]
            values = cache.values[table].transpose(0, 1).flatten(1, 2)[None, :, :end]
            visible = torch.ones(end - start, end, dtype=torch.bool, device=self.device)
            mixed = functional.scaled_dot_product_attention(
                queries[first : first + end - start].transpose(0, 1)[None],
                keys,
                values,
                attn_mask=visible.tril(start),
                enable_gqa=True,
            )
            outputs.append(mixed[0].transpose(0, 1))
            first += end - start
        return torch.cat(outputs)

    def _norm_heads(self, qkv: Tensor, cache: KvCache, norms: HeadNorms | None) -> None:
        if norms is not None:
            heads, count = qkv.unflatten(1, (-1, cache.head_dim)), cache.kv_heads
            queries, keys = heads[:, : -2 * count], heads[:, -2 * count : -count]
            for part, weight in (queries, norms.query), (keys, norms.key):
                normed = self.norm(part.flatten(0, 1), Norm(weight, None, norms.epsilon))
                part.copy_(normed.view_as(part))

    def tile_attention(self, qkv: Tensor, tiles: int, heads: int) -> Tensor:
        """Full attention within each tile. qkv: [tiles * positions, 3 * heads * head_dim]"""
        split = qkv.view(tiles, len(qkv) // tiles, 3, heads, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(split[0], split[1], split[2])
        return mixed.transpose(1, 2).reshape(len(qkv), -1)

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """A valid token for each row, whatever it holds. May spoil `logits`.

        logits: contiguous float32 [rows, vocabulary]
        """
        return draw_tokens(logits, draws, self.transfers)


def merge_squares(grid: Tensor, size: int) -> Tensor:
    """[tiles, height, width, channels] to one row per size x size square, both row-major."""
    squares = grid.reshape(-1, size, grid.shape[2] // size, size * grid.shape[3]).transpose(1, 2)
    return squares.reshape(-1, size * size * grid.shape[-1])


def _rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)
