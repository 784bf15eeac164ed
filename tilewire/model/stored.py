"""Which tensors a safetensors file holds and where, known from its header alone."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tilewire.errors import StartupError
from tilewire.hashing import digest
from tilewire.model.files import refuse_lfs_pointer

_SAMPLES, _SAMPLE_BYTES, _TAIL_ROWS = 8, 4096, 16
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
        """A hash of some of its bytes, which is quick at any size.

        Training moves all of a tensor's values, except that it may move only a table's last rows:
        those of added tokens.
        """
        length = min(_SAMPLE_BYTES, self.size)
        stride = (self.size - length) // (_SAMPLES - 1)
        windows = [(length, sample * stride) for sample in range(_SAMPLES)]
        if self.size and len(self.shape) == 2:
            tail = self.size // self.shape[0] * min(_TAIL_ROWS, self.shape[0])
            windows.append((tail, self.size - tail))
        with self.path.open("rb") as file:
            samples = (os.pread(file.fileno(), size, self.offset + at) for size, at in windows)
            return digest(*self.shape, *samples)

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for done in range(0, self.size, _PIECE_BYTES):
                yield os.pread(
                    file.fileno(), min(_PIECE_BYTES, self.size - done), self.offset + done
                )


def refuse_pickles(folder: Path, stem: str) -> None:
    if any(folder.glob(f"{stem}.bin")) and not any(folder.glob(f"{stem}.safetensors")):
        raise StartupError(
            f"{folder} has only .bin weights, which are pickles; save them as safetensors"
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
