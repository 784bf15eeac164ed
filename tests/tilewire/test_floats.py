import pytest
import torch

from tilewire.floats import count_non_finite


@pytest.mark.parametrize(
    ("name", "dtype"), [("F32", torch.float32), ("BF16", torch.bfloat16), ("F16", torch.float16)]
)
@pytest.mark.parametrize("odd", [[], [torch.inf], [-torch.inf], [torch.nan], [-torch.nan] * 2])
def test_non_finite_values_of_either_sign_are_counted_and_the_largest_are_not(name, dtype, odd):
    limits = torch.finfo(dtype)
    values = torch.tensor([limits.max, limits.min, -0.0, *odd], dtype=dtype)
    assert count_non_finite(values.view(torch.uint8).numpy().tobytes(), name) == len(odd)
