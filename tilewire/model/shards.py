"""Which tensors a safetensors file holds and where, known from its header alone."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tilewire.errors import StartupError
from tilewire.model.files import refuse_lfs_pointer
from tilewire.tiles import digest

_SAMPLES, _SAMPLE_BYTES = 4, 4096
_PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.name} in {self.path.name}"

    def sample(self) -> bytes:
        """A hash of some of its bytes: training moves all values, and this takes no time."""
        length = min(_SAMPLE_BYTES, self.size)
        stride = (self.size - length) // (_SAMPLES - 1)
        with self.path.open("rb") as file:
            starts = (self.offset + sample * stride for sample in range(_SAMPLES))
            return digest(*self.shape, *(os.pread(file.fileno(), length, at) for at in starts))

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for done in range(0, self.size, _PIECE_BYTES):
                yield os.pread(
                    file.fileno(), min(_PIECE_BYTES, self.size - done), self.offset + done
                )


def list_tensors(path: Path) -> list[StoredTensor]:
    if not path.exists():
        raise StartupError(f"{path} is missing; download it again")
    refuse_lfs_pointer(path)
    try:
        safe_open(path, "numpy")  # checks the header against the file, but keeps offsets to itself
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"{path} is truncated or damaged at {path.stat().st_size:,} bytes ({error}); "
            "download it again"
        ) from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return [
        StoredTensor(
            name, path, entry["dtype"], tuple(entry["shape"]), data_start + start, end - start
        )
        for name, entry in header.items()
        for start, end in [entry["data_offsets"]]
    ]
