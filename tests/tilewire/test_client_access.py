"""API keys, TLS and retry-after, against a scripted server."""

import asyncio
import json
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

import tilewire
from tests.support.processes import tilewire as command
from tilewire.v1 import inference_pb2 as api
from tilewire.v1 import inference_pb2_grpc as stubs


class Guarded(stubs.InferenceServiceServicer):
    """Answers with the call's authorization. The first "wait X" is refused with retry-after X."""

    def __init__(self):
        self.arrivals = {}

    def GetModelInfo(self, _request, context):
        return api.GetModelInfoResponse(model=self._authorization(context), max_model_len=99)

    def Generate(self, request, context):
        text = request.messages[0].parts[-1].text
        self.arrivals.setdefault(text, []).append(time.monotonic())
        if text.startswith("wait ") and len(self.arrivals[text]) == 1:
            context.set_trailing_metadata([("tilewire-reason", "LATER"), ("retry-after", text[5:])])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "not now")
        return api.GenerateResponse(choices=[{"text": self._authorization(context)}])

    def GenerateStream(self, _request, context):
        yield api.GenerateStreamResponse(choice={"text": self._authorization(context)})

    def _authorization(self, context):
        return dict(context.invocation_metadata()).get("authorization", "none")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    script, server, authority = Guarded(), grpc.server(ThreadPoolExecutor(2)), trustme.CA()
    script.ca_file = tmp_path_factory.mktemp("tls") / "ca.pem"
    authority.cert_pem.write_to_path(script.ca_file)
    own = authority.issue_cert("127.0.0.1")
    pair = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
    stubs.add_InferenceServiceServicer_to_server(script, server)
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    script.address = f"127.0.0.1:{port}"
    server.start()
    yield script
    server.stop(0)


@pytest.mark.parametrize(
    ("variable", "given", "sent"),
    [
        ("", None, "none"),
        ("first second", None, "Bearer first"),
        ("other", "given\n", "Bearer given"),
        ("other", "", "none"),
    ],
)
def test_every_call_carries_the_key(guarded, monkeypatch, variable, given, sent):
    monkeypatch.setenv("TILEWIRE_API_KEY", variable)
    access = {"api_key": given, "tls": guarded.ca_file}

    async def ask():
        async with (
            tilewire.AsyncClient(guarded.address, **access) as client,
            client.stream("Hi") as pieces,
        ):
            answer, info = await client.generate("Hi"), await client.model_info()
            return [answer.text, info.model, (await anext(pieces)).text]

    with tilewire.Client(guarded.address, **access) as client, client.stream("Hi") as pieces:
        found = [client.generate("Hi").text, client.model_info().model, next(pieces).text]
    assert found + asyncio.run(ask()) == [sent] * 6


def test_a_key_is_never_shown(guarded):
    with pytest.raises(tilewire.Error, match="API key is not one line") as caught:
        tilewire.Client(guarded.address, api_key="secret\nsecret")
    with tilewire.Client(guarded.address, api_key="secret") as client:
        assert "secret" not in repr([caught.value, client, vars(client)])


def test_only_a_trusted_server_is_called(guarded, monkeypatch):
    for tls in False, True:
        with (
            tilewire.Client(guarded.address, tls=tls) as client,
            pytest.raises(tilewire.Error, match="whether it uses TLS"),
        ):
            client.model_info()
    with pytest.raises(tilewire.Error, match=r"cannot read certificates from .*client_access"):
        tilewire.Client(guarded.address, tls=__file__)
    monkeypatch.setenv("SSL_CERT_FILE", str(guarded.ca_file))  # OpenSSL's name for the system's
    with tilewire.Client(guarded.address, tls=True) as client:
        assert client.model_info().max_model_len == 99


def test_an_error_says_when_to_try_again(guarded):
    with tilewire.Client(guarded.address, tls=guarded.ca_file) as client:
        errors = client.generate_all(["wait 3", "wait 0.25", "wait nan", "wait -1"])
    assert [error.retry_after for error in errors] == [3, 0.25, None, None]
    copy = pickle.loads(pickle.dumps(errors[0]))
    assert (copy.reason, copy.message, copy.retry_after) == ("LATER", "not now", 3)


def test_a_batch_brings_its_key_over_tls_and_waits_when_told(guarded, tmp_path):
    rows, out = tmp_path / "rows.csv", tmp_path / "out.jsonl"
    rows.write_text("prompt\nwait 0.6\n")
    flags = ["--output", out, "--server", guarded.address, "--tls-ca-file", guarded.ca_file]
    result = command("batch", rows, *flags, env=os.environ | {"TILEWIRE_API_KEY": "secret"})
    assert result.returncode == 0, result.stderr
    assert json.loads(out.read_text())["text"] == "Bearer secret"
    first, second = guarded.arrivals["wait 0.6"]
    assert second - first >= 0.6
