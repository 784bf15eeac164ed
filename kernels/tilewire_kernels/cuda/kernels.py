"""The GPU form of each operation."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewire_kernels.cuda.decode import decode
from tilewire_kernels.cuda.flash import FlashAttention2
from tilewire_kernels.cuda.norm import normalize
from tilewire_kernels.cuda.patches import patches
from tilewire_kernels.cuda.prefill import prefill
from tilewire_kernels.cuda.rotary import rotate_and_store
from tilewire_kernels.cuda.silu_gate import silu_gate
from tilewire_kernels.paging import BLOCK_SIZE, KvCache, PagedBatch
from tilewire_kernels.reference import Activation, HeadNorms, Kernels, Norm, Rejoin

KERNELS = ("norm", "silu_gate", "patches", "rotary", "prefill", "decode", "tile_attention")


@dataclass(frozen=True)
class Chip:
    processors: int
    shared_bytes: int  # the most that one program may have


class TritonKernels(Kernels):
    """An operation that is `disabled` runs as its reference, on the same tensors."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        chip: Chip,
        flash: FlashAttention2 | None = None,
        disabled: Collection[str] = (),
    ) -> None:
        super().__init__(dtype, device)
        self.name = "Triton"
        self.unproven = {name: f"--disable-kernel {name}" for name in KERNELS}
        if flash:
            self.unproven["prefill"] = "--attention-backend triton"
        else:
            del self.unproven["tile_attention"]
        for name in disabled:
            self.unproven.pop(name, None)
        self.queues = True  # in the interpreter too, which is not thread-safe
        self.replayable = "decode" not in disabled
        self._chip = chip
        self._flash = flash
        self._disabled = frozenset(disabled)

    def __str__(self) -> str:
        def serving(name: str, own: str) -> str:
            return "SDPA" if name in self._disabled else self._flash.name if self._flash else own

        attention = (
            f"towers: {serving('tile_attention', 'SDPA')}, prefill: {serving('prefill', 'Triton')}"
        )
        disabled = f"; disabled: {', '.join(sorted(self._disabled))}" * bool(self._disabled)
        return f"{super().__str__()} ({attention}{disabled})"

    def activate(self, x: Tensor, activation: Activation | None) -> Tensor:
        if activation == "silu_gate" and activation not in self._disabled:
            return silu_gate(x)
        return super().activate(x, activation)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return super().norm(x, norm) if "norm" in self._disabled else normalize(x, norm)

    def norm_in_place(self, x: Tensor, norm: Norm) -> None:
        if "norm" in self._disabled:
            super().norm_in_place(x, norm)
        else:
            normalize(x, norm, out=x)

    def rejoin(
        self,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        norm: Norm | None,
        total: Callable[[Tensor], Tensor] | None = None,
    ) -> Rejoin:
        if norm is None or "norm" in self._disabled:
            return super().rejoin(weight, bias, scale, norm, total)
        project = self.linear(weight, bias)
        scale = None if scale is None else self.parameter(scale)

        def layer(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            stream = total(project(x)) if total else project(x)
            return stream, normalize(stream, norm, residual, scale)

        return layer

    def patches(self, pixels: Tensor, size: int, mean: Tensor, deviation: Tensor) -> Tensor:
        if "patches" in self._disabled:
            return super().patches(pixels, size, mean, deviation)
        return patches(pixels, size, mean, deviation, self.dtype)

    def kv_cache(self, blocks: int, kv_heads: int, head_dim: int) -> KvCache:
        shape = blocks, kv_heads, BLOCK_SIZE, head_dim
        keys, values = (torch.empty(shape, dtype=self.dtype, device=self.device) for _ in "kv")
        if self._flash:  # it may multiply what lies past a context's end by zero
            keys.zero_(), values.zero_()
        return KvCache(keys.transpose(2, 3), values, kv_heads, head_dim)

    def rotate_and_store(
        self, qkv: Tensor, rotation: Tensor, cache: KvCache, slots: Tensor, norms: HeadNorms | None
    ) -> Tensor:
        if "rotary" in self._disabled:
            return super().rotate_and_store(qkv, rotation, cache, slots, norms).contiguous()
        return rotate_and_store(qkv, rotation, cache, slots, norms)

    def attend(self, queries: Tensor, cache: KvCache, batch: PagedBatch) -> Tensor:
        out, decodes = queries.new_empty(queries.shape), batch.decodes
        if decodes and "decode" in self._disabled:
            out[:decodes] = self._attend_plainly(queries, cache, batch, range(decodes))
        elif decodes:
            decode(queries, cache, batch, out, self._chip.processors)

        prompts = range(decodes, len(batch.runs))
        if prompts and "prefill" in self._disabled:
            out[decodes:] = self._attend_plainly(queries[decodes:], cache, batch, prompts)
        elif prompts and self._flash and self._flash.handles(cache.head_dim):
            out[decodes:] = self._flash.prefill(queries, cache, batch)
        elif prompts:
            prefill(queries, cache, batch, out, roomy=self._chip.shared_bytes >= 160 << 10)
        return out.flatten(1)

    def tile_attention(self, qkv: Tensor, tiles: int, heads: int) -> Tensor:
        flash = None if "tile_attention" in self._disabled else self._flash
        if flash and flash.handles(qkv.shape[1] // (3 * heads)):
            return flash.tile_attention(qkv, tiles, heads)
        return super().tile_attention(qkv, tiles, heads)
