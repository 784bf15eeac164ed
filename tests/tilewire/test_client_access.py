"""API keys, TLS and retry-after, from the client's side."""

import asyncio
import json
import os
import pickle
import socket
import time
from contextlib import ExitStack, contextmanager

import grpc
import pytest
import trustme

import tilewire
from tests.support.fleet import free_port, get, metric
from tests.support.processes import DEADLINE, FREE_PORTS, started, wait_until
from tilewire.client.errors import client_errors

KEY = "s3cret"


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    """It has room for one request at a time."""
    folder, authority, port = tmp_path_factory.mktemp("tls"), trustme.CA(), free_port()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "door")
    flags = [f"--api-key={KEY}", f"--ssl-certfile={folder}/door", f"--metrics-port={port}"]
    flags += ["--max-inflight-bytes=100KiB", "--allowed-media-networks=127.0.0.1"]
    with started("serve", tiny, *FREE_PORTS, *flags, f"--media-fetch-timeout={DEADLINE}") as server:
        server.address = server.logged(r"gRPC on (\S+)")[1]
        server.ca_file, server.metrics = folder / "ca.pem", f"http://127.0.0.1:{port}/metrics"
        yield server


@contextmanager
def full(server):
    """The one place goes to a request whose image does not come."""
    with (
        socket.create_server(("127.0.0.1", 0)) as site,
        tilewire.Client(server.address, api_key=KEY, tls=server.ca_file) as client,
        client.stream("Hi", [f"http://127.0.0.1:{site.getsockname()[1]}/"]),
    ):
        site.settimeout(DEADLINE)
        with site.accept()[0]:
            yield client
    wait_until(lambda: not metric(get(server.metrics), "tilewire_gateway_inflight_bytes"), "room")


@pytest.mark.parametrize(
    ("variable", "given", "refusal"),
    [
        ("", None, "missing"),
        (f"{KEY} other", None, None),
        (f"other {KEY}", None, "not valid"),
        ("other", f"{KEY}\n", None),
        (KEY, "", "missing"),
    ],
)
def test_every_call_carries_the_key(guarded, monkeypatch, variable, given, refusal):
    monkeypatch.setenv("TILEWIRE_API_KEY", variable)
    access = {"api_key": given, "tls": guarded.ca_file}
    outcomes = []

    @contextmanager
    def noted():
        try:
            yield
            outcomes.append(None)
        except tilewire.Error as error:
            outcomes.append(error.message.removeprefix("the API key is ").partition(";")[0])

    async def ask():
        async with tilewire.AsyncClient(guarded.address, **access) as client:
            with noted():
                await client.model_info()
            with noted():
                await client.generate("Hi", max_tokens=1)
            with noted():
                async with client.stream("Hi", max_tokens=1) as pieces:
                    assert [piece async for piece in pieces]

    with tilewire.Client(guarded.address, **access) as client:
        with noted():
            client.model_info()
        with noted():
            client.generate("Hi", max_tokens=1)
        with noted(), client.stream("Hi", max_tokens=1) as pieces:
            assert [*pieces]
    asyncio.run(ask())
    assert outcomes == [refusal] * 6


def test_a_key_is_never_shown(guarded):
    with pytest.raises(tilewire.Error, match="API key is not one line") as caught:
        tilewire.Client(guarded.address, api_key=f"{KEY}\n{KEY}")
    with tilewire.Client(guarded.address, api_key=KEY) as client:
        assert KEY not in repr([caught.value, client, vars(client)])


def test_only_a_trusted_server_is_called(guarded, tiny, monkeypatch):
    for tls in False, True:
        with (
            tilewire.Client(guarded.address, api_key=KEY, tls=tls) as client,
            pytest.raises(tilewire.Error, match="whether it uses TLS"),
        ):
            client.model_info()
    with pytest.raises(tilewire.Error, match=r"cannot read certificates from .*client_access"):
        tilewire.Client(guarded.address, tls=__file__)
    monkeypatch.setenv("SSL_CERT_FILE", str(guarded.ca_file))  # OpenSSL's name for the system's
    with tilewire.Client(guarded.address, api_key=KEY, tls=True) as client:
        assert client.model_info().model == str(tiny)


def test_a_refusal_says_when_to_try_again_even_after_pickling(guarded):
    with full(guarded) as client, pytest.raises(tilewire.Error) as caught:
        client.generate("Hi")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.reason, 1 <= copy.retry_after <= 60) == ("OVERLOADED", True)
    assert (copy.message, copy.retry_after) == (caught.value.message, caught.value.retry_after)


@pytest.mark.parametrize(("sent", "read"), [("3", 3), ("0.25", 0.25), ("nan", None), ("-1", None)])
def test_a_newer_server_or_a_proxy_may_send_any_reason_and_hint(sent, read):
    trailers = grpc.aio.Metadata(("tilewire-reason", "LATER"), ("retry-after", sent))
    with pytest.raises(tilewire.Error, match=r"^not now$") as caught, client_errors("server"):
        raise grpc.aio.AioRpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, None, trailers, "not now")
    assert (caught.value.reason, caught.value.retry_after) == ("LATER", read)


def test_a_batch_brings_its_key_over_tls_and_waits_when_told(guarded, tmp_path):
    rows, out = tmp_path / "rows.csv", tmp_path / "out.jsonl"
    rows.write_text("prompt\nHi\n")
    flags = ["--output", out, "--server", guarded.address, "--tls-ca-file", guarded.ca_file]
    env = os.environ | {"TILEWIRE_API_KEY": KEY}

    def refusals():
        return metric(get(guarded.metrics), "tilewire_requests_total", outcome="overloaded")

    def row_was_refused_thrice():
        nonlocal before_the_first
        now, count = time.monotonic(), refusals() - earlier - 1  # one is the trial of the options
        before_the_first = now if count < 1 else before_the_first
        return count >= 3

    earlier, before_the_first = refusals(), time.monotonic()
    with ExitStack() as place:
        place.enter_context(full(guarded))
        with started("batch", rows, *flags, "--max-tokens=2", env=env) as batch:
            wait_until(row_was_refused_thrice, "three refusals")
            assert time.monotonic() - before_the_first >= 2  # each hint is a second or more
            place.close()
            assert batch.popen.wait(DEADLINE) == 0
    assert json.loads(out.read_text())["usage"]["completion_tokens"] == 2
