"""Image URLs and limits, through a second gateway and web servers of our own on loopback."""

import asyncio
import base64
import gzip
import http.client
import json
import os
import textwrap
import threading
import tracemalloc
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import quote, unquote

import grpc
import openai
import pytest
from PIL import Image

from tests.support.chats import CAT, CHATS, QUESTION, ROCKET, ask, saved
from tests.support.processes import (
    DEADLINE,
    FREE_PORTS,
    Service,
    describe,
    request,
    started,
    status_as_errors,
    tokens,
)
from tests.support.web import web_server
from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.encoder_pb2 import StageRequest
from tilewire.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from tilewire.serving.rpc import MAX_REQUEST_BYTES
from tilewire_gateway.local_files import LocalFiles
from tilewire_gateway.media import read_data_url

LIMIT = 300_000  # room for two rockets


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self)
        _, route, rest = [*self.path.partition("?")[0].split("/", 2), ""][:3]
        with suppress(ConnectionError):
            getattr(self, f"get_{route}")(unquote(rest))

    def answer(self, status=200, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def get_rocket(self, _):
        self.answer(body=ROCKET, Content_Type="text/html", Set_Cookie="who=me")

    def get_gzip(self, size):
        self.answer(
            body=gzip.compress(bytes(int(size)) if size else ROCKET), Content_Encoding="gzip"
        )

    def get_status(self, status):
        self.answer(int(status))

    def get_to(self, target):
        self.answer(302, Location=target)

    def get_loop(self, _):
        self.answer(307, Location="/loop")

    def get_promise(self, size):
        self.answer(body=ROCKET[:100], Content_Length=size)

    def get_endless(self, _):
        self.answer()
        while True:
            self.wfile.write(bytes(4096))

    def get_stall(self, _):
        self.answer()
        self.rfile.read(1)  # until the gateway hangs up

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with web_server(Site, "127.0.0.1", seen=[]) as server:
        yield server


@pytest.fixture(scope="module")
def closed_site():
    with web_server(Site, "127.0.0.2", seen=[]) as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base = tmp_path_factory.mktemp("media")
    for name in "open", "open-not":
        (base / name).mkdir()
        (base / name / "a rocket.jpg").write_bytes(ROCKET)
    (base / "open" / "link").symlink_to(base / "open-not" / "a rocket.jpg")
    (base / "open" / "large").write_bytes(bytes(LIMIT))
    os.mkfifo(base / "open" / "pipe")
    return base / "open"


@pytest.fixture(scope="module")
def gateway(service, tiny, folder, closed_site):
    flags = [
        *(f"--{describe(worker).WhichOneof('state')}={worker}" for worker in service.workers),
        f"--max-request-bytes={LIMIT}",
        "--max-image-pixels=1000000",
        "--max-decoded-bytes=6MB",
        '--limit-mm-per-prompt={"image": 3}',
        "--media-fetch-timeout=2",
        "--allowed-media-networks=127.0.0.1",
        "--allowed-media-domains=127.0.0.1,127.0.0.2,localhost,0x7f000002,2130706434,::ffff:7f00:2",
        f"--allowed-local-media-path={folder}",
    ]
    environment = os.environ | {"http_proxy": closed_site.url, "no_proxy": ""}
    with started("gateway", tiny, *FREE_PORTS, *flags, env=environment) as process:
        running = Service(process, service.workers)
        with running.channel:
            yield running


def about(gateway, *urls):
    message = request(ask(*[b""] * len(urls), QUESTION))
    for part, url in zip(message.messages[0].parts, urls, strict=False):
        part.image.url = url
    with status_as_errors():
        return tokens(gateway.stub.Generate(message, timeout=DEADLINE))


def refusal(gateway, *urls):
    with pytest.raises(RequestError) as caught:
        about(gateway, *urls)
    return caught.value


def test_every_kind_of_url_gives_the_answer_for_its_bytes(gateway, site, folder, reference):
    urls = [
        f"{site.url}/rocket",
        f"{site.url}/to/%2Fto%2F%252Frocket",
        f"{site.url}/gzip",
        f"HTTP://localhost:{site.server_port}/rocket/猫 1.jpg",
        (folder / "a rocket.jpg").as_uri(),
        str(folder / "a rocket.jpg"),
        f"data:;base64,{base64.b64encode(ROCKET).decode()}",
        f"data:;base64,{quote(base64.encodebytes(ROCKET), safe='')}",
    ]
    expected = reference.answer(CHATS["one image"]).tokens
    assert [about(gateway, url) for url in urls] == [expected] * len(urls)


def test_a_signed_url_keeps_its_spelling_and_no_cookie_is_kept(gateway, site):
    for _ in range(2):
        about(gateway, f"http://me:pw@localhost:{site.server_port}/rocket/a%7e?sign=%2f%3A")
    assert site.seen[-1].path == "/rocket/a%7e?sign=%2f%3A"
    assert site.seen[-1].headers["Authorization"] == "Basic bWU6cHc="
    assert "Cookie" not in site.seen[-1].headers


@pytest.mark.parametrize(
    ("path", "reason", "message"),
    [
        ("status/404", Reason.INVALID_IMAGE, "answered HTTP 404"),
        ("status/503", Reason.FETCH_FAILED, "answered HTTP 503; try again"),
        ("status/429", Reason.FETCH_FAILED, "answered HTTP 429"),
        ("promise/5000", Reason.FETCH_FAILED, "the connection failed"),
        ("stall", Reason.FETCH_FAILED, "did not arrive within 2 s"),
        ("loop", Reason.INVALID_IMAGE, "after 5 hops"),
        ("to/file%3A%2F%2F%2Fa", Reason.INVALID_IMAGE, "not a valid http or https URL"),
        ("to/http%3A%2F%2F%5B", Reason.INVALID_IMAGE, "not a valid http or https URL"),
        ("promise/9000000000", Reason.REQUEST_TOO_LARGE, "at least 9,000,"),
        ("endless", Reason.REQUEST_TOO_LARGE, "--max-request-bytes"),
        ("gzip/20000000", Reason.REQUEST_TOO_LARGE, "--max-request-bytes"),
    ],
)
def test_a_failed_fetch_says_which_image_and_why_but_no_secret(
    gateway, site, path, reason, message
):
    url = f"http://me:secret@127.0.0.1:{site.server_port}/{path}?key=secret"
    error = refusal(gateway, f"data:;base64,{base64.b64encode(ROCKET).decode()}", url)
    assert (error.reason, str(error)[:9]) == (reason, "image 2: ")
    assert message in str(error)
    assert "secret" not in str(error) + gateway.process.log.read_text()


@pytest.mark.parametrize(
    ("path", "is_named"), [("promise/5000", True), ("stall", True), ("status/503", False)]
)
def test_the_unused_proxy_is_named_unless_the_host_answered(gateway, site, path, is_named):
    assert ("ignores http_proxy" in str(refusal(gateway, f"{site.url}/{path}"))) == is_named


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize("host", ["127.0.0.2", "0x7f000002", "2130706434", "[::ffff:7f00:2]"])
def test_a_closed_address_is_never_reached(gateway, site, closed_site, host, redirected):
    url = f"http://{host}:{closed_site.server_port}/rocket"
    error = refusal(gateway, f"{site.url}/to/{url}" if redirected else url)
    assert (error.reason, closed_site.seen) == (Reason.INVALID_IMAGE, [])
    assert "public address" in str(error) or "not a valid URL" in str(error)


def test_by_default_loopback_is_closed_by_name_too(service, site):
    before = len(site.seen)
    error = refusal(service, f"http://localhost:{site.server_port}/rocket")
    assert "is not at a public address" in str(error)
    assert len(site.seen) == before


def test_the_list_of_hosts_holds_after_a_redirect(gateway, site):
    unlisted = f"http://0x7f000001:{site.server_port}/rocket"
    for url in unlisted, f"{site.url}/to/{unlisted}":
        assert "not among --allowed-media-domains" in str(refusal(gateway, url))


@pytest.mark.parametrize(
    "name",
    ["link", "../open-not/a rocket.jpg", "%2e%2e/open-not/a rocket.jpg", "pipe", "", "no", "%00"],
)
def test_only_regular_files_inside_the_folder_are_read(gateway, folder, name):
    assert "not a readable file below" in str(refusal(gateway, f"file://{folder}/{name}"))


@pytest.mark.parametrize("image", [ROCKET, ROCKET[:900], saved(Image.new("1", (9, 9)))], ids=len)
def test_bare_base64_is_told_its_prefix_and_not_taken_for_a_path(gateway, service, image):
    for server in gateway, service:
        error = refusal(server, base64.b64encode(image).decode())
        assert error.reason is Reason.UNSUPPORTED
        assert str(error).endswith("or data:image/jpeg;base64,")


@pytest.mark.parametrize("space", [" ", "%20"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
@pytest.mark.parametrize("image", [ROCKET, CAT], ids=len)
def test_base64_whose_pluses_became_spaces_is_told_so(service, image, encode, space):
    error = refusal(service, "data:;base64," + encode(image).decode().replace("+", space))
    assert error.reason is Reason.INVALID_IMAGE
    assert "turned each + into a space" in str(error)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("gap", [" ", "\n    ", " \r\n"], ids=repr)
def test_spaces_may_break_or_indent_lines_even_of_base64_without_a_plus(encode, gap):
    for data in ROCKET, *map(bytes, range(1, 200)):
        lines = textwrap.wrap(encode(data).decode(), 76, break_on_hyphens=False)
        assert read_data_url(f"data:;base64,{gap}{gap.join(lines)}{gap}") == data


def test_a_path_that_no_file_can_have_is_refused_unread(gateway, folder):
    error = refusal(gateway, f"file://{folder}/{'%2E/' * 10_000}a rocket.jpg")
    assert "its path is over 16,384 characters" in str(error)


@pytest.mark.anyio
async def test_a_mount_that_hangs_fails_its_reads_and_leaves_others_their_threads(
    tmp_path, monkeypatch, request
):
    files, back = LocalFiles(tmp_path), threading.Event()
    request.addfinalizer(back.set)
    with monkeypatch.context() as hanging:
        hanging.setattr(os.path, "realpath", lambda *_, **__: back.wait(DEADLINE))
        reads = [files.read(f"{tmp_path}/a.png", print, 0.1) for _ in range(40)]
        errors = await asyncio.gather(*reads, return_exceptions=True)
    assert {error.reason for error in errors} == {Reason.FETCH_FAILED}
    assert "within 0.1 s" in str(errors[0])
    assert await asyncio.wait_for(asyncio.to_thread(bool, 1), 30)


def test_fetched_and_local_bytes_count_towards_the_request(gateway, site, folder):
    assert refusal(gateway, *[f"{site.url}/rocket"] * 3).reason is Reason.REQUEST_TOO_LARGE
    assert refusal(gateway, str(folder / "large")).reason is Reason.REQUEST_TOO_LARGE


def test_too_many_images_are_refused_before_any_is_fetched(gateway, site):
    before = len(site.seen)
    assert "4 images, over the limit of 3" in str(refusal(gateway, *[f"{site.url}/rocket"] * 4))
    assert len(site.seen) == before


@pytest.mark.parametrize(
    ("images", "message", "param"),
    [
        ([bytes(LIMIT)], "over the limit of 300,000; .* --max-request-bytes", None),
        (
            [saved(Image.new("1", (1001, 1000)))],
            "image 1: 1,001 x 1,000 .* --max-image-pixels",
            "messages",
        ),
        (
            [saved(Image.new("1", (1000, 1000)))] * 2,
            "8,000,000 bytes, .* --max-decoded-bytes",
            "messages",
        ),
    ],
    ids=["bytes", "pixels", "decoded"],
)
def test_each_limit_names_its_flag(gateway, images, message, param):
    with pytest.raises(RequestError, match=message) as caught:
        gateway.generate(ask(*images))
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("piece", "digits"), [("ab ", "ab"), ("ab%2B%2f", "ab+/"), ("ab%0D%0a", "ab")]
)
def test_spaces_and_escapes_in_a_data_url_do_not_multiply_its_memory(piece, digits):
    url = "data:;base64," + piece * 100_000
    tracemalloc.start()
    try:
        data = read_data_url(url)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data == base64.b64decode(digits * 100_000)
    assert peak < 5 * len(url)


def test_grpc_stops_a_far_larger_message_unread(gateway):
    with pytest.raises(grpc.RpcError) as caught:
        gateway.stub.Generate(request(ask(bytes(2 << 20))), timeout=DEADLINE)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_the_tiers_carry_more_than_a_default_door_accepts(service):
    encoder = next(worker for worker in service.workers if describe(worker).HasField("encoder"))
    vision = describe(encoder).fingerprints.vision
    with grpc.insecure_channel(encoder) as channel:
        image = StageRequest(data=bytes(MAX_REQUEST_BYTES + (2 << 20)), vision_fingerprint=vision)
        call = EncoderServiceStub(channel).Stage(image, timeout=DEADLINE)
        next(call)
        assert service.state("encoder").staged_bytes == len(image.data)
        call.cancel()
    service.wait_until_nothing_is_held()


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Length": str(LIMIT + 1)}, b""),  # refused with no body sent
        ({"Content-Encoding": "gzip"}, gzip.compress(bytes(50 * LIMIT))),
    ],
    ids=["promised", "compressed"],
)
def test_http_refuses_a_large_body(gateway, headers, body):
    connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/v1/chat/completions", body, headers)
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (413, "request_too_large")
    connection.close()


def test_http_takes_urls_and_marks_a_passing_failure(gateway, site, reference, tiny):
    def chat(path):
        image = {"type": "image_url", "image_url": {"url": f"{site.url}/{path}"}}
        turns = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
        options = {"temperature": 0, "max_tokens": 1, "extra_body": {"return_token_ids": True}}
        return client.chat.completions.create(model=str(tiny), messages=turns, **options)

    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as client:
        assert (
            chat("rocket").choices[0].token_ids == reference.answer(CHATS["one image"]).tokens[:1]
        )
        with pytest.raises(openai.APIStatusError) as caught:
            chat("status/500")
    assert (caught.value.status_code, caught.value.code) == (502, "fetch_failed")
