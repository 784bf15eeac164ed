"""Past its bounds a server refuses at once, says when to come back, and does not grow."""

import asyncio
import base64
import socket
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import takewhile

import aiohttp
import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

import tilewire
from tests.support.chats import ROCKET, ask
from tests.support.fleet import get, metric, wait_for_replicas
from tests.support.load import small_chats
from tests.support.processes import DEADLINE, describe, request, serve, tokens, wait_until
from tilewire.errors import RequestError
from tilewire.internal.v1.encoder_pb2 import StageRequest, StageResponse
from tilewire.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from tilewire.v1.inference_pb2 import GenerateBatchRequest, GetModelInfoRequest

CLIENTS = 500


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def small(tiny, media):
    """Its queues hold less than a tenth of what the clients send."""
    flags = ["--max-queued-tiles=100", "--max-queued-tokens=3000", "--max-inflight-bytes=12MiB"]
    flags += ["--encoder-cache-bytes=1MiB", "--kv-cache-memory-bytes=16MiB"]
    flags += ["--allowed-media-networks=127.0.0.1", f"--allowed-local-media-path={media}"]
    with serve(tiny, *flags, "--staged-image-timeout=1", "--disable-log-requests") as service:
        yield service


def wait_until_it_has_room(service):
    service.wait_until_nothing_is_held()
    time.sleep(0.2)  # a gateway remembers a refusal for a moment


async def wave(service, number):
    url = f"data:image/jpeg;base64,{base64.b64encode(small_chats()[1][0][1]).decode()}"
    contents = [[{"type": "image_url", "image_url": url}], "Many words. " * 30]

    async def one(session, client):
        body = {"messages": [{"role": "user", "content": contents[client % 2]}], "max_tokens": 8}
        body |= {"cache_salt": f"{number} {client}", "ignore_eos": True}
        async with session.post(f"{service.url}/v1/chat/completions", json=body) as response:
            reply = await response.json()
        if response.status == 200:
            assert reply["usage"]["completion_tokens"] == 8
        else:
            assert (response.status, reply["error"]["code"]) == (429, "overloaded")
            assert 1 <= int(response.headers["Retry-After"]) <= 60
        return response.status

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return Counter(await asyncio.gather(*(one(session, i) for i in range(CLIENTS))))


@pytest.mark.anyio
async def test_each_of_500_clients_gets_an_answer_or_a_refusal_and_memory_is_flat(small):
    sizes = []
    for number in range(10):
        endings = await wave(small, number)
        assert (endings.total(), {*endings}) == (CLIENTS, {200, 429})
        sizes.append(sum(tier.memory_info().rss for tier in small.process.descendants()))
    assert sizes[-1] < 1.03 * sizes[3]
    small.wait_until_nothing_is_held()


@pytest.mark.parametrize(
    ("chat", "flag"),
    [(ask(ROCKET), "--max-queued-tiles"), (ask("Many words. " * 80), "--max-queued-tokens")],
)
def test_grpc_refusals_count_tiles_and_tokens_and_carry_a_hint(small, chat, flag):
    calls = [small.stub.Generate.future(request(chat), timeout=DEADLINE) for _ in range(40)]
    refusals = [call for call in calls if call.code() is not grpc.StatusCode.OK]
    assert {call.code() for call in refusals} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert any(flag in call.details() for call in refusals)
    hint = error_details_pb2.RetryInfo()
    assert any(detail.Unpack(hint) for detail in rpc_status.from_call(refusals[0]).details)
    assert hint.retry_delay.seconds >= 1


def test_the_python_client_reads_the_hint(small):
    prompts = [tilewire.Request("?", [ROCKET], cache_salt=str(number)) for number in range(40)]
    with tilewire.Client(small.address) as client:
        results = client.generate_all(prompts, concurrency=40, max_tokens=1)
    refusals = [result for result in results if isinstance(result, tilewire.Error)]
    assert {(each.reason, 1 <= each.retry_after <= 60) for each in refusals} == {
        ("OVERLOADED", True)
    }


def test_images_count_against_the_gateways_bytes_before_they_are_fetched_or_read(small, media):
    def send(url):
        message = request(ask(b""))
        message.messages[0].parts[0].image.url = url
        return small.stub.Generate.future(message, timeout=DEADLINE)

    def held():
        return metric(get(f"{small.url}/metrics"), "tilewire_gateway_inflight_bytes")

    size = 8 << 20  # one fits, and two do not
    (media / "large").write_bytes(bytes(size))
    with socket.create_server(("127.0.0.1", 0)) as site, ExitStack() as connections:
        site.settimeout(DEADLINE)

        def promised():
            call = send(f"http://127.0.0.1:{site.getsockname()[1]}/")
            connection = connections.enter_context(site.accept()[0])
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
            return call

        first = promised()
        wait_until(lambda: held() > size, "the fetch to be counted")
        for call in promised(), send(str(media / "large")):
            assert call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            assert "--max-inflight-bytes" in call.details()
            assert "retry-after" in dict(call.trailing_metadata())
        first.cancel()
        wait_until(lambda: held() == 0, "the bytes to be given back")


def test_a_request_larger_than_a_whole_queue_is_still_served(small):
    images = [ROCKET + bytes([number]) for number in range(8)]  # 104 tiles
    wait_until_it_has_room(small)
    assert len(tokens(small.generate(ask(*images), max_tokens=2))) == 2


def test_a_batch_larger_than_the_queues_does_not_crowd_out_its_own_requests(small):
    wait_until_it_has_room(small)
    chat = ask(*(ROCKET + bytes([number]) for number in range(3)))  # 39 tiles
    batch = GenerateBatchRequest(requests=[request(chat, max_tokens=2) for _ in range(10)])
    results = small.stub.GenerateBatch(batch, timeout=DEADLINE).results
    assert [result.error.message or len(tokens(result.response)) for result in results] == [2] * 10


def test_thousands_of_calls_at_once_each_get_their_answer(small):
    """They pile up in gRPC while the gateway is frozen, as they do behind a busy event loop."""
    gateway = next(each for each in small.process.descendants() if "gateway" in each.cmdline())
    ask_for_info = partial(small.stub.GetModelInfo.future, GetModelInfoRequest(), timeout=DEADLINE)
    ask_for_info().result()
    gateway.suspend()
    try:
        calls = [ask_for_info() for _ in range(5000)]
    finally:
        gateway.resume()
    assert Counter(call.code() for call in calls) == {grpc.StatusCode.OK: 5000}


def test_further_answers_count_against_the_gateways_bytes(small):
    wait_until_it_has_room(small)
    first = small.stream(ask("Hi"), n=128, max_tokens=900)  # 8 of the 12 MiB
    next(first)
    with pytest.raises(RequestError, match="--max-inflight-bytes"):
        small.generate(ask("Hi"), n=128)
    first.cancel()


def test_further_images_count_against_the_gateways_bytes(small):
    wait_until_it_has_room(small)
    frame = small_chats()[1][0][1]
    pieces = small.stream(ask(*[frame] * 10), max_dynamic_patch=1, max_tokens=500)
    next(pieces)
    held = metric(get(f"{small.url}/metrics"), "tilewire_gateway_inflight_bytes")
    pieces.cancel()
    assert (held - 10 * len(frame)) // (64 << 10) == 10


def test_more_logprobs_than_the_gateway_may_keep_must_be_streamed(small):
    wait_until_it_has_room(small)
    options = {"n": 8, "max_tokens": 300, "logprobs": 20}
    with pytest.raises(RequestError, match=r"over 24,576 logprobs.* stream it"):
        small.generate(ask("Hi"), **options)
    assert sum(len(piece.choice.logprobs) for piece in small.stream(ask("Hi"), **options)) == 2400
    assert metric(get(f"{small.url}/metrics"), "tilewire_gateway_inflight_bytes") < 1 << 20


def test_a_batch_keeps_as_many_answers_as_their_logprobs_allow(small):
    wait_until_it_has_room(small)
    one = request(ask("Hi"), max_tokens=100, logprobs=20)  # 2,100 of the 24,576
    results = small.stub.GenerateBatch(GenerateBatchRequest(requests=[one] * 20), DEADLINE).results
    found = Counter(each.error.message[:54] or len(tokens(each.response)) for each in results)
    assert found == {100: 11, "the batch has over 24,576 logprobs, too many to keep; ": 9}
    assert metric(get(f"{small.url}/metrics"), "tilewire_gateway_inflight_bytes") == 0


def test_a_batchs_further_answers_do_not_crowd_out_its_own_requests(small):
    wait_until_it_has_room(small)
    batch = GenerateBatchRequest(requests=[request(ask("Hi"), n=16, max_tokens=1)] * 20)  # 20 MiB
    results = small.stub.GenerateBatch(batch, timeout=DEADLINE).results
    assert [result.error.message or len(result.response.choices) for result in results] == [16] * 20


def test_a_further_answer_goes_to_another_decoder_if_the_first_is_full(tiny):
    with serve(tiny, "--encoders=0", "--decoders=2", "--max-queued-requests=1") as service:
        wait_for_replicas(service.url, 0, 2)
        pieces = service.stream(ask("Hi"), n=3, max_tokens=900)
        before_any_end = takewhile(lambda piece: not piece.choice.finish_reason, pieces)
        assert {piece.choice.index for piece in before_any_end} == {0, 1, 2}


@pytest.mark.parametrize("chat", [ask("Hi"), ask(ROCKET, "Hi")], ids=["text", "image"])
def test_further_answers_wait_for_the_room_that_their_own_request_fills(tiny, chat):
    with serve(tiny, "--max-queued-requests=1", "--failover-timeout=0.1") as service:
        answers = service.generate(chat, n=6, max_tokens=300, max_dynamic_patch=1).choices
    assert [len(answer.token_ids) for answer in answers] == [300] * 6


def test_an_image_that_nobody_pulls_expires(small):
    address = next(address for address in small.workers if "encoder" in address)
    fingerprint = describe(address).fingerprints.vision
    image = StageRequest(image_key=b"k", data=ROCKET, vision_fingerprint=fingerprint, tile_count=3)
    with grpc.insecure_channel(address) as channel:
        assert [*EncoderServiceStub(channel).Stage(image, timeout=DEADLINE)] == [StageResponse()]
        small.wait_until_nothing_is_held()
