import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from tests.support.chats import CAT, ROCKET, SHARED_DATA, ask, opened, saved
from tilewire.errors import RequestError
from tilewire.images import open_image
from tilewire.model.catalog import describe
from tilewire_encoder.pixels import cut_tiles, decode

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


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_plan_and_pixels_are_both_upright(file_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = opened(CAT).resize((90, 60))
    upright = ImageOps.exif_transpose(opened(saved(stored, exif=exif)))
    data = saved(stored, file_format, exif=exif)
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
