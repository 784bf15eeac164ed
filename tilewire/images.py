"""Reads an image's header. The gateway's plan and the encoder's pixels both start here."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from tilewire.errors import Reason, RequestError
from tilewire.tiffs import tiff_problem
from tilewire.tiles import Size

# Named, because some of Pillow's other readers decode on opening or run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 128_000_000  # the default of --max-image-pixels
BYTES_PER_PIXEL = 4  # as Pillow holds a colour image

Image.MAX_IMAGE_PIXELS = None  # open_image applies the limit, with a message that names the size
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Photoshop's XMP runs to megabytes

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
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
def open_image(data: bytes, max_pixels: int = MAX_PIXELS) -> Iterator[OpenImage]:
    """Opens without decoding. Whatever Pillow raises, here or in the block, fails the request."""
    try:
        for size in _canvases(data):
            _check_size(size, max_pixels)
        with _open(data) as image:
            if image.mode in ("I", "F"):
                raise RequestError(
                    Reason.INVALID_IMAGE,
                    "its samples are signed, 32-bit or floating-point, so the file does not say "
                    "which value is white; save it with 8 or 16 unsigned bits",
                )
            if problem := tiff_problem(image):
                raise RequestError(Reason.INVALID_IMAGE, problem)
            _check_size(image.size, max_pixels)
            yield OpenImage(image, _turn(image, data))
    except RequestError:
        raise
    except UnidentifiedImageError:
        if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
            raise RequestError(
                Reason.INVALID_IMAGE,
                "this TIFF is cut short, or has a kind of samples that cannot be read; "
                "send it again, or save it as a PNG",
            ) from None
        raise RequestError(
            Reason.INVALID_IMAGE,
            f"these {len(data):,} bytes are not an image that can be read; "
            f"send one of {', '.join(FORMATS)}, HEIC",
        ) from None
    except Exception as error:  # Pillow's readers raise many types on damaged files
        # These two only mean a read past the end, in words that tell a user nothing.
        detail = "" if isinstance(error, struct.error | IndexError) else f" ({error})"
        raise RequestError(
            Reason.INVALID_IMAGE, f"the file is damaged or cut short{detail}; send it again"
        ) from error


def is_heic(data: bytes) -> bool:
    """From a file's first 256 bytes. Pillow alone does not know the format."""
    brands = data[8 : min(int.from_bytes(data[:4]), 256)] if data[4:8] == b"ftyp" else b""
    return any(brand in brands for brand in _HEIC_BRANDS)


def _open(data: bytes) -> Image.Image:
    if not is_heic(data):
        return Image.open(io.BytesIO(data), formats=FORMATS)
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise RequestError(
            Reason.UNSUPPORTED, "HEIC needs the pillow-heif package; install it or send a JPEG"
        ) from None
    return HeifImageFile(io.BytesIO(data))  # type: ignore[no-untyped-call]


def _check_size(size: Size, max_pixels: int) -> None:
    if size[0] * size[1] > max_pixels:
        raise RequestError(
            Reason.INVALID_IMAGE,
            f"{size[0]:,} x {size[1]:,} pixels is over the limit of {max_pixels:,}; "
            "scale the image down or raise --max-image-pixels",
        )


def _canvases(data: bytes) -> Iterator[Size]:
    """Sizes in the formats that can be animated, whose canvas Pillow allocates on opening."""
    if data.startswith(b"\x89PNG"):
        for kind, body in _png_chunks(data):
            if kind == b"IHDR":
                yield struct.unpack_from(">II", body)
            elif kind == b"IDAT":
                return
    elif data.startswith(b"GIF8") and len(data) > 13:
        width, height, flags = struct.unpack_from("<HHB", data, 6)
        at = 13 + (6 << (flags & 7) if flags & 0x80 else 0)  # past the palette
        while data[at] != ord(","):  # the first frame, which may reach beyond the screen
            if data[at] == ord("!"):  # an extension: a label, then blocks up to an empty one
                at += 2
                while data[at]:
                    at += data[at] + 1
            at += 1
        left, top, across, down = struct.unpack_from("<4H", data, at + 1)
        yield max(width, left + across), max(height, top + down)
    elif data[8:16] == b"WEBPVP8X":
        yield 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
    elif data[8:16] == b"WEBPVP8L":
        bits = int.from_bytes(data[21:25], "little")
        yield 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    elif data[8:16] == b"WEBPVP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        yield width & 0x3FFF, height & 0x3FFF


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    at, view = 8, memoryview(data)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            return
        yield kind, view[at + 8 : at + 8 + length]
        at += length + 12


def _turn(image: Image.Image, data: bytes) -> Image.Transpose | None:
    if image.format in ("TIFF", "HEIF"):  # their readers turn these, size and pixels alike
        return None
    if image.format == "PNG" and "exif" not in image.info and b"eXIf" in data:
        # It may follow the pixel data, where Pillow finds it only by decoding.
        late = (bytes(body) for kind, body in _png_chunks(data) if kind == b"eXIf")
        image.info["exif"] = next(late, b"")
    try:
        # The base class's method, since the PNG reader's own decodes the pixels first.
        return _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose metadata is broken, as stored
        return None
