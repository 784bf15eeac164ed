"""Hands one part's tensors to a model as it is built, and accounts for every one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from safetensors import safe_open
from tqdm import tqdm

from tilewire.errors import StartupError
from tilewire.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)


class Weights(Protocol):
    def __call__(self, name: str, *shape: int) -> "Tensor":
        """The tensor as stored, mapped from its file. Keep a copy, not the tensor itself."""


@contextmanager
def read_weights(checkpoint: Checkpoint, prefixes: tuple[str, ...], part: str) -> Iterator[Weights]:
    unread = {tensor.name: tensor.size for tensor in checkpoint.part(prefixes)}
    total = sum(unread.values())
    logger.info("loading %.0f MB of %s weights", total / 1e6, part)

    def read(name: str, *shape: int) -> "Tensor":
        stored = checkpoint.tensors.get(name)
        if stored is None:
            raise StartupError(f"the checkpoint lacks the tensor {name}; download it again")
        if stored.shape != shape:
            raise StartupError(
                f"{name} in {stored.path} has the shape {stored.shape}, but config.json implies "
                f"{shape}; check that both come from the same model"
            )
        progress.update(unread.pop(name, 0))
        # Mapped anew for each tensor, so that the pages leave memory with it.
        with safe_open(stored.path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    with tqdm(
        desc=f"{part} weights", total=total, unit="B", unit_scale=True, leave=False, disable=None
    ) as progress:
        yield read
    if unread:
        raise StartupError(
            f"the checkpoint has {len(unread)} {part} tensors that config.json leaves no place "
            f"for, such as {min(unread)}; check that both come from the same model"
        )
