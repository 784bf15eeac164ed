"""SmolVLM: a SigLIP tower, a pixel shuffle and Llama."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewire.errors import StartupError
from tilewire.model.backbones import describe_language, require
from tilewire.model.configs import read_image_processor
from tilewire.model.description import Chat, Description, Tower
from tilewire.tiles import Size, TilePlan

_FENCE = "<fake_token_around_image>"

# A saved config may leave out what equals transformers' defaults.
_TOWER_DEFAULTS: dict[str, Any] = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 1152,
    "image_size": 224,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 16,
    "num_hidden_layers": 12,
    "patch_size": 32,
}


@dataclass(frozen=True)
class SmolVlmTiling:
    """Scales the longer side to `longest_edge`, then stretches both sides to whole tiles."""

    tile_size: int
    rows_per_tile: int
    max_dynamic_patch: int
    resample: int
    longest_edge: int
    placeholder: str = "<image>"

    def plan(self, size: Size, max_dynamic_patch: int) -> TilePlan:
        """Over the budget, the longer side shrinks a tile at a time."""
        plan = self._plan_at(size, self.longest_edge)
        while math.prod(plan.grid) > max_dynamic_patch:
            plan = self._plan_at(size, (max(plan.grid) - 1) * self.tile_size)
        return plan

    def _plan_at(self, size: Size, edge: int) -> TilePlan:
        short = _short_side(size, edge)
        short = max(1, short + short % 2)
        scaled = (edge, short) if size[0] >= size[1] else (short, edge)

        along = math.ceil(max(scaled) / self.tile_size)
        across = max(1, math.ceil(_short_side(scaled, along * self.tile_size) / self.tile_size))
        grid = (along, across) if scaled[0] >= scaled[1] else (across, along)
        canvas = grid[0] * self.tile_size, grid[1] * self.tile_size
        return TilePlan(grid, (scaled, canvas), thumbnail="resized")

    def layout(self, plan: TilePlan) -> list[str | range]:
        pieces: list[str | range] = []
        if plan.tiles > 1:
            columns, rows = plan.grid
            for row in range(rows):
                for column in range(columns):
                    tile = row * columns + column
                    pieces += [f"{_FENCE}<row_{row + 1}_col_{column + 1}>", range(tile, tile + 1)]
                pieces.append("\n")
            pieces.append("\n")
        return [*pieces, f"{_FENCE}<global-img>", range(plan.tiles - 1, plan.tiles), _FENCE]


def _short_side(size: Size, long_side: int) -> int:
    # In floating point and in this order, to round as the model's own preprocessing does.
    ratio = size[0] / size[1]
    return int(long_side / ratio if size[0] >= size[1] else long_side * ratio)


def describe(folder: Path, config: dict[str, Any]) -> Description:
    vision = _TOWER_DEFAULTS | config["vision_config"]
    require("tower activation", vision["hidden_act"], "gelu_pytorch_tanh")
    processor, tile_size = read_image_processor(folder), vision["image_size"]
    if not processor:
        raise StartupError(
            f"{folder} has no preprocessor_config.json; save the processor there too, "
            "or copy its files from the base model"
        )
    require("tile size", processor["max_image_size"]["longest_edge"], tile_size)
    require("do_resize", processor.get("do_resize", True), True)
    tower = Tower(
        naming="smolvlm",
        layers=vision["num_hidden_layers"],
        used_layers=vision["num_hidden_layers"],
        width=vision["hidden_size"],
        heads=vision["num_attention_heads"],
        mlp_width=vision["intermediate_size"],
        patch_size=vision["patch_size"],
        trained_size=tile_size,
        merge=config.get("scale_factor", 2),
        activation="gelu_tanh",
        norm_epsilon=vision["layer_norm_eps"],
        mean=tuple(processor["image_mean"]),
        deviation=tuple(processor["image_std"]),
    )
    splits, longest_edge = (
        processor.get("do_image_splitting", True),
        processor["size"]["longest_edge"],
    )
    tiling = SmolVlmTiling(
        tile_size=tile_size,
        rows_per_tile=tower.rows_for(tile_size),
        max_dynamic_patch=math.ceil(longest_edge / tile_size) ** 2 if splits else 1,
        resample=processor["resample"],
        longest_edge=longest_edge,
    )
    tied = bool(config.get("tie_word_embeddings"))
    language = describe_language(config["text_config"], "model.text_model.", "lm_head.weight", tied)
    chat = Chat(image_mark=tiling.placeholder, structure=(_FENCE, tiling.placeholder))
    return Description(tiling, tower, language, chat)
