"""The language model's forward pass, over a flat batch and a paged KV cache."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tilewire.model.description import Language
from tilewire.model.weights import Weights
from tilewire_kernels.paging import KvCache, PagedBatch
from tilewire_kernels.reference import Kernels


def _norm(
    name: str, spec: Language, weights: Weights, kernels: Kernels
) -> Callable[[Tensor], Tensor]:
    weight = kernels.parameter(weights(f"{name}.weight", spec.width))
    return partial(kernels.rms_norm, weight=weight, epsilon=spec.norm_epsilon)


class _Layer:
    def __init__(self, prefix: str, spec: Language, weights: Weights, kernels: Kernels) -> None:
        def matrix(name: str, rows: int, depth: int = spec.width) -> Tensor:
            return weights(f"{prefix}{name}_proj.weight", rows, depth)

        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = [
            matrix("self_attn.q", queries),
            matrix("self_attn.k", keys),
            matrix("self_attn.v", keys),
        ]
        gate_up = [matrix("mlp.gate", spec.mlp_width), matrix("mlp.up", spec.mlp_width)]

        self._attention_norm = _norm(f"{prefix}input_layernorm", spec, weights, kernels)
        self._qkv = kernels.linear(torch.cat(qkv))
        self._attend = kernels.paged_attention
        self._out = kernels.linear(matrix("self_attn.o", spec.width, queries))
        self._mlp_norm = _norm(f"{prefix}post_attention_layernorm", spec, weights, kernels)
        self._gate_up = kernels.linear(torch.cat(gate_up), activation="silu_gate")
        self._down = kernels.linear(matrix("mlp.down", spec.width, spec.mlp_width))

    def __call__(self, x: Tensor, rotation: Tensor, cache: KvCache, batch: PagedBatch) -> Tensor:
        qkv = self._qkv(self._attention_norm(x))
        x = self._out(self._attend(qkv, rotation, cache, batch), residual=x)
        return self._down(self._gate_up(self._mlp_norm(x)), residual=x)


class LanguageModel:
    def __init__(self, spec: Language, weights: Weights, kernels: Kernels, positions: int) -> None:
        table = f"{spec.body}embed_tokens.weight"
        self._dtype = kernels.dtype
        # Kept as stored: only the rows that a step looks up are converted.
        self._table = weights(table, spec.vocabulary, spec.width).to(kernels.device, copy=True)
        self._rotations = _rotations(spec, positions).to(kernels.device)
        self._layers = [
            _Layer(f"{spec.body}layers.{index}.", spec, weights, kernels)
            for index in range(spec.layers)
        ]
        self._norm = _norm(f"{spec.body}norm", spec, weights, kernels)
        self._head = kernels.linear(weights(spec.head or table, spec.vocabulary, spec.width))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table[tokens].to(self._dtype)

    def __call__(
        self, x: Tensor, positions: Tensor, caches: Sequence[KvCache], batch: PagedBatch
    ) -> Tensor:
        """Fills the caches and returns the hidden states. x: [tokens, width]"""
        rotation = self._rotations[positions]
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer(x, rotation, cache, batch)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden)).float()


def _rotations(spec: Language, positions: int) -> Tensor:
    """float32 [positions, head_dim]: cosines, then sines."""
    frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2) / spec.head_dim)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
