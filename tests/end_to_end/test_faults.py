"""One request's trouble stays its own."""

import base64
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from PIL import Image

from tests.support.chats import ASTRONAUT, CHATS, QUESTION, ask, saved
from tests.support.processes import (
    DEADLINE,
    encoder,
    separate_tiers,
    text_and_tokens,
    tokens,
    wait_until,
)
from tests.support.proxy import proxy_to
from tests.support.tiny import write_smolvlm
from tilewire.errors import Reason, RequestError

VICTIM = ask(ASTRONAUT, QUESTION)  # 17 tiles of 16 rows, 96 wide


@pytest.fixture(scope="module")
def proxy(tiny):
    with encoder(tiny) as process, proxy_to(process.address) as running:
        yield running


@pytest.fixture(scope="module")
def tiers(tiny, proxy):
    with separate_tiers(tiny, [proxy.address]) as running:
        yield running


def assert_neighbours_finish(tiers, reference):
    responses = tiers.generate_together([*CHATS.values()])
    assert [*map(tokens, responses)] == [reference.answer(chat).tokens for chat in CHATS.values()]


def in_third_tile(**changes):
    def tamper(tiles):
        for tile in tiles:
            for name, change in changes.items() if tile.tile == 2 else ():
                setattr(tile, name, change(getattr(tile, name)))
            yield tile

    return tamper


def one_extra(tiles):
    for tile in tiles:
        yield tile
    yield tile


def starting_with(number):
    return lambda data: struct.pack("<f", number) + data[4:]


FAULTS = {
    "too few rows": (
        in_third_tile(rows=lambda _: 15, data=lambda data: data[:-384]),
        "15 rows for the 16 placeholders of tile 3",
    ),
    "too many rows": (
        in_third_tile(rows=lambda _: 17, data=lambda data: data + data[:384]),
        "17 rows for the 16 placeholders of tile 3",
    ),
    "too few tiles": (lambda tiles: iter([*tiles][:-1]), "256 rows for 272 placeholders"),
    "too many tiles": (one_extra, "288 rows for 272 placeholders"),
    "wrong order": (lambda tiles: reversed([*tiles]), "tile 17 in place of tile 1"),
    "wrong width": (
        in_third_tile(width=lambda _: 192, data=lambda data: data * 2),
        "rows 192 wide, but the decoder's are 96",
    ),
    "short payload": (
        in_third_tile(data=lambda data: data[:-4]),
        "6140 bytes for tile 3, not 6144",
    ),
    "unknown dtype": (in_third_tile(dtype=lambda _: 0), "unknown dtype 0"),
    "NaN": (in_third_tile(data=starting_with(float("nan"))), "1 non-finite values among the 1536"),
    "infinity": (in_third_tile(data=starting_with(float("-inf"))), "1 non-finite values"),
    "another model": (
        in_third_tile(vision_fingerprint=lambda _: "f" * 16),
        "fingerprint f{16}, but the decoder's model needs [0-9a-f]{16}",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_encoder_fails_one_request_with_both_numbers(tiers, proxy, reference, fault):
    proxy.tamper[ASTRONAUT], message = FAULTS[fault]
    with ThreadPoolExecutor() as pool:
        neighbours = pool.submit(assert_neighbours_finish, tiers, reference)
        with pytest.raises(RequestError, match=f"image 1: the encoder .*{message}") as caught:
            tiers.generate(VICTIM, max_tokens=1)
        neighbours.result()
    assert caught.value.reason is (
        Reason.NON_FINITE if "non-finite" in message else Reason.MISMATCH
    )
    tiers.wait_until_nothing_is_held()


@contextmanager
def held_after_one_tile(proxy):
    release = threading.Event()

    def tamper(tiles):
        yield next(tiles)
        release.wait(DEADLINE)
        yield from tiles

    proxy.tamper[ASTRONAUT] = tamper
    try:
        yield
    finally:
        release.set()


def wait_for_first_tile_to_be_prefilled(tiers):
    wait_until(lambda: tiers.state("decoder").reserved_rows == 16 * 16, "one tile's prefill")


def test_prefill_starts_on_the_first_tile_and_the_wait_delays_no_other(tiers, proxy, reference):
    with held_after_one_tile(proxy):
        stream = tiers.stream(VICTIM)
        wait_for_first_tile_to_be_prefilled(tiers)
        assert_neighbours_finish(tiers, reference)
    assert text_and_tokens(stream)[1] == reference.answer(VICTIM).tokens


def test_in_throughput_mode_answers_wait_for_others_tiles_but_not_for_ever(
    tiny, proxy, reference, tmp_path
):
    talk = ask(QUESTION)
    with (
        proxy_to(proxy.address, socket=f"unix:{tmp_path}/e") as near,
        separate_tiers(tiny, [near.address], "--performance-mode=throughput") as tiers,
    ):
        with held_after_one_tile(near):
            stream = tiers.stream(VICTIM)
            wait_for_first_tile_to_be_prefilled(tiers)
            asked = time.monotonic()
            assert tokens(tiers.generate(talk, max_tokens=3)) == reference.answer(talk).tokens[:3]
            assert time.monotonic() - asked >= 2  # a second before each of its two decodes
            assert tiers.state("decoder").reserved_rows == 16 * 16
        assert text_and_tokens(stream)[1] == reference.answer(VICTIM).tokens


def test_cancelling_in_mid_prefill_frees_everything_in_both_tiers(tiers, proxy):
    with held_after_one_tile(proxy):
        stream = tiers.stream(VICTIM)
        wait_for_first_tile_to_be_prefilled(tiers)
        assert tiers.state("decoder").used_blocks
        assert tiers.state("encoder").staged_bytes == len(ASTRONAUT)
        stream.cancel()
        tiers.wait_until_nothing_is_held()


@pytest.mark.parametrize("stream", ["true", "false"])
def test_an_http_client_that_hangs_up_frees_everything(tiers, proxy, stream):
    url = f"data:image/png;base64,{base64.b64encode(ASTRONAUT).decode()}"
    content = f'[{{"type": "image_url", "image_url": "{url}"}}]'
    body = f'{{"stream": {stream}, "messages": [{{"role": "user", "content": {content}}}], '
    body += f'"cache_salt": "{stream}"}}'
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with held_after_one_tile(proxy):
        with socket.create_connection(("127.0.0.1", urlsplit(tiers.url).port)) as connection:
            connection.sendall((head + body).encode())
            wait_for_first_tile_to_be_prefilled(tiers)
        tiers.wait_until_nothing_is_held()


def test_a_request_that_runs_out_of_time_names_the_limit_and_frees_everything(tiny, proxy):
    with (
        separate_tiers(tiny, [proxy.address], gateway_flags=["--request-timeout=1"]) as tiers,
        held_after_one_tile(proxy),
    ):
        with pytest.raises(RequestError, match=r"more than 1 s.*--request-timeout"):
            tiers.generate(VICTIM)
        tiers.wait_until_nothing_is_held()


def test_an_encoder_with_other_weights_gets_no_images_and_a_dead_one_is_passed_over(
    tiny, tmp_path, reference
):
    with (
        encoder(write_smolvlm(tmp_path, seed=1)) as stranger,
        encoder(tiny) as first,
        encoder(tiny) as second,
        separate_tiers(
            tiny,
            [stranger.address, first.address, second.address],
            gateway_flags=["--failover-timeout=2"],
        ) as tiers,
    ):
        assert_neighbours_finish(tiers, reference)
        first.popen.kill()
        # With this many images, several meet the dead encoder at once.
        many = ask(*(saved(Image.new("L", (9, 9), shade)) for shade in range(20)))
        assert tiers.generate(many, max_dynamic_patch=1).usage.completion_tokens == 32
        assert_neighbours_finish(tiers, reference)
        second.popen.kill()
        tiers.process.logged(f"{second.address} does not answer")
        with pytest.raises(RequestError, match=r"vision fingerprint is \w{16}, not \w{16}"):
            tiers.generate(VICTIM)
        assert (
            tokens(tiers.generate(CHATS["no image"])) == reference.answer(CHATS["no image"]).tokens
        )
