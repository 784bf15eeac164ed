import pytest

from tilewire.errors import StartupError
from tilewire_decoder.capacity import Capacity

GIB, BLOCK_BYTES = 1 << 30, 1 << 21
CAPACITY = Capacity(max_model_len=32_768, step_tokens=8192, step_sequences=256, buffer_bytes=GIB)


def blocks(free_gib, utilization=0.9, asked=None):
    return CAPACITY.blocks_on_gpu(BLOCK_BYTES, asked, utilization, int(free_gib * GIB), 80 * GIB)


def test_the_cache_fills_the_gpu_to_its_share_whoever_holds_the_rest():
    assert (blocks(60), blocks(40), blocks(60, 0.5)) == (51 * 512, 31 * 512, 19 * 512)
    assert blocks(60, asked=3 * GIB) == 3 * 512


def test_a_gpu_too_small_for_one_request_names_remedies_that_work():
    message = "take 71.0 of the GPU's 80.0 GiB.*--max-model-len to 16384.*utilization to 0.92"
    with pytest.raises(StartupError, match=message):
        blocks(10)
    assert blocks(10, 0.92) >= CAPACITY.request_blocks
    with pytest.raises(StartupError, match="its GPU has room for 9,663,676,416"):
        blocks(10, asked=10 * GIB)


@pytest.mark.parametrize("limits", [(100, 1, 1), (100, 2, 2), (100, 512, 8), (4096, 64, 64)])
def test_the_heaviest_step_fills_the_token_budget_with_valid_runs(limits):
    runs = Capacity(*limits, 0).heaviest_step()
    assert sum(end - start for start, end, _ in runs) == limits[1]
    assert all(0 <= start < end == limits[0] <= 32 * len(table) for start, end, table in runs)
    assert len(runs) >= limits[2] - 1
