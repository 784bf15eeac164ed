"""Finds the images in a folder, one entry at a time."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from PIL import Image

from tilewire.batch.inputs import Input, Notes
from tilewire.errors import StartupError, quoted
from tilewire.images import FORMATS, is_heic

# A file with one of these counts even if it is damaged, so that it gets its error line.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".hif"),
}


def read_folder(root: Path, prompt: str, own: Collection[Path], notes: Notes) -> Iterator[Input]:
    """`own` are the job's output files, which may lie inside."""
    own_names = {path.name for path in own}

    def visit(entry: os.DirEntry[str], name: str, above: tuple[Path, ...]) -> Iterator[Input]:
        if entry.name in own_names and above[-1] / entry.name in own:
            return
        suffix = Path(entry.name).suffix.lower()
        if entry.name.startswith("."):
            notes.add("hidden files and folders skipped", quoted(name))
        elif entry.is_dir():
            real = Path(entry.path).resolve()
            if any(folder.is_relative_to(real) for folder in above):
                notes.add("links back to an enclosing folder skipped", quoted(name))
            else:
                yield from walk(f"{name}/", (*above, real))
        elif suffix in _SUFFIXES or (entry.is_file() and _is_image(entry.path)):
            # The dot keeps a name such as "data:1.png" from being taken for a URL.
            yield Input(_printable(name), prompt, (f"./{name}",))
        else:
            notes.add(f"files skipped that are no images ({quoted(suffix)})", quoted(name))

    def walk(prefix: str, above: tuple[Path, ...]) -> Iterator[Input]:
        with os.scandir(above[-1]) as entries:
            for entry in entries:
                name = prefix + entry.name
                try:
                    yield from visit(entry, name, above)
                except OSError as error:
                    message = f"cannot look into {name!r} ({error.strerror}); make it readable"
                    yield Input(_printable(name), problem=("UNREADABLE_FILE", message))

    try:
        yield from walk("", (root.resolve(),))
    except OSError as error:
        raise StartupError(f"cannot list {root} ({error.strerror}); make it readable") from error


def _is_image(path: str) -> bool:
    with Path(path).open("rb") as file:
        if is_heic(file.read(256)):
            return True
        try:
            with Image.open(file, formats=FORMATS):
                return True
        except Exception:  # of any type, as when a caption begins "BM" like a bitmap
            return False


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
