from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from tilewire.model.families.internvl import InternVlTiling

TILING = InternVlTiling(448, 256, 12, 1, dynamic=True, thumbnail=True)
SIDES = st.integers(1, 6000) | st.integers(1, 20).map(lambda count: 224 * count)


@pytest.mark.parametrize(
    ("size", "grid", "placeholders"),
    [
        ((448, 448), (1, 1), 256),
        ((640, 480), (4, 3), 3328),
        ((1000, 1000), (3, 3), 2560),
        ((1920, 1080), (4, 2), 2304),
        ((1240, 1754), (2, 3), 1792),
        ((3024, 4032), (3, 4), 3328),
        ((5000, 100), (12, 1), 3328),
    ],
)
def test_known_sizes(size, grid, placeholders):
    plan = TILING.plan(size, 12)
    assert (plan.grid, plan.tiles * TILING.rows_per_tile) == (grid, placeholders)


@settings(max_examples=1000)
@given(width=SIDES, height=SIDES, budget=st.sampled_from([1, 4, 6, 12, 24, 40]))
def test_the_grid_is_that_of_transformers(width, height, budget):
    expected = get_optimal_tiled_canvas((height, width), (448, 448), 1, budget)
    assert TILING.plan((width, height), budget).grid == expected


def test_a_config_can_turn_off_the_grid_or_the_thumbnail():
    assert replace(TILING, dynamic=False).plan((640, 480), 12).tiles == 1
    assert replace(TILING, thumbnail=False).plan((640, 480), 12).tiles == 12
