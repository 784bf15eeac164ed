import os
import socket

import pytest
import trustme

from tests.support.processes import DEADLINE, FREE_PORTS, tilewire
from tilewire.errors import RequestError, StartupError
from tilewire.serving.tls import Identity
from tilewire_gateway.keys import Keys


@pytest.mark.parametrize(
    "content", [b"k1\nk2\n", b"k1\r\nk2", b"\xef\xbb\xbfk1\n\n# staff\n\tk2 \n", b"k1\rk2\r"]
)
def test_a_key_file_as_people_save_it(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    keys = Keys([], tmp_path / "keys")
    assert keys.tenant_of("Bearer k1") != keys.tenant_of("bearer  k2")
    with pytest.raises(RequestError):
        keys.tenant_of("Bearer # staff")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n# none\n", "has no key"),
        (b"k1\nsecret # staff\n", "line 2 of .* is not a key"),
        ("secret".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_an_unfit_key_file_is_refused_and_not_quoted(tmp_path, content, message):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(StartupError, match=message) as caught:
        Keys([], tmp_path / "keys")
    assert "secret" not in str(caught.value)


def test_an_empty_secret_does_not_open_the_doors(tiny):
    result = tilewire("serve", tiny, *FREE_PORTS, env=os.environ | {"TILEWIRE_API_KEY": ""})
    assert (result.returncode, "TILEWIRE_API_KEY is empty" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "rest",
    [
        b"Authorization: Bearer s3cret\r\r\n\r\n",  # from a key file with Windows line ends
        b"Authorization Bearer: s3cret\r\n\r\n",
        b'Transfer-Encoding: chunked\r\n\r\n{"prompt": "s3cret"}\r\n',
    ],
)
def test_a_malformed_request_leaves_no_key_or_prompt_in_the_log(service, rest):
    host, port = service.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), DEADLINE) as connection:
        connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n" + rest)
        assert b" 400 " in connection.recv(4096)
    assert "s3cret" not in service.process.log.read_text()


def test_a_key_that_is_not_the_certificates_is_named(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("a").cert_chain_pems[0].write_to_path(tmp_path / "certificate")
    authority.issue_cert("a").private_key_pem.write_to_path(tmp_path / "key")
    with pytest.raises(StartupError, match="--ssl-keyfile must be a PEM certificate and its own"):
        Identity.load("ssl", tmp_path / "certificate", tmp_path / "key")


@pytest.mark.parametrize("flags", [[], ["--api-key=k"]])
def test_listening_beyond_loopback_without_a_key_warns(tiny, flags):
    # An address from the range for documentation, which cannot be bound, so nothing is exposed.
    result = tilewire("gateway", tiny, "--host=192.0.2.1", "--decoder=unix:/none", *flags)
    assert "cannot listen" in result.stderr
    assert ("anybody who reaches 192.0.2.1" in result.stderr) == (not flags)
