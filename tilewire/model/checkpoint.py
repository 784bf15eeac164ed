"""Which tensors a checkpoint holds and where, known from its headers alone."""

import json
import os
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tilewire.errors import StartupError
from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.model.description import Description
from tilewire.model.files import read_json
from tilewire.tiles import digest

_SAMPLES, _SAMPLE_BYTES = 4, 4096


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    offset: int
    size: int


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        shards = (
            read_json(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
        )
        self.tensors = {
            tensor.name: tensor for shard in sorted(set(shards)) for tensor in _list(folder / shard)
        }

    def part(self, prefixes: tuple[str, ...]) -> list[StoredTensor]:
        return [tensor for name, tensor in self.tensors.items() if name.startswith(prefixes)]

    def fingerprints(self, description: Description) -> Fingerprints:
        return Fingerprints(
            description=description.fingerprint,
            vision=self._fingerprint(description.tower.prefixes),
            language=self._fingerprint(description.language.prefixes),
        )

    def _fingerprint(self, prefixes: tuple[str, ...]) -> str:
        """Samples every tensor: training moves all of a tensor's values, and this takes no time."""
        hashes = []
        for path, tensors in groupby(self.part(prefixes), key=lambda tensor: tensor.path):
            with path.open("rb") as file:
                for tensor in tensors:
                    length = min(_SAMPLE_BYTES, tensor.size)
                    stride = (tensor.size - length) // (_SAMPLES - 1)
                    starts = (tensor.offset + sample * stride for sample in range(_SAMPLES))
                    samples = (os.pread(file.fileno(), length, start) for start in starts)
                    hashes.append(digest(tensor.name, *tensor.shape, *samples))
        return digest(*sorted(hashes)).hex()[:16]


def _list(path: Path) -> list[StoredTensor]:
    try:
        safe_open(path, "numpy")  # checks the header against the file, but keeps offsets to itself
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path} ({error}); download it again") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return [
        StoredTensor(name, path, tuple(entry["shape"]), data_start + start, end - start)
        for name, entry in header.items()
        for start, end in [entry["data_offsets"]]
    ]
