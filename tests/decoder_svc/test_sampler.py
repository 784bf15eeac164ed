import numpy as np
import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.device import DEVICE
from tilewire.sampling import Sampling
from tilewire_decoder.adjustments import Adjustments
from tilewire_decoder.sampler import Row, sample
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.reference import Kernels

pytestmark = pytest.mark.gpu

DRAWS = 4000


def row(tokens=(0,), prompt_length=1, vocabulary=None, allowed=None, **options):
    sampling = Sampling(99, **options)
    if adjustments := Adjustments.if_any(sampling, tokens, prompt_length):
        adjustments.follow(len(tokens))
    return Row(sampling, len(tokens) - prompt_length, vocabulary, allowed, adjustments)


@pytest.fixture(params=["reference", "auto"])
def kernels(request):
    return choose_kernels("float32", DEVICE, request.param)


def samples(kernels, logits, rows):
    logits = torch.as_tensor(logits).to(DEVICE).expand(len(rows), -1).clone()
    return sample(logits, rows, kernels).wait()


def draws(kernels, logits, rows):
    return [each.token for each in samples(kernels, logits, rows)]


def draw(kernels, logits, *arguments, **options):
    return draws(kernels, logits, [row(*arguments, **options)])[0]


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
def test_draws_follow_the_distribution_that_transformers_gives(kernels, options, processors):
    logits, prompt = torch.tensor([1.5, -0.5, 0.3, 2.0, 1.0, -1.0, 0.0, 0.6]), [0, 1]
    scores = logits[None].clone()
    for processor in processors:
        scores = processor(torch.tensor([prompt]), scores)
    expected = scores[0].softmax(0)
    tokens = torch.tensor(
        draws(kernels, logits, [row(prompt, 2, seed=n, **options) for n in range(DRAWS)])
    )
    found = tokens.bincount(minlength=len(logits)) / DRAWS
    assert torch.equal(found > 0, expected > 0)
    torch.testing.assert_close(found, expected, atol=0.025, rtol=0)


def test_a_nucleus_of_hundreds_of_tokens_is_kept_whole(kernels):
    logits = -torch.arange(1000) / 1e4
    kept = TopPLogitsWarper(0.6)(None, logits[None].clone())[0].isfinite().sum()
    assert (
        kept - 10
        < max(draws(kernels, logits, [row(seed=n, top_p=0.6) for n in range(1000)]))
        < kept
    )


def test_a_draw_depends_only_on_the_seed_and_the_position(kernels):
    def answer(seed, history, order):
        return {
            at: draw(kernels, torch.zeros(999), [history] * (1 + at), seed=seed) for at in order
        }

    first = answer(7, 0, range(20))
    assert first == answer(7, 5, reversed(range(20)))
    assert first != answer(8, 0, range(20))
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
def test_presence_and_frequency_count_the_answer_and_not_the_prompt(kernels, options, token):
    assert draw(kernels, [2.0, 1.8, 1.0], [2, 2, 0, 0, 1], 2, temperature=0, **options) == token


@pytest.mark.parametrize(("generated", "token"), [(1, 2), (2, 0)])
def test_stop_tokens_wait_for_min_tokens(kernels, generated, token):
    options = {"temperature": 0, "min_tokens": 2, "stop_token_ids": frozenset({0, 1})}
    assert draw(kernels, [3.0, 2.0, 1.0], [2] * (1 + generated), **options) == token


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 1, "temperature": 1e300}]
)
def test_extreme_settings_pick_the_likeliest_token(kernels, options):
    assert {draw(kernels, [1.0, 30.0, 2.0], seed=seed, **options) for seed in range(20)} == {1}


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 1},
        {"top_p": 0.2},
        {"top_p": 1e-300, "top_k": 5},
        {"top_p": 1e-9, "temperature": 1e9},
    ],
)
def test_a_cut_that_asks_for_one_token_is_greedy_even_at_a_tie(kernels, options):
    logits = torch.zeros(700).index_fill_(0, torch.tensor([300, 301, 699]), 20)
    rows = [row(temperature=0), *(row(seed=seed, **options) for seed in range(30))]
    assert set(draws(kernels, logits, rows)) == {300}


def test_draws_are_fair_across_the_groups_that_they_are_made_in(kernels):
    logits = torch.full([700], -torch.inf).index_fill_(0, torch.tensor([3, 255, 256, 699]), 0.0)
    logits = logits.clamp(min=-1e4)
    logits[699] = torch.tensor(3.0).log()
    found = (
        torch.tensor(draws(kernels, logits, [row(seed=n) for n in range(DRAWS)])).bincount() / DRAWS
    )
    torch.testing.assert_close(found, logits.softmax(0), atol=0.025, rtol=0)


EVERY_KIND = [
    row(temperature=0),
    row(seed=1, top_k=5, logprobs=2),
    row(seed=2, top_p=0.3, temperature=3),
    row([1, 2, 2, 7], 1, temperature=0, repetition_penalty=9, frequency_penalty=2),
    row(seed=3, vocabulary=20, min_tokens=1, stop_token_ids=frozenset(range(19))),
    row(temperature=0, logit_bias={11: 100.0}, logprobs=0),
    row(seed=4, allowed=np.array([0, 0b100], np.uint8)),
]


def test_each_request_gets_in_a_batch_what_it_gets_alone(kernels):
    logits = torch.randn(len(EVERY_KIND), 300, generator=torch.Generator().manual_seed(0))
    together = draws(kernels, logits, EVERY_KIND)
    assert together == [
        draws(kernels, own, [one])[0] for own, one in zip(logits, EVERY_KIND, strict=True)
    ]
    assert together[-3:] == [19, 11, 10]


def test_the_host_reads_no_value_before_the_one_transfer():
    # A meta tensor has no values, so whatever would wait for a GPU raises here.
    kernels = Kernels(torch.float32, torch.device("meta"))
    logits = torch.empty(len(EVERY_KIND), 300, device="meta")
    assert sample(logits, EVERY_KIND, kernels).tokens.shape == (len(EVERY_KIND),)


def test_logprobs_are_the_models_own_and_leave_out_the_tables_padding(kernels):
    logits = torch.tensor([1.0, 3.0, 2.0, 0.0, 50.0])
    options = {"temperature": 0.1, "logit_bias": {3: 100.0}, "vocabulary": 4}
    two, many, none = samples(kernels, logits, [row(logprobs=n, **options) for n in (2, 20, None)])
    exact = logits[:4].log_softmax(0).tolist()
    assert (two.logprobs.chosen.token_id, two.logprobs.chosen.logprob) == (
        3,
        pytest.approx(exact[3]),
    )
    assert {top.token_id: top.logprob for top in two.logprobs.top} == pytest.approx(
        {1: exact[1], 2: exact[2]}
    )
    assert ([top.token_id for top in many.logprobs.top], none.logprobs) == ([1, 2, 0, 3], None)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_row_fails_alone_and_still_leaves_a_valid_token(kernels, bad):
    logits = torch.tensor([[0.0, bad, 1.0], [0.0, 90.0, 1.0]], device=DEVICE)
    found = sample(logits, [row(top_p=0.5, top_k=2)] * 2, kernels)
    assert [each and each.token for each in found.wait()] == [None, 1]
    assert 0 <= found.tokens[0] < 3
