import io
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

from tests.support.chats import CAT, ROCKET, SHARED_DATA, ask, opened, saved
from tilewire import Error
from tilewire.client.images import image_message
from tilewire.errors import RequestError
from tilewire.images import open_image
from tilewire.model.catalog import describe
from tilewire_encoder.pixels import cut_tiles, decode

pillow_heif.register_heif_opener()

needs_shared_data = pytest.mark.skipif(not SHARED_DATA.exists(), reason="no shared test data")


def planned_size(data):
    with open_image(data) as image:
        return image.upright_size


@pytest.mark.parametrize("size", [(640, 427), (300, 451), (64, 64), (1, 1), (2000, 10), (257, 255)])
@pytest.mark.parametrize(("budget", "edge"), [(16, 256), (1, 64)])
def test_pixels_equal_those_of_transformers(tiny, reference, size, budget, edge):
    data, description = saved(opened(ROCKET).resize(size)), describe(tiny)
    tiling, tower = description.tiling, description.tower
    tiles = torch.tensor(np.stack(cut_tiles(data, tiling, budget, tiling.plan(size, budget).grid)))
    ours = (tiles / 255 - torch.tensor(tower.mean)) / torch.tensor(tower.deviation)
    theirs = reference.inputs(ask(data), size={"longest_edge": edge})["pixel_values"][0]
    torch.testing.assert_close(ours.permute(0, 3, 1, 2), theirs, atol=1e-5, rtol=0)


def test_pixels_that_do_not_fit_the_plan_are_refused(tiny):
    with pytest.raises(RequestError, match="planned a 3x4 grid, but the decoded pixels need 4x3"):
        cut_tiles(ROCKET, describe(tiny).tiling, 16, (3, 4))


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_plan_and_pixels_are_both_upright(file_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = opened(CAT).resize((90, 60))
    upright = ImageOps.exif_transpose(opened(saved(stored, exif=exif)))
    data = saved(stored, file_format, exif=exif.tobytes())
    assert planned_size(data) == decode(data).size == upright.size
    assert np.abs(np.asarray(decode(data), int) - np.asarray(upright)).mean() < 6


@needs_shared_data
def test_a_photo_is_the_same_in_all_eight_orientations():
    files = [path.read_bytes() for path in sorted(SHARED_DATA.glob("exif/*.jpg"))]
    photos = np.stack([np.asarray(decode(data).reduce(8), int) for data in files])
    assert {planned_size(data) for data in files} == {(1800, 1200)}
    assert np.abs(photos - photos[0]).mean(axis=(1, 2, 3)).max() < 3


@needs_shared_data
def test_every_kind_of_png_decodes_to_its_planned_size():
    files = [path.read_bytes() for path in SHARED_DATA.glob("pngsuite/*.png")]
    assert len(files) > 30
    assert [(decode(f).mode, decode(f).size) for f in files] == [
        ("RGB", planned_size(f)) for f in files
    ]


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (2, 2), (255, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 128)), {}, (127, 127, 127)),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("I;16", (2, 2), 0x4000), {}, (64, 64, 64)),
        (Image.new("I;16", (2, 2), 0x4000), {"transparency": 0x4000}, (255, 255, 255)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), {"file_format": "JPEG"}, (0, 255, 255)),
        (Image.new("RGB", (2, 2), (1, 2, 3)), {"exif": b"Exif\0\0broken"}, (1, 2, 3)),
    ],
)
def test_the_model_sees_what_a_viewer_shows(image, options, colour):
    assert decode(saved(image, **options)).getpixel((0, 0)) == colour


@pytest.mark.parametrize("mode", ["I", "F"])
def test_samples_without_a_known_white_are_refused(mode):
    with pytest.raises(RequestError, match="8 or 16 unsigned bits"):
        planned_size(saved(Image.new(mode, (2, 2)), "TIFF"))


GREYS = np.arange(256, dtype=np.uint16).reshape(16, 16)
COLOURS = np.stack([GREYS, GREYS.T, 255 - GREYS])


def tiff(*pages):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for pixels, options in pages:
            writer.write(pixels, **options)
    return file.getvalue()


def twelve_bit_tiff(greys):
    """tifffile needs another package to pack them."""
    packed = bytes.fromhex("".join(f"{grey:03x}" for grey in greys.flat))
    file = io.BytesIO(tiff((greys, {})))
    with tifffile.TiffFile(file) as written:
        written.pages[0].tags["BitsPerSample"].overwrite(12)
        file.seek(written.pages[0].dataoffsets[0])
        file.write(packed)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        twelve_bit_tiff(GREYS * 16 + GREYS // 16),
        tiff((GREYS * 257, {})),
        tiff(((255 - GREYS) * 257, {"photometric": "miniswhite"})),
        tiff(((255 - GREYS) * 257, {"photometric": "miniswhite", "compression": "zlib"})),
    ],
    ids=["12 bits", "16 bits", "white is zero", "compressed"],
)
def test_a_grey_tiff_runs_from_black_to_white_as_a_file_and_from_pil(data):
    for sent in data, image_message(opened(data)).data:
        assert (np.asarray(decode(sent)) == GREYS[..., None]).all()


def test_compressed_planes_of_16_bits_are_read():
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}
    assert (np.asarray(decode(tiff((COLOURS * 257, options)))) == COLOURS.transpose(1, 2, 0)).all()


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ([(COLOURS, {"photometric": "rgb", "planarconfig": "separate"})], "planes of 16 bits"),
        ([(GREYS[:2, :2], {"subfiletype": 1, "subifds": 1}), (GREYS, {})], "only a thumbnail"),
        ([(GREYS / 255, {})], "a kind of samples"),
    ],
    ids=["planes", "raw", "float64"],
)
def test_a_tiff_that_would_be_misread_is_refused(pages, cause):
    with pytest.raises(RequestError, match=cause):
        planned_size(tiff(*pages))


def test_such_a_tiff_is_refused_from_pil_too():
    data = tiff((COLOURS, {"photometric": "rgb", "planarconfig": "separate"}))
    with pytest.raises(Error, match="planes of 16 bits"):
        image_message(opened(data))


def test_a_png_may_have_megabytes_of_metadata():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<rdf:li>xmp.did:0</rdf:li>" * 200_000, zip=True)
    data = saved(Image.new("RGB", (2, 2), (1, 2, 3)), pnginfo=notes, icc_profile=bytes(2 << 20))
    assert decode(data).getpixel((0, 0)) == (1, 2, 3)


def test_transparency_is_blended_as_by_pillow_across_bands():
    image = opened(CAT).convert("RGBA")
    image.putalpha(image.getchannel("G"))
    whole = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert decode(saved(image)).tobytes() == whole.tobytes()


def test_planning_decodes_no_pixels():
    assert planned_size(CAT[:20_000]) == (451, 300)
    with pytest.raises(RequestError, match="damaged or cut short"):
        decode(CAT[:20_000])


def test_a_decompression_bomb_is_stopped_at_its_header():
    with pytest.raises(RequestError, match="20,000 x 10,000 pixels is over the limit"):
        planned_size(saved(Image.new("1", (20_000, 10_000))))


PHOTO = opened(CAT).convert("RGB").resize((150, 100))
_MORE_FRAMES = {"save_all": True}
KINDS = {
    **{name: (name, {}) for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")},
    **{f"{name} of two": (name, _MORE_FRAMES) for name in ("MPO", "PNG", "WEBP", "GIF", "TIFF")},
    "progressive JPEG": ("JPEG", {"progressive": True}),
    "lossless WEBP": ("WEBP", {"lossless": True}),
    "compressed TIFF": ("TIFF", {"compression": "tiff_lzw"}),
}


def photo_as(kind):
    file_format, options = KINDS[kind]
    others = [ImageOps.invert(PHOTO)] if options is _MORE_FRAMES else []
    return saved(PHOTO.copy(), file_format, append_images=others, **options)


@pytest.fixture(scope="module", params=KINDS)
def photo(request):
    return photo_as(request.param)


def test_every_format_gives_its_first_picture(photo):
    assert np.abs(np.asarray(decode(photo), int) - np.asarray(PHOTO)).mean() < 6


def test_no_format_is_decoded_for_the_plan(photo, monkeypatch):
    loads = []
    for reader in [ImageFile.ImageFile, type(opened(photo))]:
        monkeypatch.setattr(reader, "load", loads.append)
    assert (planned_size(photo), loads) == (PHOTO.size, [])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("share", [0.002, 0.05, 0.35])
def test_a_truncated_file_of_any_format_is_refused(photo, share):
    with pytest.raises(RequestError, match=r"cut short|not an image"):
        decode(photo[: int(len(photo) * share)])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_cut_inside_its_header_is_refused_in_plain_words(photo):
    for length in range(100):
        with pytest.raises(RequestError, match=r"cut short|not an image") as refusal:
            decode(photo[:length])
        assert not re.search("unpack|index out of range", str(refusal.value))


def test_the_pixel_limit_is_exact_in_every_format(photo):
    assert decode(photo, max_pixels=15_000).size == PHOTO.size
    with pytest.raises(RequestError, match="150 x 100 pixels is over the limit of 14,999"):
        decode(photo, max_pixels=14_999)


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if KINDS[kind][0] in ("PNG", "WEBP", "GIF")]
)
def test_an_oversized_canvas_never_reaches_pillow(kind, monkeypatch):
    data = photo_as(kind)
    monkeypatch.delattr(Image, "open")
    with pytest.raises(RequestError, match="150 x 100 pixels is over the limit"):
        decode(data, max_pixels=14_999)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def test_exif_after_a_pngs_pixels_turns_plan_and_pixels_alike():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    plain = saved(PHOTO)
    data = plain[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + plain[-12:]
    assert planned_size(data) == (100, 150)
    assert decode(data).tobytes() == ImageOps.exif_transpose(opened(data)).tobytes()


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent", "second"),
    [
        (16, 2, "400080001000 2000c0ff0100", "400080001000", (0x20, 0xC0, 1)),
        (4, 0, "52", "0005", (0x22, 0x22, 0x22)),
    ],
)
def test_a_pngs_transparent_colour_is_found_at_any_depth(
    depth, colour_type, row, transparent, second
):
    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBB3x", 2, 1, depth, colour_type))
    data += chunk(b"tRNS", bytes.fromhex(transparent))
    data += chunk(b"IDAT", zlib.compress(bytes.fromhex("00" + row))) + chunk(b"IEND", b"")
    assert decode(data).tobytes() == bytes((255, 255, 255, *second))


def test_only_heic_needs_its_package():
    program = (
        "import sys; sys.modules['pillow_heif'] = None\n"
        "from tilewire_encoder.pixels import decode\n"
        "for file in sys.stdin: print(decode(bytes.fromhex(file)).size)"
    )
    files = "\n".join(saved(PHOTO, name).hex() for name in ("AVIF", "HEIF"))
    result = subprocess.run(
        [sys.executable, "-c", program], input=files, capture_output=True, text=True, timeout=60
    )
    assert result.stdout == "(150, 100)\n"
    assert "HEIC needs the pillow-heif package" in result.stderr
