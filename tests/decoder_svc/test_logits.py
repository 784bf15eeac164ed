import pytest
import torch

from tests.support.chats import CHATS
from tests.support.pipeline import Pipeline
from tests.support.tiny import ROWS_PER_TILE


@pytest.fixture(scope="module")
def pipeline(tiny):
    return Pipeline(tiny)


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("budget", [1, 5, ROWS_PER_TILE - 1, ROWS_PER_TILE, 33, 100, 512])
def test_chunk_boundary_inside_a_tile_gives_the_logits_of_transformers(
    pipeline, reference, chat, budget
):
    expected = reference.answer(CHATS[chat])
    logits = pipeline.forced_logits(pipeline.prepare(CHATS[chat]), expected.tokens, budget)
    torch.testing.assert_close(logits, expected.logits, atol=1e-4, rtol=0)
    assert logits.argmax(1).tolist() == expected.tokens


def test_bfloat16_stays_near_float32(tiny, reference):
    expected, pipeline = reference.answer(CHATS["two images"]), Pipeline(tiny, "bfloat16")
    logits = pipeline.forced_logits(pipeline.prepare(CHATS["two images"]), expected.tokens)
    assert 0 < (logits - expected.logits).norm() / expected.logits.norm() < 0.03
