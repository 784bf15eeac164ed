"""Three real processes give transformers' tokens, whatever the batch, the budget or the cache."""

import pytest

from tests.support.chats import ASTRONAUT, CAT, CHATS, QUESTION, ROCKET, ask, opened, saved
from tests.support.processes import serve, tokens
from tests.support.reference import Reference
from tests.support.tiny import ROWS_PER_TILE, WIDTH, write_smolvlm


def assert_expected(response, expected):
    assert list(response.prompt_token_ids) == expected.prompt
    assert tokens(response) == expected.tokens


@pytest.mark.parametrize("chat", CHATS)
def test_alone(service, reference, chat):
    assert_expected(service.generate(CHATS[chat]), reference.answer(CHATS[chat]))


def test_inside_a_batch(service, reference):
    chats = [*CHATS.values()] * 4
    for chat, response in zip(chats, service.generate_together(chats), strict=True):
        assert_expected(response, reference.answer(chat))
    service.wait_until_nothing_is_held()


def test_from_the_prefix_cache(service, reference):
    service.generate(CHATS["one image"], salt="prefix")
    encoded = service.state("encoder").encoded_tiles
    for chat in CHATS["one image"], CHATS["second turn"]:
        response = service.generate(chat, salt="prefix")
        assert_expected(response, reference.answer(chat))
        assert response.usage.cached_tokens >= 13 * ROWS_PER_TILE
    assert service.state("encoder").encoded_tiles == encoded


def test_two_images_under_one_prompt_share_no_block_and_get_their_own_answers(service, reference):
    rocket, cat = (service.generate(ask(image, QUESTION), salt="two") for image in (ROCKET, CAT))
    assert rocket.prompt_token_ids == cat.prompt_token_ids
    assert cat.usage.cached_tokens == 0
    assert tokens(rocket) != tokens(cat)
    assert_expected(cat, reference.answer(ask(CAT, QUESTION)))


def test_one_image_at_two_tile_budgets_shares_no_block(service, reference):
    chat = ask(ASTRONAUT, QUESTION)
    larger, smaller = (service.generate(chat, salt="budget", max_dynamic_patch=n) for n in (16, 9))
    assert larger.prompt_token_ids[:48] == smaller.prompt_token_ids[:48]
    assert smaller.usage.cached_tokens == 0
    assert_expected(smaller, reference.answer(chat, size={"longest_edge": 192}))


@pytest.fixture(scope="module")
def cramped(tiny):
    """Steps that cut tiles, room for two tiles, no tile cache, and blocks for 640 tokens."""
    flags = [
        "--max-num-batched-tokens=7",
        f"--embedding-buffer-bytes={2 * ROWS_PER_TILE * WIDTH * 4}",
        "--encoder-cache-bytes=0",
        "--max-model-len=640",
        "--kv-cache-memory-bytes=640KiB",
    ]
    with serve(tiny, *flags) as running:
        yield running


def test_with_a_buffer_smaller_than_the_waiting_requests_need(cramped, reference):
    chats = [*CHATS.values()] * 3
    for chat, response in zip(chats, cramped.generate_together(chats), strict=True):
        assert_expected(response, reference.answer(chat))
    cramped.wait_until_nothing_is_held()


@pytest.mark.parametrize("temperature", [0, 1])
def test_after_preemption(cramped, service, temperature):
    # Each grows to fill the pool, so a preempted one loses its blocks and pulls its tiles again.
    chats = [ask(ROCKET, "A"), ask(CAT, "B"), ask(ROCKET, "C")]
    options = {"max_dynamic_patch": 4, "max_tokens": 520, "temperature": temperature, "seed": 3}
    preemptions, encoded = (
        cramped.state("decoder").preemptions,
        cramped.state("encoder").encoded_tiles,
    )
    responses = cramped.generate_together(chats, **options)
    assert cramped.state("decoder").preemptions > preemptions
    assert cramped.state("encoder").encoded_tiles > encoded + 3 * 5
    assert [*map(tokens, responses)] == [tokens(service.generate(c, **options)) for c in chats]
    cramped.wait_until_nothing_is_held()


def test_tiles_and_images_over_the_default_grpc_limit(tmp_path):
    folder = write_smolvlm(tmp_path, width=4104, tile_size=256)  # 256 rows: just over 4 MiB
    chat = ask(saved(opened(CAT).resize((1500, 1000)), "BMP"), QUESTION)
    expected = Reference(folder).answer(chat, size={"longest_edge": 256})
    with serve(folder) as wide:
        assert_expected(wide.generate(chat, max_dynamic_patch=1), expected)
