"""`tilewire bench` when it is stopped, its disk is full, or its server misbehaves."""

import json
import os
import re
import signal
import subprocess
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from subprocess import PIPE

import pytest
from PIL import Image

from tests.support.fleet import free_port, get, metric
from tests.support.processes import DEADLINE, TILEWIRE, serve, started, tilewire, wait_until
from tests.support.web import web_server

ANSWER = {"choices": [{"delta": {"content": "ab"}, "finish_reason": "length"}]}
STREAM = "text/event-stream"


def stream(*chunks):
    return 200, STREAM, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def answer_of(tokens, text="ab"):
    choice = {"delta": {"content": text}, "finish_reason": "length"}
    return stream({"choices": [choice]}, {"usage": {"completion_tokens": tokens}})


class OtherEngine(BaseHTTPRequestHandler):
    def do_POST(self):
        """With the server's next reply. After the last, it is silent while the caller stays."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.login = self.headers["Authorization"]
        if self.path != "/v1/chat/completions":
            self.send_error(404)
        elif self.server.replies:
            status, kind, text = self.server.replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())
        else:
            self.server.is_holding.set()
            self.rfile.read()


@pytest.fixture
def other(tmp_path):
    report = tmp_path / "report.json"
    with web_server(OtherEngine, replies=[], is_holding=threading.Event()) as server:
        server.bench = ["bench", f"--server={server.url}", "--model=$\\m$", "--num-warmups=0"]
        server.bench += ["--num-prompts=3", "--max-tokens=2", f"--output-json={report}"]
        server.loads = lambda: json.loads(report.read_text())["loads"]
        yield server


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("answered", "loads"),
    [(3, {"1 client": 3}), (5, {"1 client": 3, "1 client, cut short": 2})],
)
def test_a_run_that_is_stopped_reports_every_request_that_ended(other, number, answered, loads):
    other.replies += [answer_of(2)] * answered
    with started(*other.bench, "--concurrency=1", "--concurrency=1", stdout=PIPE) as run:
        assert other.is_holding.wait(DEADLINE)
        run.popen.send_signal(number)
        table, _ = run.popen.communicate(timeout=DEADLINE)
        run.logged("only 2 of 3 requests ended" if answered == 5 else "before any request ended")
    assert run.popen.returncode == 130
    assert {load["load"]: load["answered"] for load in other.loads()} == loads
    assert all(f"| {load} " in table.decode() for load in loads)


def test_ctrl_c_between_poisson_arrivals_keeps_the_loads_that_ended(other):
    other.replies += [answer_of(2)] * 3
    with started(*other.bench, "--concurrency=2", "--request-rate=1e-6") as run:
        assert other.is_holding.wait(DEADLINE)
        run.popen.send_signal(signal.SIGINT)
        assert run.popen.wait(60) == 130
    assert [load["load"] for load in other.loads()] == ["2 clients"]


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        yield pipe


def test_a_closed_stdout_costs_neither_the_table_nor_a_file(other, closed_pipe):
    other.replies += [answer_of(2)] * 3
    with started(*other.bench, stdout=closed_pipe) as run:
        assert run.popen.wait(DEADLINE) == 1
        run.logged(r"stdout \(Broken pipe\)(?s:.*)\| 3 / 0 ")
    assert other.loads()[0]["answered"] == 3


def test_a_closed_stderr_does_not_stop_a_run(other, closed_pipe):
    other.replies += [answer_of(2)] * 6
    command = [*TILEWIRE, *other.bench, "--concurrency=1", "--concurrency=2"]
    subprocess.run(command, stderr=closed_pipe, timeout=DEADLINE, check=True)
    assert [load["answered"] for load in other.loads()] == [3, 3]


def test_a_password_in_the_url_is_sent_but_never_written(other, tmp_path):
    other.replies += [answer_of(2), answer_of(2), (503, STREAM, "")]
    result = tilewire(*other.bench, f"--server={other.url.replace('//', '//user:s3cret@')}")
    assert (result.returncode, other.login) == (3, f"Basic {b64encode(b'user:s3cret').decode()}")
    assert "s3cret" not in result.stderr + (tmp_path / "report.json").read_text()


def test_a_file_that_cannot_be_written_goes_elsewhere_and_costs_nothing_else(other, tmp_path):
    pytest.importorskip("matplotlib")
    other.replies += [answer_of(2)] * 3
    flags = "--output-json=/dev/full", f"--plot={tmp_path}/plot.png"
    result = tilewire(*other.bench, *flags, env=os.environ | {"TMPDIR": str(tmp_path)})
    spare = re.search(r"/dev/full \(No space left on device\); it is in (\S+)", result.stderr)[1]
    assert json.loads(Path(spare).read_text())["loads"][0]["answered"] == 3
    assert Image.open(tmp_path / "plot.png").format == "PNG"
    assert (result.returncode, "| 3 / 0 " in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("reply", "flags", "warning"),
    [
        (answer_of(2), [], None),
        (stream(ANSWER), [], "3 of 3 answers had no usage"),
        (answer_of(1), [], "3 of 3 answers had fewer than 2 tokens"),
        (answer_of(2, ""), [], "3 of 3 answers had no text"),
        (answer_of(2), ["--repeat-share=0.1"], "no image was repeated"),
        (answer_of(1), ["--no-ignore-eos"], None),
    ],
)
def test_figures_that_would_mislead_come_with_a_warning(other, reply, flags, warning):
    other.replies += [reply] * 3
    result = tilewire(*other.bench, *flags, f"--server={other.url}/v1/chat/completions")
    warnings = other.loads()[0]["warnings"]
    assert [text.startswith(warning) for text in warnings] == [True] * bool(warning)
    assert (result.returncode, re.findall("warning: (.*)", result.stderr)) == (0, warnings)


@pytest.mark.parametrize(
    ("reply", "remedy"),
    [
        ((400, "application/json", '{"error": "unknown: ignore_eos"}'), "try --no-ignore-eos"),
        ((200, "application/json", json.dumps(ANSWER)), "was not streamed"),
        ((404, "text/plain", ""), "check the URL's path"),
    ],
)
def test_what_a_server_lacks_is_named(other, reply, remedy):
    other.replies.append(reply)
    result = tilewire(*other.bench, "--num-warmups=1")
    assert (result.returncode, remedy in result.stderr) == (1, True)


def test_https_to_a_plain_server_is_named(service):
    result = tilewire("bench", f"--server={service.url.replace('http', 'https')}")
    assert (result.returncode, "use http:// if it has no TLS" in result.stderr) == (1, True)


def test_a_gateway_without_a_decoder_is_not_taken_for_a_wrong_address(tiny, tmp_path):
    port = free_port()
    flags = f"--decoder=unix:{tmp_path}/absent", "--failover-timeout=0", "--served-model-name=m"
    with started("gateway", tiny, "--port=0", f"--grpc-port={port}", *flags) as gateway:
        gateway.logged("waiting")
        result = tilewire("bench", f"--server=127.0.0.1:{port}", "--model=m", "--image-size=none")
    assert ("no decoder" in result.stderr, "needs http://" in result.stderr) == (True, False)


def test_failures_alone_do_not_end_a_run(other):
    other.replies += [(503, STREAM, "")] * (3 + 2) + [answer_of(2)] * (1 + 3)  # the third trial
    result = tilewire(*other.bench, "--concurrency=3", "--concurrency=1")
    assert (result.returncode, [load["answered"] for load in other.loads()]) == (3, [0, 3])


@pytest.mark.parametrize("door", ["url", "address"])
def test_a_server_that_goes_away_ends_the_run_and_keeps_its_figures(tiny, tmp_path, door):
    flags = ["--image-size=none", "--num-prompts=2000", f"--output-json={tmp_path}/report.json"]
    flags += ["--concurrency=1", "--request-rate=1e-6"]  # the second load would never end
    with (
        serve(tiny) as own,
        started("bench", f"--server={getattr(own, door)}", *flags, quiet=True) as run,
    ):
        metrics = f"{own.url}/metrics"
        wait_until(lambda: metric(get(metrics), "tilewire_requests_total") > 2, "some answers")
        own.process.popen.send_signal(signal.SIGINT)
        assert run.popen.wait(DEADLINE) == 1
        run.logged("error: lone requests fail too")
        assert "needs http://" not in run.log.read_text()
    (load,) = json.loads((tmp_path / "report.json").read_text())["loads"]
    assert 0 < load["answered"] < 2000
