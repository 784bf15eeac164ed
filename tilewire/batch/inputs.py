"""One input of a job, wherever it was listed."""

import hashlib
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from tilewire.client.images import is_on_windows, is_url

_KINDS_NOTED = 12


@dataclass(frozen=True)
class Input:
    id: str
    prompt: str = ""
    images: tuple[str, ...] = ()  # URLs, or paths from the job's folder
    named: bool = False  # whether the user chose the id
    problem: tuple[str, str] | None = None  # the reason and message, if it cannot be asked

    @property
    def digest(self) -> str:
        """Stored in output files, so it must never change."""
        return short_digest(json.dumps([self.prompt, *self.images]))

    def sources(self, folder: Path) -> list[str | Path]:
        return [image if is_url(image) else _located(folder, image) for image in self.images]

    def file_bytes(self, folder: Path) -> int | None:
        """None if one of its files cannot be found."""
        try:
            return sum(one.stat().st_size for one in self.sources(folder) if isinstance(one, Path))
        except (OSError, ValueError):
            return None


def _located(folder: Path, image: str) -> Path:
    """As written if that exists. Windows has other slashes, and macOS spells accents apart."""
    slashed = image.replace("\\", "/")
    spellings = image, slashed, normalize("NFC", slashed), normalize("NFD", slashed)
    plain = Path(slashed) if is_on_windows(image) else folder / slashed
    if len({*spellings}) == 1:  # nothing to ask the file system
        return plain
    return next(filter(os.path.lexists, (folder / each for each in spellings)), plain)


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class Notes:
    """Counts what was passed over or assumed, so that none of it happens in silence."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, kind: str, example: str) -> None:
        if kind not in self._counts and len(self._counts) >= _KINDS_NOTED:
            kind = "others passed over"
        self._counts[kind] += 1
        self._examples.setdefault(kind, example)

    def lines(self) -> list[str]:
        return [
            f"{kind}: {count:,}, such as {self._examples[kind]}"
            for kind, count in self._counts.items()
        ]
