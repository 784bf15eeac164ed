"""Hands a model its parameters, or a rank its slices of them, as the model is built."""

import logging
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

from tilewire.errors import StartupError
from tilewire.model.adapter import LowRank
from tilewire.model.checkpoint import Checkpoint, Part
from tilewire.model.stored import StoredTensor
from tilewire.model.tensors import Source

logger = logging.getLogger(__name__)

_Index = slice | list[int]


class Weights:
    def __init__(self, checkpoint: Checkpoint, part: Part, progress: "tqdm[Any]") -> None:
        self._checkpoint = checkpoint
        self._sources = checkpoint.sources[part]
        self._progress = progress

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __call__(
        self, name: str, rows: range | None = None, columns: range | None = None
    ) -> Tensor:
        """In the stored type, and usually mapped from the file. Keep a copy, not this."""
        source = self._sources[name]
        stored = self._checkpoint.tensors.get(source.name)
        down, across = _stored_rows(source, rows), _as_slice(columns)
        tensor = (_map(stored) if stored else _random(source))[down]
        if columns is not None:
            tensor = tensor[:, across]
        if update := self._checkpoint.updates.get(source.name):
            tensor = _product(update, down, across).view(tensor.shape).add_(tensor)
        if (stored or update) and not torch.stack(tensor.aminmax()).isfinite().all():
            merged = ", with the adapter merged," if update else ""
            raise StartupError(f"{stored}{merged} has non-finite values; download or save it again")
        self._progress.update()
        return tensor

    def optional(self, name: str, rows: range | None = None) -> Tensor | None:
        return self(name, rows) if name in self else None

    def stacked(self, parts: dict[str, range | None], suffix: str = "") -> Tensor:
        return torch.cat([self(name + suffix, rows) for name, rows in parts.items()])


@contextmanager
def read_weights(checkpoint: Checkpoint, part: Part, quiet: bool = False) -> Iterator[Weights]:
    sources = checkpoint.sources[part]
    if not quiet:
        parameters = sum({s.name: math.prod(s.shape) for s in sources.values()}.values())
        kind = "random " * checkpoint.is_dummy + part
        logger.info("loading %s %s parameters", tqdm.format_sizeof(parameters), kind)
    with tqdm(
        desc=f"{part} weights",
        total=len(sources),
        unit=" tensors",
        leave=False,
        disable=quiet or "TQDM_DISABLE" in os.environ or None,  # None would override that variable
    ) as progress:
        yield Weights(checkpoint, part, progress)


def _map(stored: StoredTensor) -> Tensor:
    # Mapped anew each time: only the pages of a slice are read, and they leave memory with it.
    with safe_open(stored.path, "pt") as file:
        tensor: Tensor = file.get_tensor(stored.name)
    return tensor


def _as_slice(indices: range | None) -> slice:
    return slice(None) if indices is None else slice(indices.start, indices.stop)


def _stored_rows(source: Source, rows: range | None) -> _Index:
    if source.rows is None:
        return _as_slice(rows)
    return [row for run in source.rows for row in run][_as_slice(rows)]


def _product(update: LowRank, rows: _Index, columns: slice) -> Tensor:
    """In float32, so that the merge rounds nothing away."""
    up, down = _map(update.up).flatten(1).float(), _map(update.down).flatten(1).float()
    left, right = (down.T, up.T) if update.transposed else (up, down)
    return (left[rows] @ right[:, columns]).mul_(update.scale)


def _random(source: Source) -> Tensor:
    """Rows are overlapping windows on one run of noise: quick, and the same on every rank."""
    rows, depth = source.shape[0], math.prod(source.shape[1:])
    generator = torch.Generator().manual_seed(zlib.crc32(source.name.encode()))
    noise = torch.randn(rows + depth, generator=generator)
    if depth == 1:
        return (0.02 * noise[:rows] + (not source.name.endswith("bias"))).bfloat16()
    windows = (noise / math.sqrt(depth)).bfloat16().as_strided((rows, depth), (1, 1))
    return windows.reshape(source.shape)
