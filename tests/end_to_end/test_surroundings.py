"""What containers, schedulers and service managers do to a process."""

import asyncio
import http.client
import os
import re
import resource
import select
import signal
import socket
import subprocess
import termios
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial

import aiohttp
import grpc
import psutil
import pytest

from tests.support.chats import CHATS
from tests.support.processes import (
    DEADLINE,
    FREE_PORTS,
    TILEWIRE,
    Service,
    assert_all_end,
    describe,
    request,
    started,
    tokens,
    wait_until,
)
from tilewire.errors import Reason
from tilewire.serving.status import as_request_error
from tilewire.v1.inference_pb2 import GetModelInfoRequest
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 4}


def in_shell(script):
    return ["sh", "-c", script, "sh", *TILEWIRE]


def run(model, script, *flags, **options):
    command = [*in_shell(script), "run", model, "Hi", "--max-tokens=4", "--dtype=float32", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)


def gateway_arguments(service, model):
    decoder = next(each for each in service.workers if describe(each).HasField("decoder"))
    return "gateway", model, *FREE_PORTS, f"--decoder={decoder}"


@pytest.fixture
def crowdable(service, tiny):
    limited = in_shell('ulimit -Sn 64; ulimit -Hn 128; exec "$@"')
    with started(*gateway_arguments(service, tiny), "--metrics-port=0", program=limited) as gateway:
        yield Service(gateway, service.workers)
        assert "Traceback" not in gateway.log.read_text()


def connection_to(url):
    return closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60))


def silent_connection(gateway):
    return socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2])), DEADLINE)


def grpc_connection(gateway):
    channel = grpc.insecure_channel(gateway.address, [("grpc.use_local_subchannel_pool", 1)])
    with suppress(grpc.RpcError):
        InferenceServiceStub(channel).GetModelInfo(GetModelInfoRequest(), timeout=1)
    return channel


def read_and_search(reader, log, pattern):
    while select.select([reader], [], [], 0)[0]:
        log.extend(os.read(reader, 1 << 16))
    return re.search(pattern, log.decode())


def status_of(connection, path):
    connection.request("GET", path)
    with connection.getresponse() as response:
        response.read()
        return response.status


def test_an_odd_tmpdir_another_job_and_closed_streams_change_no_answer(tiny, tmp_path):
    (folder := tmp_path / f"a b#?,%20é{'x' * 110}").mkdir()
    job = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}
    environment = os.environ | job | {"TMPDIR": str(folder)}
    odd = run(tiny, 'exec "$@" <&- 2>&-', "--tp=2", env=environment)
    usual = run(tiny, 'exec "$@"')
    assert usual.stdout.strip()
    assert (odd.returncode, odd.stdout) == (0, usual.stdout)


def test_a_full_disk_under_stdout_is_named(tiny):
    result = run(tiny, 'exec "$@" >/dev/full')
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "cannot write to stdout (No space left on device)" in result.stderr


@pytest.mark.anyio
async def test_more_clients_than_files_each_get_an_answer_or_a_refusal(crowdable):
    async def ask(session, url):
        async with session.post(f"{url}/v1/chat/completions", json=CHAT) as response:
            body = await response.json()
        if response.status == 200:
            return body["choices"][0]["message"]["content"]
        assert (response.status, "Retry-After" in response.headers) == (429, True)
        return body["error"]["message"]

    assert psutil.Process(crowdable.process.popen.pid).rlimit(resource.RLIMIT_NOFILE) == (128, 128)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        alone = await ask(session, crowdable.url)
        said = Counter(await asyncio.gather(*(ask(session, crowdable.url) for _ in range(400))))
    assert said.pop(alone) > 40
    assert ["limit of 128 open files" in refusal for refusal in said] == [True]

    with ExitStack() as kept_alive:
        for _ in range(200):
            client = kept_alive.enter_context(connection_to(crowdable.url))
            assert status_of(client, "/health") == 200


@pytest.mark.parametrize("connect", [silent_connection, grpc_connection])
def test_connections_that_only_hold_files_shut_out_neither_probes_nor_others(crowdable, connect):
    probes = crowdable.process.logged(r"metrics on (http://\S+)/metrics")[1]
    with ExitStack() as held:
        for _ in range(150):
            held.enter_context(connect(crowdable))
        for url, path in (probes, "/live"), (crowdable.url, "/health"):
            with connection_to(url) as client:
                assert status_of(client, path) == 200


@pytest.mark.parametrize("make", [os.pipe, os.openpty])
def test_a_log_that_nobody_reads_loses_lines_but_no_request(service, tiny, make):
    def ask():
        client.request("POST", "/v1/chat/completions", b"{", {"X-Request-Id": "x" * 128})
        with client.getresponse() as response:
            assert (response.status, bool(response.read())) == (400, True)
        asked.append(True)

    (reader, writer), log, asked = make(), bytearray(), []
    read = partial(read_and_search, reader, log)
    command = [*TILEWIRE, *map(str, gateway_arguments(service, tiny))]
    with subprocess.Popen(command, stderr=writer) as gateway:
        try:
            with connection_to(wait_until(lambda: read(r"HTTP on (\S+),"), "a port")[1]) as client:
                for _ in range(1000):
                    ask()
                note = wait_until(lambda: ask() or read(r"gateway: (\d+) log lines"), "the note")
                kept = len(asked) - int(note[1])
                wait_until(lambda: read("") and log.count(b"invalid_request") >= kept, "the rest")
        finally:
            gateway.kill()
            os.close(reader), os.close(writer)
    assert log.count(b"invalid_request") == kept < 1000


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_workers_are_restarted_while_the_terminal_is_paused(tiny, log_format, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    (reader, writer), log = os.openpty(), bytearray()
    read = partial(read_and_search, reader, log)
    termios.tcsetwinsize(writer, (24, 80))
    command = [*TILEWIRE, "serve", tiny, *FREE_PORTS, f"--log-format={log_format}"]
    with subprocess.Popen(command, stderr=writer) as server:
        try:
            address = wait_until(lambda: read(r"gRPC on ([\d.:]+)\D"), "a port")[1]
            with grpc.insecure_channel(address) as channel:
                ask = partial(InferenceServiceStub(channel).Generate, timeout=60)
                before = ask(request(CHATS["one image"]))
                assert bool(read("weights: ")) == (log_format == "text")
                termios.tcflow(writer, termios.TCOOFF)  # as Ctrl-S does
                children = psutil.Process(server.pid).children()
                workers = [child for child in children if "gateway" not in child.cmdline()]
                for worker in workers:
                    worker.kill()
                assert_all_end(workers)
                assert tokens(ask(request(CHATS["one image"]))) == tokens(before)
        finally:
            os.close(reader), os.close(writer)
            server.send_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("error", "limit"),
    [
        (RuntimeError("can't start new thread"), "ulimit -u"),
        (OSError(11, "Resource temporarily unavailable"), "ulimit -u"),
        (OSError(24, "Too many open files"), "ulimit -Hn"),
    ],
)
def test_a_shortage_is_an_overload_that_names_its_limit(error, limit):
    refusal = as_request_error(error, "decoder")
    assert (refusal.reason, limit in str(refusal)) == (Reason.OVERLOADED, True)
