import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tilewire.sampling import Sampling
from tilewire_decoder.sampler import sample

DRAWS = 4000


def draw(logits, tokens=(0,), prompt_length=1, **options):
    return sample(torch.as_tensor(logits).clone(), Sampling(99, **options), tokens, prompt_length)


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"repetition_penalty": 3.0}, [RepetitionPenaltyLogitsProcessor(3.0)]),
        (
            {"temperature": 2.0, "top_k": 5, "top_p": 0.75},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(5), TopPLogitsWarper(0.75)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(options, processors):
    logits, prompt = torch.tensor([1.5, -0.5, 0.3, 2.0, 1.0, -1.0, 0.0, 0.6]), [0, 1]
    scores = logits[None].clone()
    for processor in processors:
        scores = processor(torch.tensor([prompt]), scores)
    expected = scores[0].softmax(0)
    tokens = torch.tensor([draw(logits, prompt, 2, seed=seed, **options) for seed in range(DRAWS)])
    found = tokens.bincount(minlength=len(logits)) / DRAWS
    assert torch.equal(found > 0, expected > 0)
    torch.testing.assert_close(found, expected, atol=0.025, rtol=0)


def test_a_nucleus_of_hundreds_of_tokens_is_kept_whole():
    logits = -torch.arange(1000) / 1e4
    kept = TopPLogitsWarper(0.6)(None, logits[None].clone())[0].isfinite().sum()
    assert kept - 10 < max(draw(logits, seed=seed, top_p=0.6) for seed in range(1000)) < kept


def test_a_draw_depends_only_on_the_seed_and_the_position():
    def draws(seed, history, order):
        return {at: draw(torch.zeros(999), [history] * (1 + at), seed=seed) for at in order}

    first = draws(7, 0, range(20))
    assert first == draws(7, 5, reversed(range(20)))
    assert first != draws(8, 0, range(20))
    assert len(set(first.values())) > 15


@pytest.mark.parametrize(
    ("options", "token"),
    [
        ({}, 0),
        ({"presence_penalty": 0.5}, 0),
        ({"presence_penalty": 1.1}, 2),
        ({"frequency_penalty": 0.3}, 1),
        ({"frequency_penalty": 0.9}, 2),
    ],
)
def test_presence_and_frequency_count_the_answer_and_not_the_prompt(options, token):
    assert draw([2.0, 1.8, 1.0], [2, 2, 0, 0, 1], 2, temperature=0, **options) == token


@pytest.mark.parametrize(("generated", "token"), [(1, 2), (2, 0)])
def test_stop_tokens_wait_for_min_tokens(generated, token):
    options = {"temperature": 0, "min_tokens": 2, "stop_token_ids": frozenset({0, 1})}
    assert draw([3.0, 2.0, 1.0], [2] * (1 + generated), **options) == token


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 1, "temperature": 1e300}]
)
def test_extreme_settings_pick_the_likeliest_token(options):
    assert {draw([1.0, 30.0, 2.0], seed=seed, **options) for seed in range(20)} == {1}
