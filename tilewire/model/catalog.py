"""Picks a model's family from its config."""

from pathlib import Path

from tilewire.errors import StartupError
from tilewire.model.backbones import refuse_quantized
from tilewire.model.configs import read_config
from tilewire.model.description import Description
from tilewire.model.families import internvl, smolvlm

_FAMILIES = {
    "idefics3": smolvlm.describe,
    "smolvlm": smolvlm.describe,
    "internvl_chat": internvl.describe_original,
    "internvl": internvl.describe_hf,
}


def describe(folder: Path) -> Description:
    config = read_config(folder)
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
