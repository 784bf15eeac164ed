"""Reads an image's header. The gateway's plan and the encoder's pixels both start here."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import ExifTags, Image, UnidentifiedImageError

from tilewire.errors import Reason, RequestError
from tilewire.tiles import Size

# Named, because some of Pillow's other readers decode on opening or run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 128_000_000

Image.MAX_IMAGE_PIXELS = None  # open_image applies MAX_PIXELS, with a message that names the size

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_TURNS[orientation] for orientation in (5, 6, 7, 8)}


@dataclass(frozen=True)
class OpenImage:
    stored: Image.Image  # not yet decoded
    turn: Image.Transpose | None  # what makes it upright

    @property
    def upright_size(self) -> Size:
        width, height = self.stored.size
        return (height, width) if self.turn in _SIDEWAYS else (width, height)


@contextmanager
def open_image(data: bytes) -> Iterator[OpenImage]:
    """Opens without decoding. Whatever Pillow raises, here or in the block, fails the request."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.mode in ("I", "F"):
                raise RequestError(
                    Reason.INVALID_IMAGE,
                    "its samples are signed, 32-bit or floating-point, so the file does not say "
                    "which value is white; save it with 8 or 16 unsigned bits",
                )
            if image.width * image.height > MAX_PIXELS:
                raise RequestError(
                    Reason.INVALID_IMAGE,
                    f"{image.width:,} x {image.height:,} pixels is over the limit of "
                    f"{MAX_PIXELS:,}; scale the image down",
                )
            yield OpenImage(image, _turn(image))
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(
            Reason.INVALID_IMAGE,
            f"these {len(data):,} bytes are not an image that can be read; "
            f"send one of {', '.join(FORMATS)}",
        ) from None
    except Exception as error:  # Pillow's readers raise many types on damaged files
        raise RequestError(
            Reason.INVALID_IMAGE, f"the file is damaged or cut short ({error}); send it again"
        ) from error


def _turn(image: Image.Image) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow turns these itself, size and pixels alike
        return None
    try:
        # The base class's method, since the PNG reader's own decodes the pixels first.
        return _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose metadata is broken, as stored
        return None
