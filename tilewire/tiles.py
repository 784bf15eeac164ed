"""The tile plan, which every tier derives alike, and the cache keys that follow from it."""

from dataclasses import dataclass
from typing import Literal, Protocol

from tilewire.hashing import digest

# Raise this whenever the same file would give other pixels, so that no stale embedding is reused.
PREPROCESSING_VERSION = 2

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class TilePlan:
    """Row-major crops of a grid, then a thumbnail of the whole image unless the grid is 1x1."""

    grid: Size
    resizes: tuple[Size, ...]  # applied in turn; the last one fills the grid exactly
    thumbnail: Literal["original", "resized"] | None  # what it is made from, if there is one

    @property
    def tiles(self) -> int:
        cells = self.grid[0] * self.grid[1]
        return cells + 1 if cells > 1 and self.thumbnail else cells


class Tiling(Protocol):
    """A family's way from an image to tiles, and from tiles to prompt text."""

    @property
    def tile_size(self) -> int: ...

    @property
    def rows_per_tile(self) -> int: ...

    @property
    def max_dynamic_patch(self) -> int:
        """The tile budget when nobody sets one."""

    @property
    def resample(self) -> int:
        """Pillow's number for the filter."""

    @property
    def placeholder(self) -> str: ...

    def plan(self, size: Size, max_dynamic_patch: int) -> TilePlan: ...

    def layout(self, plan: TilePlan) -> list[str | range]:
        """What stands for the image in a prompt: markup, and ranges of tiles."""


def image_key(data: bytes, plan: TilePlan, vision_fingerprint: str, salt: bytes) -> bytes:
    return digest(data, *plan.grid, PREPROCESSING_VERSION, vision_fingerprint, salt)


def tile_key(image: bytes, tile: int) -> bytes:
    return digest(image, tile)
