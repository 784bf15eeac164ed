"""Picks a model's family from its config."""

import math
from pathlib import Path
from typing import Any

from tilewire.errors import StartupError
from tilewire.model.backbones import refuse_quantized
from tilewire.model.description import Description
from tilewire.model.families import internvl, smolvlm
from tilewire.model.files import read_json

_FAMILIES = {
    "idefics3": smolvlm.describe,
    "smolvlm": smolvlm.describe,
    "internvl_chat": internvl.describe_original,
    "internvl": internvl.describe_hf,
}

_NUMBERS = {
    *("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers", "num_attention_heads"),
    *("max_position_embeddings", "rms_norm_eps", "layer_norm_eps", "rope_theta", "scale_factor"),
    *("downsample_ratio", "select_layer", "max_dynamic_patch", "min_dynamic_patch"),
}
_NUMBERS_OR_NULL = {"num_key_value_heads", "head_dim", "force_image_size", "factor"}


def _tidy_numbers(config: dict[str, Any], path: str) -> None:
    """Configs get edited by hand: 12.0 is 12, and "12" is named rather than computed with."""
    for key, value in config.items():
        is_number = type(value) in (int, float) and math.isfinite(value)
        if isinstance(value, dict):
            _tidy_numbers(value, f"{path}{key}.")
        elif is_number:
            config[key] = int(value) if value == int(value) else value
        elif key in _NUMBERS or (key in _NUMBERS_OR_NULL and value is not None):
            raise StartupError(f"{path}{key} is {value!r}; it must be a number")


def describe(folder: Path) -> Description:
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise StartupError(
            f"{folder} is an adapter; give its base model, and this folder as --lora"
        )
    config = read_json(folder / "config.json")
    _tidy_numbers(config, f"{folder / 'config.json'}: ")
    kind = config.get("model_type")
    if kind not in _FAMILIES:
        raise StartupError(
            f"{folder} holds a model of type {kind!r}; Tilewire serves {', '.join(_FAMILIES)}"
        )
    refuse_quantized(config)
    try:
        return _FAMILIES[kind](folder, config)
    except KeyError as error:
        raise StartupError(f"the configs in {folder} lack {error}; copy the model again") from error
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise StartupError(
            f"a value in the configs in {folder} has the wrong type or size ({error}); "
            "copy the model again"
        ) from error
