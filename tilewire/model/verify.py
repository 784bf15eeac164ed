"""The checks that read every byte of a checkpoint."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from tilewire.floats import EXPONENTS, count_non_finite
from tilewire.model.checkpoint import Checkpoint


def damaged_tensors(checkpoint: Checkpoint) -> Iterator[str]:
    factors = [
        factor for update in checkpoint.updates.values() for factor in (update.down, update.up)
    ]
    tensors = [t for t in (*checkpoint.tensors.values(), *factors) if t.dtype in EXPONENTS]
    for tensor in tqdm(tensors, "values", unit=" tensors", leave=False, disable=None):
        count, is_hole = 0, len(tensor.shape) == 2
        for piece in tensor.pieces():
            count += count_non_finite(piece, tensor.dtype)
            is_hole = is_hole and piece.count(0) == len(piece)
        if count:
            yield f"{tensor} has {count:,} non-finite values; download or save it again"
        elif is_hole and tensor not in factors:
            yield f"{tensor} is all zeros, as in an unfinished download; download or save it again"


def hub_hashes(folder: Path) -> dict[Path, str]:
    """The hub's hash of each file, where its download left one. No network is needed."""
    hashes = {}
    for path in sorted(folder.iterdir()):
        note = folder / ".cache" / "huggingface" / "download" / f"{path.name}.metadata"
        if path.is_symlink():  # the hub's cache names each blob by its hash
            known = path.readlink().name
        elif note.exists():  # a download to a folder notes the commit, then the hash
            known = "".join(note.read_text().splitlines()[1:2])
        else:
            continue
        if path.is_file() and re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", known):
            hashes[path] = known
    return hashes


def changed_files(hashes: dict[Path, str]) -> Iterator[str]:
    for path, known in tqdm(hashes.items(), "hashes", unit=" files", leave=False, disable=None):
        # Large files have a SHA-256, and the others their Git object id.
        git_header = b"blob %d\0" % path.stat().st_size
        hasher = hashlib.sha256() if len(known) == 64 else hashlib.sha1(git_header)
        with path.open("rb") as file:
            found = hashlib.file_digest(file, hasher.copy).hexdigest()
        if found != known:
            yield f"{path} has the hash {found}, but the hub's is {known}; download it again"
