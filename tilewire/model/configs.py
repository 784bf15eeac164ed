"""A model's configs, with their numbers checked."""

import math
from pathlib import Path
from typing import Any

from tilewire.errors import StartupError
from tilewire.model.files import read_json, read_optional_json, refuse_broken_links

_NUMBERS = {
    *("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers", "num_attention_heads"),
    *("max_position_embeddings", "rms_norm_eps", "layer_norm_eps", "rope_theta", "scale_factor"),
    *("downsample_ratio", "select_layer", "max_dynamic_patch", "min_dynamic_patch"),
    *("max_patches", "min_patches"),
}
_NUMBERS_OR_NULL = {"num_key_value_heads", "head_dim", "force_image_size", "factor", "longest_edge"}


def read_config(folder: Path) -> dict[str, Any]:
    refuse_broken_links(folder)
    if (path := folder / "config.json").exists():
        return _tidy_numbers(read_json(path), f"{path}: ")
    if (folder / "adapter_config.json").exists():
        raise StartupError(
            f"{folder} is an adapter; give its base model, and this folder as --lora"
        )
    inner = max(folder.glob("*/*config.json"), default=None)
    hint = f", such as {inner.parent}" if inner else ""
    raise StartupError(f"{folder} has no config.json; give the model's own folder{hint}")


def read_image_processor(folder: Path) -> dict[str, Any]:
    """Newer transformers nests it in the processor's config."""
    path = folder / "processor_config.json"
    if nested := read_optional_json(path).get("image_processor"):
        return _tidy_numbers(nested, f"{path}: image_processor.")
    path = folder / "preprocessor_config.json"
    return _tidy_numbers(read_optional_json(path), f"{path}: ")


def _tidy_numbers(config: dict[str, Any], path: str) -> dict[str, Any]:
    """Configs get edited by hand: 12.0 is 12, and "12" is named rather than computed with."""
    for key, value in config.items():
        is_number = type(value) in (int, float) and math.isfinite(value)
        if isinstance(value, dict):
            _tidy_numbers(value, f"{path}{key}.")
        elif is_number:
            config[key] = int(value) if value == int(value) else value
        elif key in _NUMBERS or (key in _NUMBERS_OR_NULL and value is not None):
            raise StartupError(f"{path}{key} is {value!r}; it must be a number")
    return config
