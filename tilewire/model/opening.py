"""From the flags that name a model to its files, its description and its checked tensors."""

from dataclasses import dataclass
from pathlib import Path

from tilewire.model.catalog import describe
from tilewire.model.checkpoint import Checkpoint
from tilewire.model.description import Description
from tilewire.model.files import locate


@dataclass(frozen=True)
class OpenModel:
    folder: Path
    description: Description
    checkpoint: Checkpoint


def open_model(model: str, load_format: str = "auto", lora: Path | None = None) -> OpenModel:
    # The config first, so that a model that is not served costs no download of weights.
    folder = locate(model, weights=False)
    description = describe(folder)
    if load_format == "dummy":
        return OpenModel(folder, description, Checkpoint(description, None, lora))
    folder = locate(model, weights=True)
    return OpenModel(folder, description, Checkpoint(description, folder, lora))
