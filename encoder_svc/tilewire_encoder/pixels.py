"""From an image file to the tiles that its plan names."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tilewire.errors import Reason, RequestError
from tilewire.images import MAX_PIXELS, open_image
from tilewire.tiffs import with_usual_greys
from tilewire.tiles import Size, TilePlan, Tiling

Pixels = NDArray[np.uint8]  # [tile_size, tile_size, 3]

_BAND_ROWS = 256
_PNG_DEPTH_AT = 24


def cut_tiles(
    data: bytes, tiling: Tiling, max_dynamic_patch: int, grid: Size, max_pixels: int = MAX_PIXELS
) -> list[Pixels]:
    image = decode(data, max_pixels)
    plan = tiling.plan(image.size, max_dynamic_patch)
    if plan.grid != grid:
        raise RequestError(
            Reason.MISMATCH,
            f"the gateway planned a {grid[0]}x{grid[1]} grid, but the decoded pixels need "
            f"{plan.grid[0]}x{plan.grid[1]}; save the image again",
        )
    planes, side = image.split(), tiling.tile_size
    del image
    tiles = np.empty((plan.tiles, side, side, len(planes)), np.uint8)

    def cut(colour: int) -> None:
        _cut_plane(planes[colour], plan, tiling.resample, tiles[..., colour])

    # Pillow resizes each colour on its own, so this changes no value.
    with ThreadPoolExecutor(len(planes)) as threads:
        list(threads.map(cut, range(len(planes))))
    return list(tiles)


def _cut_plane(original: Image.Image, plan: TilePlan, resample: int, out: Pixels) -> None:
    (columns, rows), side, plane = plan.grid, out.shape[1], original
    for size in plan.resizes:
        plane = plane.resize(size, resample)
    crops = np.asarray(plane).reshape(rows, side, columns, side).swapaxes(1, 2)
    out[: rows * columns] = crops.reshape(-1, side, side)
    if len(out) > rows * columns:
        source = original if plan.thumbnail == "original" else plane
        out[-1] = np.asarray(source.resize((side, side), resample))


def decode(data: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """What a viewer shows: upright, 8-bit RGB, with white behind any transparency."""
    with open_image(data, max_pixels) as opened:
        image = opened.stored
        if image.format == "PNG" and "transparency" in image.info:
            _scale_transparent_colour(image, depth=data[_PNG_DEPTH_AT])
        if image.mode.startswith("I;16"):
            image = _narrow(with_usual_greys(image))
        if image.has_transparency_data:
            image = _over_white(image)
        image.load()
    if image.mode != "RGB":
        image = image.convert("RGB")
    turn = opened.turn
    del opened  # and with it the stored pixels, before a turn makes one more copy
    return image if turn is None else image.transpose(turn)


def _scale_transparent_colour(image: Image.Image, depth: int) -> None:
    """Pillow scales these pixels to 8 bits, but not the value that marks the transparent ones."""
    colour, most = image.info["transparency"], (1 << depth) - 1
    if image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(sample >> 8 for sample in colour)
    elif image.mode == "L" and depth in (2, 4):
        image.info["transparency"] = (colour & most) * 255 // most


def _over_white(image: Image.Image) -> Image.Image:
    """Band by band, as the whole at once would need three more copies of the image."""
    flat = Image.new("RGB", image.size)
    for top in range(0, image.height, _BAND_ROWS):
        band = image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))
        white = Image.new("RGBA", band.size, "white")
        flat.paste(Image.alpha_composite(white, band.convert("RGBA")), (0, top))
    return flat


def _narrow(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips 16-bit grey, which leaves a white picture.
    wide = np.asarray(image)
    grey = (wide >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[wide == image.info["transparency"]] = 255
    return Image.fromarray(grey)
