import pytest
import torch

from tests.support.builds import LIBRARIES, WIDE, native_library
from tilewire_kernels.native.finite import has_non_finite


@pytest.mark.parametrize("name", [*LIBRARIES, WIDE])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [1, 32, 301])
def test_one_odd_value_is_found_anywhere_and_the_largest_are_not_odd(name, dtype, size):
    library, limits = native_library(name), torch.finfo(dtype)
    padded = torch.full([size + 2], torch.nan, dtype=dtype)  # so that reading too far shows
    x = padded[1:-1]
    x[::2], x[1::2] = limits.max, limits.min
    assert not has_non_finite(library, x)
    for index in range(size):
        for odd in torch.inf, -torch.inf, torch.nan, -torch.nan:
            x[index] = odd
            assert has_non_finite(library, x)
        x[index] = 0
