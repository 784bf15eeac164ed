"""From an image as a caller has it to the image in a request."""

import io
import os
import re
import stat
import threading
from dataclasses import KW_ONLY, dataclass
from pathlib import Path, PureWindowsPath

import PIL.ExifTags
import PIL.Image

from tilewire.client.errors import invalid
from tilewire.tiffs import tiff_problem, with_usual_greys
from tilewire.v1 import inference_pb2 as api

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | PIL.Image.Image

_URL = re.compile(r"data:|[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_MAX_FILE_BYTES = 1 << 30  # The server sets the real limit. This keeps a video out of memory.
_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"}
_TIFF_MODES = {"CMYK", "I", "F", "I;16L"}
# Requests may share one PIL image, and two threads must not decode it at once.
_DECODING = threading.Lock()


@dataclass(frozen=True)
class Image:
    """A path, URL, file's bytes or PIL image, and optionally the most tiles in its grid."""

    source: Source
    _: KW_ONLY
    max_dynamic_patch: int | None = None


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def is_on_windows(path: str | Path) -> bool:
    """Whether it names a drive or share that this machine cannot have."""
    return PureWindowsPath(str(path)).is_absolute() and os.name != "nt"


def image_message(image: Image | Source) -> api.Image:
    image = image if isinstance(image, Image) else Image(image)
    message = api.Image(max_dynamic_patch=image.max_dynamic_patch)
    match image.source:
        case str(url) if is_url(url):
            message.url = url
        case str() | os.PathLike() as path:
            message.data = _read(Path(path))
        case bytes() | bytearray() | memoryview() as data:
            message.data = bytes(data)
        case PIL.Image.Image() as picture:
            message.data = _as_file(picture)
        case other:
            raise invalid(
                f"a {type(other).__name__} is no image; give a path, a URL, a file's bytes "
                "or a PIL image"
            )
    return message


def _read(path: Path) -> bytes:
    try:
        path = path.expanduser() if path.parts[:1] == ("~",) else path
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe could block for ever
            raise OSError("it is not a regular file")
        if status.st_size <= _MAX_FILE_BYTES:
            return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        remedy = "it is a Windows path, so give this machine's" if is_on_windows(path) else ""
        raise invalid(
            f"cannot read {str(path)[:500]!r} ({cause}); {remedy or 'check the path'}",
            "UNREADABLE_FILE",
        ) from error
    raise invalid(
        f"{str(path)!r} has {status.st_size:,} bytes, too many for a request; save it smaller",
        "INVALID_IMAGE",
    )


def _as_file(picture: PIL.Image.Image) -> bytes:
    """Keeps depth, transparency and orientation, so the server treats it like the original file."""
    if problem := tiff_problem(picture):
        raise invalid(problem, "INVALID_IMAGE")
    file = io.BytesIO()
    try:
        with _DECODING:
            copy = with_usual_greys(picture).copy()
            exif = _orientation(picture)  # after decoding, in which some readers apply it
        if copy.mode in _TIFF_MODES:
            copy.save(file, "TIFF", exif=exif, compression="tiff_adobe_deflate")
        else:
            if copy.mode not in _PNG_MODES:
                copy = copy.convert("RGBA" if copy.has_transparency_data else "RGB")
            copy.save(file, "PNG", exif=exif, compress_level=1)
    except Exception as error:  # Pillow's readers raise many types on damaged files
        raise invalid(
            f"the PIL image cannot be read ({error!r}); check that its file is whole and open",
            "INVALID_IMAGE",
        ) from error
    return file.getvalue()


def _orientation(picture: PIL.Image.Image) -> PIL.Image.Exif:
    tag, exif = PIL.ExifTags.Base.Orientation, PIL.Image.Exif()
    try:
        value = picture.getexif().get(tag)
    except Exception:  # as on the server, broken metadata leaves the picture as stored
        value = None
    exif[tag] = value if value in range(1, 9) else 1
    return exif
