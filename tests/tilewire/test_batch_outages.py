"""A batch job while its server, or the site of its images, is away."""

import asyncio
import queue
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from tests.support.chats import ROCKET
from tests.support.fleet import free_port
from tests.support.processes import DEADLINE, describe, started, tilewire
from tests.support.results import lines_of
from tests.support.web import web_server
from tilewire.batch import asking
from tilewire.batch.inputs import Input
from tilewire.batch.lines import read_line, write_line
from tilewire.batch.window import Window
from tilewire.client import Error


class Photo(BaseHTTPRequestHandler):
    def do_GET(self):
        """With the site's next status. None is no answer, for as long as the caller stays."""
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status is None:
            self.server.held.put(self.path)
            self.rfile.read()
        else:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(ROCKET if status == 200 else b"")


@pytest.fixture
def site():
    with web_server(Photo, statuses=[], held=queue.SimpleQueue()) as server:
        yield server


@pytest.fixture
def job(tiny, service, site, tmp_path):
    """A row of text and then one with the site's photo, and gateways that share one address."""
    rows, out, port = tmp_path / "rows.csv", tmp_path / "out.jsonl", free_port()
    rows.write_text(f"id,image,prompt\ntext,,Hi\nphoto,{site.url}/,Hi\n")
    command = ["batch", rows, "--output", out, f"--server=127.0.0.1:{port}", "--concurrency=1"]
    own = ["--port=0", f"--grpc-port={port}", "--allowed-media-networks=127.0.0.1"]
    own += [f"--media-fetch-timeout={DEADLINE}"]
    for worker in service.workers:
        own.append(f"--{'encoder' if describe(worker).HasField('encoder') else 'decoder'}={worker}")

    @contextmanager
    def gateway(*flags):
        with started("gateway", tiny, *own, *flags) as process:
            process.logged("gRPC on")
            yield process

    def outcomes():
        lines = lines_of(out).items()
        return {k: "text" in line or line["error"]["reason"] for k, line in lines}

    return SimpleNamespace(command=[*command, "--max-tokens=2"], gateway=gateway, outcomes=outcomes)


def test_a_fetch_gets_three_tries_and_more_when_the_job_resumes(job, site):
    site.statuses += [503] * 5
    with job.gateway():
        assert (tilewire(*job.command).returncode, site.statuses) == (3, [503] * 2)
        assert job.outcomes() == {"text": True, "photo": "FETCH_FAILED"}
        assert (tilewire(*job.command).returncode, site.statuses) == (0, [])
    assert job.outcomes() == {"text": True, "photo": True}


@contextmanager
def after_a_crash(job, site, *flags):
    """The job's process, whose gateway was killed with the photo's row under way."""
    site.statuses.append(None)
    with job.gateway() as gateway, started(*job.command, *flags) as batch:
        site.held.get(timeout=DEADLINE)
        gateway.popen.kill()
        gateway.popen.wait(DEADLINE)
        yield batch


def test_a_server_that_stays_away_stops_the_job_and_fails_no_input(job, site):
    with after_a_crash(job, site, "--server-timeout=0.1") as batch:
        assert batch.popen.wait(DEADLINE) == 1
        assert "nothing was answered" in batch.log.read_text()
    assert job.outcomes() == {"text": True}


def test_a_job_goes_on_when_its_server_is_back(job, site):
    with after_a_crash(job, site) as batch, job.gateway():
        assert batch.popen.wait(DEADLINE) == 0
    assert job.outcomes() == {"text": True, "photo": True}


def test_a_server_that_comes_back_with_other_settings_gets_no_input(job, site):
    with after_a_crash(job, site) as batch, job.gateway("--max-dynamic-patch=2"):
        assert batch.popen.wait(DEADLINE) == 1
        assert "the server came back as" in batch.log.read_text()
    assert job.outcomes() == {"text": True}


@pytest.mark.anyio
@pytest.mark.parametrize(("draining", "outcome"), [(True, "answer"), (False, "UNAVAILABLE")])
async def test_an_input_is_blamed_only_if_later_ones_are_answered(monkeypatch, draining, outcome):
    """A server that is stopping refuses new requests while it finishes those that it has."""
    monkeypatch.setattr(asking, "_FIRST_PAUSE", 0.001)
    info = SimpleNamespace(model="m", fingerprint="f", max_dynamic_patch=1)
    ends = {str(index): asyncio.Event() for index in range(5)}
    others, left = {}, [*ends]

    def ask(prompt):
        return asyncio.create_task(asker.ask(Input(prompt, prompt), Path()))

    async def generate(prompt, _images, **_options):
        if prompt in ends:
            await ends[prompt].wait()
        elif left:  # one other is answered, and then this one fails
            ends[other := left.pop()].set()
            await (others.get(other) or ask(other))
            raise Error(grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE", "refused")
        return "answer"

    client = SimpleNamespace(generate=generate, model_info=lambda **_: asyncio.sleep(0, info))
    asker = asking.Asker(client, info, {}, Window(8), server_timeout=60)
    if draining:
        others |= {prompt: ask(prompt) for prompt in ends}
    result = await ask("refused")
    assert getattr(result, "reason", result) == outcome


@pytest.mark.anyio
async def test_a_newer_servers_unknown_reason_fails_that_input_alone():
    async def generate(*_question, **_options):
        raise Error(grpc.StatusCode.UNAVAILABLE, "FROM_THE_FUTURE", "refused")

    client, info = SimpleNamespace(generate=generate), SimpleNamespace(model="m")
    asker = asking.Asker(client, info, {}, Window(8), server_timeout=60)
    result = await asker.ask(one := Input("a", "a"), Path())
    assert result.reason == read_line(write_line(one, None, result)).reason == "FROM_THE_FUTURE"
