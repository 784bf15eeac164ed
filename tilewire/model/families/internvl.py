"""InternVL 1.5 to 3.5, in the original layout and in transformers' own (`-hf`)."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from tilewire.errors import StartupError
from tilewire.model.backbones import backbone_of, describe_language, require
from tilewire.model.configs import read_image_processor
from tilewire.model.description import Chat, Description, Tower
from tilewire.tiles import Size, TilePlan

_PLACEHOLDER = "<IMG_CONTEXT>"
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# The system messages that the models were trained with. They are part of the input format.
_SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, "
    "是一个有用无害的人工智能助手。"
)
_SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、"
    "清华大学及多家合作单位联合开发的多模态大语言模型。"
)
# name: (how a turn opens, how it ends, the default system message)
_TEMPLATES = {
    "internvl2_5": ("<|im_start|>ROLE\n", "<|im_end|>\n", _SYSTEM_2_5),
    "internlm2-chat": ("<|im_start|>ROLE\n", "<|im_end|>", _SYSTEM_2),
    "Hermes-2": ("<|im_start|>ROLE\n", "<|im_end|>", _SYSTEM_2),
    "phi3-chat": ("<|ROLE|>\n", "<|end|>", _SYSTEM_2),
}

# A saved config may leave out what equals its class's defaults.
_ORIGINAL_DEFAULTS: dict[str, Any] = {
    "downsample_ratio": 0.5,
    "dynamic_image_size": False,
    "max_dynamic_patch": 6,
    "min_dynamic_patch": 1,
    "ps_version": "v1",
    "select_layer": -1,
    "use_thumbnail": False,
}
_ORIGINAL_TOWER_DEFAULTS: dict[str, Any] = {
    "hidden_size": 3200,
    "image_size": 224,
    "intermediate_size": 12800,
    "norm_type": "rms_norm",
    "num_attention_heads": 25,
    "num_hidden_layers": 48,
    "qk_normalization": True,
    "qkv_bias": False,
}
_HF_TOWER_DEFAULTS: dict[str, Any] = {
    "hidden_size": 1024,
    "image_size": 448,
    "intermediate_size": 4096,
    "norm_type": "layer_norm",
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
}
# transformers has written both spellings, and adapters use the names that it has in memory.
_HF_ALIASES = {
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
}


@cache
def _grids(least: int, most: int) -> list[Size]:
    grids = [
        (across, down) for across in range(1, most + 1) for down in range(1, most // across + 1)
    ]
    return sorted((g for g in grids if g[0] * g[1] >= least), key=lambda g: g[0] * g[1])


@dataclass(frozen=True)
class InternVlTiling:
    """Stretches the image over the grid whose shape is nearest its own."""

    tile_size: int
    rows_per_tile: int
    max_dynamic_patch: int
    min_dynamic_patch: int
    dynamic: bool
    thumbnail: bool
    resample: int = int(Image.Resampling.BICUBIC)
    placeholder: str = _PLACEHOLDER

    def __post_init__(self) -> None:
        if self.max_dynamic_patch < 1 or self.max_dynamic_patch % 1:
            raise StartupError(
                f"this model's max_dynamic_patch is {self.max_dynamic_patch} (max_patches in the "
                "-hf layout); it must be a whole number above 0"
            )

    def plan(self, size: Size, max_dynamic_patch: int) -> TilePlan:
        most = max_dynamic_patch if self.dynamic else 1
        grids = _grids(min(self.min_dynamic_patch, most), most)
        distances = [abs(size[0] / size[1] - across / down) for across, down in grids]
        least = min(distances)
        first, *ties = (
            g for g, distance in zip(grids, distances, strict=True) if distance == least
        )
        # Of equal shapes, the largest grid that the image has more than half the pixels for.
        filled = [g for g in ties if 2 * size[0] * size[1] > g[0] * g[1] * self.tile_size**2]
        grid = filled[-1] if filled else first
        canvas = grid[0] * self.tile_size, grid[1] * self.tile_size
        return TilePlan(grid, (canvas,), thumbnail="original" if self.thumbnail else None)

    def layout(self, plan: TilePlan) -> list[str | range]:
        return ["<img>", range(plan.tiles), "</img>"]


def describe_original(_folder: Path, config: dict[str, Any]) -> Description:
    config = _ORIGINAL_DEFAULTS | config
    if config.get("use_llm_lora") or config.get("use_backbone_lora"):
        raise StartupError(
            "this checkpoint holds unmerged LoRA layers (use_llm_lora or use_backbone_lora); "
            "merge them with InternVL's tools/merge_lora.py"
        )
    text = config["llm_config"]
    head = "output" if backbone_of(text) == "internlm2" else "lm_head"
    language = describe_language(
        text, "language_model.model.", f"language_model.{head}.weight", False
    )
    require("pad2square", config.get("pad2square") or False, False)
    require("ps_version", config["ps_version"], "v1", "v2")
    require("template", config["template"], *_TEMPLATES)
    if not isinstance(config.get("system_message"), str | None):
        raise StartupError("this model's system_message is no text; make it one string")

    vision = _ORIGINAL_TOWER_DEFAULTS | config["vision_config"]
    tower = _tower(
        "internvl",
        vision,
        config["select_layer"],
        config["downsample_ratio"],
        mean=_IMAGENET_MEAN,
        deviation=_IMAGENET_DEVIATION,
        qk_norm=vision["qk_normalization"],
        qkv_bias=vision["qkv_bias"],
        column_major=config["ps_version"] == "v1",
    )
    tile_size = config.get("force_image_size") or tower.trained_size
    tiling = InternVlTiling(
        tile_size,
        tower.rows_for(tile_size),
        config["max_dynamic_patch"] if config["dynamic_image_size"] else 1,
        config["min_dynamic_patch"],
        dynamic=config["dynamic_image_size"],
        thumbnail=config["use_thumbnail"],
    )
    # Upstream trains and runs with the SentencePiece model itself, wherever there is one.
    chat = replace(
        _chat(config["template"]),
        system_message=config.get("system_message"),
        prefers_sentencepiece=True,
    )
    return Description(tiling, tower, language, chat)


def describe_hf(folder: Path, config: dict[str, Any]) -> Description:
    language = describe_language(
        {"model_type": "qwen2"} | config["text_config"] | {"architectures": None},
        "language_model.model.",
        "language_model.lm_head.weight",
        bool(config.get("tie_word_embeddings")),
    )
    vision, processor = _HF_TOWER_DEFAULTS | config["vision_config"], read_image_processor(folder)
    require("use_mean_pooling", vision.get("use_mean_pooling", True), True)
    require("projector_hidden_act", config.get("projector_hidden_act", "gelu"), "gelu")
    require("feature strategy", config.get("vision_feature_select_strategy", "default"), "default")
    tower = _tower(
        "internvl-hf",
        vision,
        config.get("vision_feature_layer", -1),
        config.get("downsample_ratio", 0.5),
        mean=tuple(processor.get("image_mean", _IMAGENET_MEAN)),
        deviation=tuple(processor.get("image_std", _IMAGENET_DEVIATION)),
        qk_norm=vision.get("use_qk_norm", False),
        qkv_bias=vision.get("attention_bias", False),
    )
    # `crop_to_patches` is not read: transformers' processor turns it on whatever the file says.
    tile_size = processor.get("size", {}).get("height", tower.trained_size)
    tiling = InternVlTiling(
        tile_size,
        tower.rows_for(tile_size),
        processor.get("max_patches", 12),
        processor.get("min_patches", 1),
        dynamic=True,
        thumbnail=True,
    )
    template = "phi3-chat" if language.naming == "phi3" else "internvl2_5"
    return Description(tiling, tower, language, _chat(template), _HF_ALIASES)


def _tower(
    naming: Literal["internvl", "internvl-hf"],
    vision: dict[str, Any],
    select_layer: int,
    downsample_ratio: float,
    **rest: Any,
) -> Tower:
    def side(size: int | list[int]) -> int:
        return size if isinstance(size, int) else size[0]

    layers = vision["num_hidden_layers"]
    require("tower activation", vision.get("hidden_act", "gelu"), "gelu")
    require("tower norm", vision["norm_type"], "layer_norm", "rms_norm")
    require("tower's use_moe", vision.get("use_moe") or False, False)
    require("selected tower layer", select_layer, *range(-layers, layers + 1))
    return Tower(
        naming=naming,
        layers=layers,
        used_layers=select_layer % (layers + 1),  # an index into the input and each layer's output
        width=vision["hidden_size"],
        heads=vision["num_attention_heads"],
        mlp_width=vision["intermediate_size"],
        patch_size=side(vision.get("patch_size", 14)),
        trained_size=side(vision["image_size"]),
        merge=round(1 / downsample_ratio),
        activation="gelu",
        norm_epsilon=vision.get("layer_norm_eps", 1e-6),
        rms_norm=vision["norm_type"] == "rms_norm",
        **rest,
    )


def _chat(name: str) -> Chat:
    opening, ending, default_system = _TEMPLATES[name]

    def opens(role: str) -> str:
        return opening.replace("ROLE", role)

    def turn(role: str, content: str) -> str:
        return opens(role) + content + ending

    template = (
        "{% if messages[0].role != 'system' %}" + turn("system", default_system) + "{% endif %}"
        "{% for each in messages %}"
        + turn("{{ each.role }}", "{{ each.content }}")
        + "{% endfor %}"
    ) + opens("assistant")
    template = template.replace("\n", "{{ '\\n' }}")  # Jinja would drop a final newline
    roles = {opens(role).partition(">")[0] + ">" for role in ("system", "user", "assistant")}
    return Chat(
        image_mark=_PLACEHOLDER,
        structure=(*sorted(roles), ending.strip(), "<img>", "</img>", _PLACEHOLDER),
        content=("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>", "<think>", "</think>"),
        stop=(ending.strip(), "<|endoftext|>"),
        typed_marks=("<image>", "<img><IMAGE_TOKEN></img>", "<IMAGE_TOKEN>"),
        takes_parts=False,
        template=template,
    )
