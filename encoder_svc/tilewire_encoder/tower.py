"""The vision transformer and its projector, for SigLIP and InternViT alike.

A part that a family lacks, such as a class token or layer scales, has no entry in its weights.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tilewire.model.description import Description, Tower
from tilewire.model.weights import Weights
from tilewire_kernels.reference import Activation, Kernels, Linear, merge_squares

_MERGED_NORM_EPSILON = 1e-5  # torch's default, which InternVL's projector keeps

Function = Callable[[Tensor], Tensor]


def _norm(name: str, epsilon: float, weights: Weights, kernels: Kernels) -> Function:
    if name not in weights:
        return lambda x: x
    weight = kernels.parameter(weights(name))
    if (bias := weights.optional(f"{name}.bias")) is None:
        return partial(kernels.rms_norm, weight=weight, epsilon=epsilon)
    return partial(kernels.layer_norm, weight=weight, bias=kernels.parameter(bias), epsilon=epsilon)


def _linear(
    name: str, weights: Weights, kernels: Kernels, then: Activation | None = None
) -> Linear:
    bias, scale = weights.optional(f"{name}.bias"), weights.optional(f"{name}.scale")
    return kernels.linear(weights(name), bias, then, scale)


class _Layer:
    def __init__(self, i: int, tower: Tower, weights: Weights, kernels: Kernels) -> None:
        norm = partial(_norm, epsilon=tower.norm_epsilon, weights=weights, kernels=kernels)
        qkv: dict[str, range | None] = dict.fromkeys([f"{i}.q", f"{i}.k", f"{i}.v"])
        qkv_bias = weights.stacked(qkv, ".bias") if tower.qkv_bias else None

        self._attention_norm = norm(f"{i}.attention_norm")
        self._qkv = kernels.linear(weights.stacked(qkv), qkv_bias)
        self._qk_norms = [norm(f"{i}.q_norm"), norm(f"{i}.k_norm")] if tower.qk_norm else []
        self._attend = partial(kernels.tile_attention, heads=tower.heads)
        self._out = _linear(f"{i}.out", weights, kernels)
        self._mlp_norm = norm(f"{i}.mlp_norm")
        self._up = _linear(f"{i}.up", weights, kernels, tower.activation)
        self._down = _linear(f"{i}.down", weights, kernels)

    def __call__(self, x: Tensor, tiles: int) -> Tensor:
        qkv = self._qkv(self._attention_norm(x))
        for norm, part in zip(self._qk_norms, qkv.chunk(3, dim=1), strict=False):
            part.copy_(norm(part))
        x = self._out(self._attend(qkv, tiles), residual=x)
        return self._down(self._up(self._mlp_norm(x)), residual=x)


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
        self._norm = _norm("norm", tower.norm_epsilon, weights, kernels)
        self._projector: list[Function] = [
            _norm("merged_norm", _MERGED_NORM_EPSILON, weights, kernels)
        ]
        if "project_again" in weights:
            self._projector.append(_linear("project", weights, kernels, "gelu"))
            self._projector.append(_linear("project_again", weights, kernels))
        else:
            self._projector.append(_linear("project", weights, kernels))

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 [tiles, side, side, 3] to [tiles * rows_per_tile, language width]."""
        tiles, width = len(pixels), self._spec.width
        x = self._embed(self._patches(pixels), residual=self._positions.repeat(tiles, 1))
        leading = self._class_tokens.expand(tiles, -1, -1)
        x = torch.cat([leading, x.view(tiles, -1, width)], dim=1).flatten(0, 1)
        for layer in self._layers:
            x = layer(x, tiles)

        patches = self._norm(x).view(tiles, -1, width)[:, len(self._class_tokens) :]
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
