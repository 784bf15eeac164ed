"""--quantization int8 and --dtype int16, through the real processes."""

import pytest

from tests.support.chats import CAT, QUESTION, ROCKET, ask
from tests.support.processes import serve, tilewire


def first_logprobs(service, photo):
    response = service.generate(
        ask(photo, QUESTION), max_dynamic_patch=1, max_tokens=1, logprobs=20
    )
    return {entry.token_id: entry.logprob for entry in response.choices[0].logprobs[0].top}


def distance(one, other):
    """Over the five likeliest of `one`. What `other` does not list counts as its least."""
    return max(abs(one[token] - other.get(token, min(other.values()))) for token in [*one][:5])


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_tiers_round_to_int8_and_stay_near_float32(tiny, service, ranks):
    with serve(tiny, "--quantization=int8", f"--tp={ranks}") as quantized:
        found = first_logprobs(quantized, CAT)
        assert quantized.process.log.read_text().count("linear layers: int8") == 2
    same, other = (distance(first_logprobs(service, photo), found) for photo in (CAT, ROCKET))
    assert 1e-4 < same < other / 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_tiers_say_that_they_use_int16_and_stay_near_float32(tiny, service, ranks):
    with serve(tiny, f"--tp={ranks}", dtype="int16") as rounded:
        found = first_logprobs(rounded, CAT)
        assert rounded.process.log.read_text().count("int16 and float32 on cpu") == 2
    same, other = (distance(first_logprobs(service, photo), found) for photo in (CAT, ROCKET))
    assert 1e-5 < same < other / 100


def test_a_refusal_reaches_the_user(tiny):
    result = tilewire("run", tiny, QUESTION, "--quantization=int8", "--dtype=float16")
    assert result.returncode == 1
    assert "--quantization int8 has no float16 kernels" in result.stderr
    assert "Traceback" not in result.stderr
    assert "Aborted" not in result.stderr
