"""The vision transformer and its projector, for SigLIP and InternViT alike.

A part that a family lacks, such as a class token or layer scales, has no entry in its weights.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tilewire.model.description import Description, Tower
from tilewire.model.weights import Weights
from tilewire_kernels.reference import Activation, Kernels, Linear, Norm, Rejoin, merge_squares

_MERGED_NORM_EPSILON = 1e-5  # torch's default, which InternVL's projector keeps

Function = Callable[[Tensor], Tensor]


def _norm(name: str, epsilon: float, weights: Weights, kernels: Kernels) -> Norm | None:
    if name not in weights:
        return None
    bias = weights.optional(f"{name}.bias")
    bias = None if bias is None else kernels.parameter(bias)
    return Norm(kernels.parameter(weights(name)), bias, epsilon)


def _norm_before(layer: int, tower: Tower, weights: Weights, kernels: Kernels) -> Norm | None:
    """After the last layer comes the tower's own, if it has one."""
    name = f"{layer}.attention_norm" if layer < tower.used_layers else "norm"
    return _norm(name, tower.norm_epsilon, weights, kernels)


def _rejoin(name: str, norm: Norm | None, weights: Weights, kernels: Kernels) -> Rejoin:
    bias, scale = weights.optional(f"{name}.bias"), weights.optional(f"{name}.scale")
    return kernels.rejoin(weights(name), bias, scale, norm)


def _linear(
    name: str, weights: Weights, kernels: Kernels, then: Activation | None = None
) -> Linear:
    return kernels.linear(weights(name), weights.optional(f"{name}.bias"), then)


def _as_function(norm: Norm | None, kernels: Kernels) -> Function:
    return partial(kernels.norm, norm=norm) if norm else lambda x: x


class _Layer:
    def __init__(self, i: int, tower: Tower, weights: Weights, kernels: Kernels) -> None:
        norm = partial(_norm, epsilon=tower.norm_epsilon, weights=weights, kernels=kernels)
        qkv: dict[str, range | None] = dict.fromkeys([f"{i}.q", f"{i}.k", f"{i}.v"])
        qkv_bias = weights.stacked(qkv, ".bias") if tower.qkv_bias else None

        self._qkv = kernels.linear(weights.stacked(qkv), qkv_bias)
        self._qk_norms = [
            partial(kernels.norm_in_place, norm=found)
            for part in "qk"
            if (found := norm(f"{i}.{part}_norm"))
        ]
        self._attend = partial(kernels.tile_attention, heads=tower.heads)
        self._out = _rejoin(f"{i}.out", norm(f"{i}.mlp_norm"), weights, kernels)
        self._up = _linear(f"{i}.up", weights, kernels, tower.activation)
        next_norm = _norm_before(i + 1, tower, weights, kernels)
        self._down = _rejoin(f"{i}.down", next_norm, weights, kernels)

    def __call__(self, stream: Tensor, normed: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
        qkv = self._qkv(normed)
        for norm, part in zip(self._qk_norms, qkv.chunk(3, dim=1), strict=False):
            norm(part)
        stream, normed = self._out(self._attend(qkv, tiles), stream)
        return self._down(self._up(normed), stream)


class VisionTower:
    def __init__(self, description: Description, weights: Weights, kernels: Kernels) -> None:
        tower = self._spec = description.tower
        self._side = description.tiling.tile_size // tower.patch_size
        self._patches = partial(
            kernels.patches,
            size=tower.patch_size,
            mean=torch.tensor(tower.mean, device=kernels.device),
            deviation=torch.tensor(tower.deviation, device=kernels.device),
        )
        filters = weights("patches").permute(0, 2, 3, 1).flatten(1)
        self._embed = kernels.linear(filters, weights("patches.bias"))

        positions = weights("positions").reshape(-1, tower.width).float()
        leading = positions[:0]
        if (token := weights.optional("class")) is not None:
            leading, positions = token[0] + positions[:1], positions[1:]
        self._class_tokens = kernels.parameter(leading)  # [0 or 1, width]
        self._positions = kernels.parameter(_resized(positions, self._side))

        self._layers = [_Layer(i, tower, weights, kernels) for i in range(tower.used_layers)]
        self._first_norm = _as_function(_norm_before(0, tower, weights, kernels), kernels)
        merged_norm = _norm("merged_norm", _MERGED_NORM_EPSILON, weights, kernels)
        self._projector = [_as_function(merged_norm, kernels)]
        if "project_again" in weights:
            self._projector.append(_linear("project", weights, kernels, "gelu"))
            self._projector.append(_linear("project_again", weights, kernels))
        else:
            self._projector.append(_linear("project", weights, kernels))

    def __call__(self, pixels: Tensor, after_layer: Callable[[], None] = lambda: None) -> Tensor:
        """uint8 [tiles, side, side, 3] to [tiles * rows_per_tile, language width]."""
        tiles, width = len(pixels), self._spec.width
        x = self._embed(self._patches(pixels), residual=self._positions.repeat(tiles, 1))
        leading = self._class_tokens.expand(tiles, -1, -1)
        stream = torch.cat([leading, x.view(tiles, -1, width)], dim=1).flatten(0, 1)
        normed = self._first_norm(stream)
        for layer in self._layers:
            stream, normed = layer(stream, normed, tiles)
            after_layer()

        patches = normed.view(tiles, -1, width)[:, len(self._class_tokens) :]
        x = merge_squares(patches.reshape(tiles, self._side, self._side, width), self._spec.merge)
        if self._spec.column_major:
            side = self._side // self._spec.merge
            x = x.view(tiles, side, side, -1).transpose(1, 2).flatten(0, 2)
        for part in self._projector:
            x = part(x)
        return x


def _resized(positions: Tensor, side: int) -> Tensor:
    """For tiles of another size than the tower was trained on. At the same size, no change."""
    trained = round(len(positions) ** 0.5)
    planes = positions.T.reshape(1, -1, trained, trained)
    return (
        torch.nn.functional.interpolate(planes, (side, side), mode="bicubic")[0]
        .flatten(1)
        .T.contiguous()
    )
