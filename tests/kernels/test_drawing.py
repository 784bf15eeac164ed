"""Every backend's draws, against transformers' filters in float64."""

import random

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tests.support.builds import LIBRARIES, WIDE, native_library
from tilewire_kernels.drawing import Draw
from tilewire_kernels.native.kernels import NativeKernels
from tilewire_kernels.reference import Kernels

GROUP, LEAST = 256, 2**-48


@pytest.fixture(params=["reference", *LIBRARIES, WIDE])
def kernels(request):
    torch.manual_seed(0)
    if request.param == "reference":
        return Kernels(torch.float32)
    return NativeKernels(torch.float32, native_library(request.param))


def drawn(kernels, logits, draws):
    return kernels.draw(torch.as_tensor(logits).repeat(len(draws), 1), draws).tolist()


def bits(flags):
    return np.packbits(np.asarray(flags, bool), bitorder="little")


def exact_token(logits, draw):
    scores = logits.double()[None]
    if draw.allowed is not None:
        flags = np.unpackbits(draw.allowed, count=len(logits), bitorder="little")
        scores[0, flags == 0] = -torch.inf
    if not draw.gain:
        return int(scores.argmax())
    scores *= draw.gain
    scores = TopKLogitsWarper(draw.top_k)(None, scores) if draw.top_k > 0 else scores
    groups = TopPLogitsWarper(draw.top_p)(None, scores)[0].softmax(0).split(GROUP)

    def pick(weights, chance):
        return int(torch.searchsorted(weights.cumsum(0), weights.cumsum(0)[-1] * chance))

    group = pick(torch.stack([each.sum() for each in groups]), draw.group_chance)
    return group * GROUP + pick(groups[group], draw.member_chance)


@pytest.mark.parametrize("size", [1, 7, 255, 256, 257, 1031, 20_011])
def test_each_row_of_a_mixed_batch_gets_the_exact_token(kernels, size):
    rng = random.Random(size)
    draws = []
    for _ in range(60):
        flags = [rng.random() < 0.3 for _ in range(rng.randrange(size + 20))]
        flags.insert(rng.randrange(min(size, len(flags) + 1)), True)
        draws.append(
            Draw(
                rng.choice([None, bits(flags)]),
                gain=rng.choice([0, 0.2, 1, 1, 3]),
                top_k=rng.choice([0, -1, 1, 20, 700, size, 2**31 - 1]),
                top_p=rng.choice([1, 0.1, 0.8, 0.95]),
                group_chance=rng.random(),
                member_chance=rng.random(),
            )
        )
    # Shifted, so that cuts fall on both sides of zero.
    logits = 3 * torch.randn(len(draws), size) + 20 * torch.randn(len(draws), 1)
    assert kernels.draw(logits.clone(), draws).tolist() == [*map(exact_token, logits, draws)]


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.6}])
def test_tokens_that_tie_at_the_cut_all_stay_and_none_below_it(kernels, cut):
    logits = torch.full([900], -30.0)
    logits[[0, 899]], logits[[5, 300, 700]], logits[301] = -0.01, torch.tensor([0, -0.0, 0]), 1.5
    chances = [LEAST, 0.05, 0.5, 0.95, 1]
    draws = [Draw(gain=1, group_chance=a, member_chance=b, **cut) for a in chances for b in chances]
    assert set(drawn(kernels, logits, draws)) == {5, 300, 301, 700}


@pytest.mark.parametrize("gain", [1e-30, 1, 1e5])
@pytest.mark.parametrize("cut", [{}, {"top_k": 50}, {"top_p": 1 - 1e-7}])
def test_the_most_extreme_chances_draw_only_allowed_tokens(kernels, gain, cut):
    allowed = bits([token in (300, 301, 600) for token in range(1000)])
    draws = [
        Draw(allowed, gain, group_chance=chance, member_chance=chance, **cut)
        for chance in (LEAST, 1)
    ]
    assert drawn(kernels, torch.zeros(1000), draws) == [300, 600]


def test_top_k_holds_where_the_temperature_makes_all_weights_equal(kernels):
    draws = [Draw(gain=1e-30, top_k=2, member_chance=chance) for chance in (LEAST, 1)]
    assert drawn(kernels, [1.0, 30.0, 3.0, 2.0], draws) == [1, 2]


def test_greedy_takes_the_first_of_the_likeliest(kernels):
    logits = torch.full([1000], -9.0).index_fill_(0, torch.tensor([270, 271, 999]), -2)
    assert drawn(kernels, logits, [Draw(), Draw(bits([1] * 270))]) == [270, 0]


@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("every", [1, 7])
def test_a_row_of_any_values_gets_a_token_of_the_vocabulary(kernels, odd, every):
    logits = torch.randn(300)
    logits[::every] = odd
    draws = [Draw(), Draw(gain=1), Draw(gain=1e5, top_k=60, top_p=0.5), Draw(bits([0]), gain=1)]
    assert all(0 <= token < 300 for token in drawn(kernels, logits, draws))
