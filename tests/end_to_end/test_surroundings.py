"""What containers, schedulers and service managers do to a process."""

import asyncio
import fcntl
import http.client
import os
import re
import resource
import subprocess
from collections import Counter
from contextlib import ExitStack, closing

import aiohttp
import psutil
import pytest

from tests.support.processes import DEADLINE, FREE_PORTS, TILEWIRE, Service, describe, started
from tilewire.errors import Reason
from tilewire.serving.status import as_request_error

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 4}


def in_shell(script):
    return ["sh", "-c", script, "sh", *TILEWIRE]


def run(model, script, *flags, **options):
    command = [*in_shell(script), "run", model, "Hi", "--max-tokens=4", "--dtype=float32", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)


def gateway_arguments(service, model):
    decoder = next(each for each in service.workers if describe(each).HasField("decoder"))
    return "gateway", model, *FREE_PORTS, f"--decoder={decoder}"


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
async def test_more_clients_than_files_each_get_an_answer_or_a_refusal(service, tiny):
    async def ask(session, url):
        async with session.post(f"{url}/v1/chat/completions", json=CHAT) as response:
            body = await response.json()
        if response.status == 200:
            return body["choices"][0]["message"]["content"]
        assert (response.status, "Retry-After" in response.headers) == (429, True)
        return body["error"]["message"]

    limited = in_shell('ulimit -Sn 64; ulimit -Hn 128; exec "$@"')
    with started(*gateway_arguments(service, tiny), program=limited) as gateway:
        url = Service(gateway, service.workers).url
        assert psutil.Process(gateway.popen.pid).rlimit(resource.RLIMIT_NOFILE) == (128, 128)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            alone = await ask(session, url)
            said = Counter(await asyncio.gather(*(ask(session, url) for _ in range(400))))
        assert said.pop(alone) > 40
        assert ["limit of 128 open files" in refusal for refusal in said] == [True]

        with ExitStack() as idle:
            for _ in range(200):
                client = http.client.HTTPConnection(url.removeprefix("http://"), timeout=DEADLINE)
                assert status_of(idle.enter_context(closing(client)), "/health") == 200
        assert "Traceback" not in gateway.log.read_text()


def test_a_log_that_nobody_reads_loses_lines_but_no_request(service, tiny):
    def ask():
        client.request("POST", "/v1/chat/completions", b"{")
        with client.getresponse() as response:
            assert (response.status, bool(response.read())) == (400, True)

    command = [*TILEWIRE, *map(str, gateway_arguments(service, tiny))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as gateway:
        try:
            found = (re.search(r"HTTP on http://(\S+),", line) for line in gateway.stderr)
            address = next(filter(None, found))[1]
            fcntl.fcntl(gateway.stderr, fcntl.F_SETPIPE_SZ, 8192)
            with closing(http.client.HTTPConnection(address, timeout=30)) as client:
                for _ in range(300):
                    ask()
                log = os.read(gateway.stderr.fileno(), 8192).decode()
                ask()
            gateway.terminate()
            log += gateway.communicate(timeout=DEADLINE)[1]
        finally:
            gateway.kill()
    dropped = int(re.search(r"(\d+) log lines were dropped", log)[1])
    assert dropped + log.count("invalid_request") == 301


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
