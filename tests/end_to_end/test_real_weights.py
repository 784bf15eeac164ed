"""SmolVLM-256M-Instruct itself, in float32, against transformers."""

import re

import pytest
import torch

from tests.support.chats import CAT, CHATS, QUESTION, ROCKET, ask, messages
from tests.support.pipeline import Pipeline
from tests.support.processes import serve, text_and_tokens, tilewire, tokens
from tests.support.reference import Reference
from tilewire.errors import StartupError
from tilewire.model.catalog import describe
from tilewire.model.files import locate
from tilewire_gateway.prompt import PromptBuilder

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

pytestmark = [pytest.mark.real_weights, pytest.mark.timeout(600)]

# One case has all 13 tiles. The others have fewer, as a tile takes seconds on a small CPU.
CASES = {
    "no image": (None, {}),
    "one image": (None, {}),
    "two images": (1, {"size": {"longest_edge": 512}}),
    "second turn": (1, {"size": {"longest_edge": 512}}),
}


@pytest.fixture(scope="module")
def folder():
    return locate(MODEL, weights=True)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def service(folder):
    with serve(folder, "--max-num-batched-tokens=50") as running:
        yield running


@pytest.mark.parametrize("case", CASES)
def test_alone(service, reference, case):
    budget, options = CASES[case]
    expected = reference.answer(CHATS[case], **options)
    response = service.generate(CHATS[case], max_dynamic_patch=budget)
    assert list(response.prompt_token_ids) == expected.prompt
    assert tokens(response) == expected.tokens


def test_inside_a_batch(service, reference):
    streams = {
        case: service.stream(CHATS[case], max_dynamic_patch=CASES[case][0]) for case in CASES
    }
    company = service.stream(ask("Count."), max_tokens=100)  # its decodes join their first chunks
    for case, stream in streams.items():
        assert text_and_tokens(stream)[1] == reference.answer(CHATS[case], **CASES[case][1]).tokens
    company.cancel()
    service.wait_until_nothing_is_held()


def test_the_answer_names_what_is_in_the_photo(service):
    for photo, word in (CAT, "cat"), (ROCKET, "rocket"):
        response = service.generate(ask(photo, QUESTION), max_dynamic_patch=1)
        assert word in response.choices[0].text.lower()


def test_logits_along_a_forced_sequence(folder, reference):
    expected = reference.answer(CHATS["two images"], **CASES["two images"][1])
    pipeline = Pipeline(folder)
    logits = pipeline.forced_logits(pipeline.prepare(CHATS["two images"], 1), expected.tokens)
    torch.testing.assert_close(logits, expected.logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "quantization", "most"),
    [("int16", None, 1e-4), ("bfloat16", None, 0.02), ("auto", None, 0.02), ("auto", "int8", 0.02)],
)
def test_lower_precision_stays_near_float32(folder, reference, dtype, quantization, most):
    expected = reference.answer(CHATS["two images"], **CASES["two images"][1])
    pipeline = Pipeline(folder, dtype, quantization=quantization)
    logits = pipeline.forced_logits(pipeline.prepare(CHATS["two images"], 1), expected.tokens)
    exact, found = expected.logits.double().log_softmax(1), logits.double().log_softmax(1)
    assert 0 < (exact.exp() * (exact - found)).sum(1).mean() < most


def test_awkward_text_gives_the_same_ids(folder, reference):
    chat = [("system", " a  1 <b> 猫\r\n"), ("user", "x\n", CAT, "\n\n  12 ", " y"), ("user", "")]
    prompt = PromptBuilder(folder, describe(folder)).build(messages(chat), 16, 8192)
    assert prompt.token_ids == reference.inputs(chat)["input_ids"][0].tolist()


@pytest.mark.parametrize("size", [2, 3])
def test_tensor_parallel(folder, reference, size):
    budget, options = CASES["two images"]
    with serve(folder, f"--tp={size}") as parallel:
        response = parallel.generate(CHATS["two images"], max_dynamic_patch=budget)
    assert tokens(response) == reference.answer(CHATS["two images"], **options).tokens


@pytest.mark.usefixtures("folder")
def test_check_compares_hashes_with_the_hub():
    result = tilewire("check", MODEL)
    assert result.returncode == 0
    assert re.search(r"hashes: 1\d files match the hub", result.stdout)


def test_a_revision_of_the_hub_can_be_named():
    latest = locate(MODEL, weights=False)
    assert locate(f"{MODEL}@{latest.name}", weights=False) == latest
    with pytest.raises(StartupError, match="no-such-branch"):
        locate(f"{MODEL}@no-such-branch", weights=False)
