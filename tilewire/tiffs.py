"""The TIFFs that Pillow reads without complaint, but not as a viewer shows them."""

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

_WHITE = 0xFFFF
_REDUCED, _WHITE_IS_ZERO, _UNCOMPRESSED, _IN_PLANES = 1, 0, 1, 2


def tiff_problem(image: Image.Image) -> str | None:
    if not isinstance(image, TiffImageFile):
        return None
    tags = image.tag_v2
    if tags.get(Tag.NewSubfileType, 0) & _REDUCED and Tag.SubIFDs in tags:
        return "its first picture is only a thumbnail, as in a camera's raw file; export a JPEG"
    if (
        tags.get(Tag.PlanarConfiguration) == _IN_PLANES
        and tags.get(Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED
        and tags.get(Tag.BitsPerSample, (1,))[0] > 8
    ):
        return "it has uncompressed planes of 16 bits, which cannot be read; save it as a PNG"
    return None


def with_usual_greys(image: Image.Image) -> Image.Image:
    """From black at 0 to white at 65,535. Pillow leaves greys of over 8 bits as they are stored."""
    if not (isinstance(image, TiffImageFile) and image.mode == "I;16"):
        return image
    scale = _WHITE / ((1 << image.tag_v2[Tag.BitsPerSample][0]) - 1)
    if image.tag_v2.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        return image.point(lambda grey: _WHITE - grey * scale)
    return image if scale == 1 else image.point(lambda grey: grey * scale)
