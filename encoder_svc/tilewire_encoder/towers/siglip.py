"""SmolVLM's tower: SigLIP, then a pixel shuffle and one projection."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tilewire.model.description import Description, Tower
from tilewire.model.weights import Weights
from tilewire_kernels.reference import Activation, Kernels, Linear, merge_squares


def _layer_norm(
    name: str, tower: Tower, weights: Weights, kernels: Kernels
) -> Callable[[Tensor], Tensor]:
    return partial(
        kernels.layer_norm,
        weight=kernels.parameter(weights(f"{name}.weight", tower.width)),
        bias=kernels.parameter(weights(f"{name}.bias", tower.width)),
        epsilon=tower.norm_epsilon,
    )


class _Layer:
    def __init__(self, prefix: str, tower: Tower, weights: Weights, kernels: Kernels) -> None:
        def linear(
            names: list[str], rows: int, depth: int, then: Activation | None = None
        ) -> Linear:
            weight = torch.cat([weights(f"{prefix}{name}.weight", rows, depth) for name in names])
            bias = torch.cat([weights(f"{prefix}{name}.bias", rows) for name in names])
            return kernels.linear(weight, bias, then)

        width = tower.width
        self._attention_norm = _layer_norm(f"{prefix}layer_norm1", tower, weights, kernels)
        self._qkv = linear([f"self_attn.{name}_proj" for name in "qkv"], width, width)
        self._attend = partial(kernels.tile_attention, heads=tower.heads)
        self._out = linear(["self_attn.out_proj"], width, width)
        self._mlp_norm = _layer_norm(f"{prefix}layer_norm2", tower, weights, kernels)
        self._up = linear(["mlp.fc1"], tower.mlp_width, width, "gelu_tanh")
        self._down = linear(["mlp.fc2"], width, tower.mlp_width)

    def __call__(self, x: Tensor, tiles: int) -> Tensor:
        x = self._out(self._attend(self._qkv(self._attention_norm(x)), tiles), residual=x)
        return self._down(self._up(self._mlp_norm(x)), residual=x)


class Siglip:
    def __init__(self, description: Description, weights: Weights, kernels: Kernels) -> None:
        tower = description.tower
        body, connector = tower.prefixes
        width, patch = tower.width, tower.patch_size
        self._side = description.tiling.tile_size // patch
        self._merge = tower.merge

        self._patches = partial(
            kernels.patches,
            size=patch,
            mean=torch.tensor(tower.mean, device=kernels.device),
            deviation=torch.tensor(tower.deviation, device=kernels.device),
        )
        filters = weights(f"{body}embeddings.patch_embedding.weight", width, 3, patch, patch)
        self._embed = kernels.linear(
            filters.permute(0, 2, 3, 1).flatten(1),
            weights(f"{body}embeddings.patch_embedding.bias", width),
        )
        self._positions = kernels.parameter(
            weights(f"{body}embeddings.position_embedding.weight", self._side**2, width)
        )
        self._layers = [
            _Layer(f"{body}encoder.layers.{index}.", tower, weights, kernels)
            for index in range(tower.layers)
        ]
        self._norm = _layer_norm(f"{body}post_layernorm", tower, weights, kernels)
        projection = f"{connector}modality_projection.proj.weight"
        self._project = kernels.linear(
            weights(projection, description.language.width, width * tower.merge**2)
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 [tiles, side, side, 3] to [tiles * rows_per_tile, language width]."""
        tiles = len(pixels)
        x = self._embed(self._patches(pixels), residual=self._positions.repeat(tiles, 1))
        for layer in self._layers:
            x = layer(x, tiles)
        grid = self._norm(x).view(tiles, self._side, self._side, -1)
        return self._project(merge_squares(grid, self._merge))
