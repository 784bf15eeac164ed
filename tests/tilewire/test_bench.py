"""`tilewire bench`, against the real server and against one that behaves as others do."""

import asyncio
import json
import os
import random
import socket
import sys
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from PIL import Image

from tests.support.chats import PHOTOS, ROCKET, opened
from tests.support.processes import serve, tilewire
from tilewire.bench.http_door import open_http
from tilewire.bench.load import closed_loop, poisson
from tilewire.bench.summary import Goal, Summary
from tilewire.bench.trace import Target, Trace
from tilewire.bench.workload import Question, Workload
from tilewire.cli.bench import bench

SHORT = ["--num-prompts=4", "--max-tokens=5", "--max-dynamic-patch=1"]


def report(tmp_path, *arguments, status=0, **options):
    path = tmp_path / "report.json"
    result = tilewire("bench", *SHORT, f"--output-json={path}", *arguments, **options)
    assert result.returncode == status, result.stderr
    return json.loads(path.read_text()), result


@pytest.mark.parametrize("door", ["url", "address"])
def test_both_kinds_of_load_through_both_doors(service, tmp_path, door):
    loads = ["--concurrency=2", "--request-rate=50", "--goal-first-token-ms=1e-6"]
    found, result = report(tmp_path, f"--server={getattr(service, door)}", *loads)
    assert found["model"] == "tiny"
    assert [load["load"] for load in found["loads"]] == ["2 clients", "50 requests/s"]
    for load in found["loads"]:
        assert (load["answered"], load["output_tokens"], load["cached_tokens"]) == (4, 20, 0)
        assert load["images_per_second"] == load["requests_per_second"] > 0
        assert load["goodput_per_second"] == 0
        assert 0 < load["first_token_ms"]["p50"] <= load["answer_ms"]["p50"]
        assert len(load["requests"]) == 4
    assert "| 2 clients " in result.stdout
    assert "| 4 / 0 " in result.stdout


def test_the_report_says_what_was_sent_and_each_load_has_the_same_mix(service, tmp_path):
    flags = [f"--server={service.url}", "--concurrency=2", "--request-rate=50", "--num-prompts=12"]
    flags += ["--image-size=64x48", "--image-size=none", "--seed=1", "--api-key=s3cret"]
    found, _ = report(tmp_path, *flags)
    closed, poisson_sizes = (
        [each["image_size"] for each in load["requests"]] for load in found["loads"]
    )
    assert (closed, {*map(str, closed)}) == (poisson_sizes, {"[64, 48]", "None"})
    drawn = 11 / found["loads"][1]["requests"][-1]["start"]
    assert [load["sent_per_second"] for load in found["loads"]] == [None, pytest.approx(drawn)]
    assert found["flags"]["image_size"] == [[[64, 48], 1], [None, 1]]
    assert "s3cret" not in json.dumps(found)


def test_each_rate_has_the_same_arrivals_at_its_own_pace(service, tmp_path):
    found, _ = report(tmp_path, f"--server={service.url}", "--request-rate=50", "--request-rate=25")
    fast, slow = (load["sent_per_second"] for load in found["loads"])
    assert fast == pytest.approx(2 * slow, rel=1e-4)


def test_more_clients_than_requests_are_refused(service):
    result = tilewire("bench", f"--server={service.url}", "--concurrency=32")
    assert (result.returncode, "raise --num-prompts to 32" in result.stderr) == (2, True)


def test_repeated_images_hit_the_cache_and_variables_stand_for_options(service, tmp_path):
    variables = {
        "TILEWIRE_SERVER": service.url + "/v1",
        "TILEWIRE_REPEAT_SHARE": "1",
        "TILEWIRE_IMAGE": str(PHOTOS / "rocket.jpg"),
    }
    found, _ = report(tmp_path, "--max-dynamic-patch=16", env=os.environ | variables)
    first, *rest = (request["cached_tokens"] for request in found["loads"][0]["requests"])
    assert (first, min(rest) > 0) == (0, True)
    assert [each["repeats_image"] for each in found["loads"][0]["requests"]] == [False, *[True] * 3]
    assert all(f"TILEWIRE_{option.name.upper()}" in option.envvar for option in bench.params)


def test_the_plot_is_drawn_without_torch(service, tmp_path):
    pytest.importorskip("matplotlib")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    flags = f"--server={service.url}", f"--plot={tmp_path}/plot.png", "--goal-first-token-ms=50"
    _, result = report(tmp_path, *flags, env=environment)
    assert len(Image.open(tmp_path / "plot.png").getcolors(1 << 24)) > 10
    assert " matplotlib\n" in result.stderr
    assert " torch\n" not in result.stderr


def test_failed_requests_are_counted_with_their_cause(service, tmp_path):
    flags = f"--server={service.url}", "--num-warmups=0", '--extra-body={"top_p": 7}'
    found, result = report(tmp_path, *flags, status=3)
    ((message, count),) = found["loads"][0]["errors"].items()
    assert ("400" in message, "top_p" in message, count) == (True, True, 4)
    assert message in result.stderr


@pytest.mark.parametrize("command", [["status"], ["bench", "--server"]])
def test_the_grpc_port_is_told_from_the_http_one(service, command):
    result = tilewire(*command, f"http://{service.address}")
    assert (result.returncode, result.stderr.strip().isprintable()) == (1, True)
    assert "does not speak HTTP/1" in result.stderr


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_an_absent_server_is_named(scheme):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{unused.getsockname()[1]}"
        result = tilewire("bench", f"--server={address}")
    assert result.returncode == 1
    assert address in result.stderr
    assert "check its address" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--image-size=640"], "640x480"),
        (["--concurrency=1,2"], "repeat the flag"),
        (["--request-rate=0,5"], "has a comma"),
        (["--server=http://127.0.0.1:8o00"], "Port could not be cast"),
        (["--server=http://127.0.0.1:80000"], "Port out of range"),
        (["--server=grpc://127.0.0.1:1"], "HOST:PORT for gRPC"),
        (["--server=http:/127.0.0.1:1"], "has a slash"),
        (["--server=127.0.0.1:1/v1"], "has a slash"),
        (["--goal-first-token-ms=2s"], "not a valid number"),
        (["--image-size=8x8:99", "--image-size=none"], "leave none for --image-size none"),
        (["--output-json=a.png", "--plot=./a.png"], "--plot would overwrite --output-json"),
        ([f"--image={__file__}", f"--output-json={__file__}"], "would overwrite --image"),
        (["--image-size=1x1:0"], "above 0"),
        (["--extra-body=[]"], "JSON object"),
        (["--plot=plot.txt"], ".png"),
        (["--plot=plot.png"], "needs matplotlib"),
        (["--output-json=absent/report.json"], "cannot write"),
        ([f"--image={__file__}"], "give a JPEG"),
        ([f"--image={PHOTOS}/rocket.jpg", "--image-size=none"], "is unused"),
        (["--server=127.0.0.1:1", '--extra-body={"n": 1}'], "is for HTTP"),
    ],
)
def test_mistakes_are_refused_before_the_run(arguments, words, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments)
    assert words in capsys.readouterr().err


def test_the_mix_follows_its_weights_and_fresh_photos_differ_in_every_part():
    sizes = [((64, 48), 3), ((32, 96), 1), (None, 1)]
    workload = Workload("Why?", 1, sizes, [opened(ROCKET)])
    questions = workload.questions(300, random.Random(0))
    assert questions == workload.questions(300, random.Random(0))
    found = [question.image and opened(question.image).size for question in questions]
    assert [found.count(size) for size, _ in sizes] == [180, 60, 60]
    one, other, *_ = (
        np.asarray(opened(q.image)) for q, s in zip(questions, found, strict=True) if s == (64, 48)
    )
    assert (one != other).reshape(3, 16, 4, 16, 3).any(axis=(1, 3, 4)).all()


@pytest.mark.parametrize("seed", range(8))
def test_a_small_load_has_its_mix_and_its_repeats_whatever_the_seed(seed):
    workload = Workload("Why?", 1, [((16, 16), 3), ((32, 16), 1), (None, 1)], repeat_share=0.25)
    questions = workload.questions(9, random.Random(seed), seed)
    assert Counter(q.image_size for q in questions) == {(16, 16): 5, (32, 16): 2, None: 2}
    images = [question.image for question in questions]
    repeats = [bool(image) and images.index(image) < at for at, image in enumerate(images)]
    assert ([question.repeats_image for question in questions], sum(repeats)) == (repeats, 2)


def test_the_figures_of_known_times():
    traces = [
        Trace(0, (9, 9), [1.0, 1.1, 1.4], 1.4, 10, None, 5),
        Trace(1, None, [1.2, 2.2], 2.2),  # no usage, and too slow after its first token
        Trace(1, (9, 9), [1.1], 4.0, error="lost"),
    ]
    summary = Summary.of("", traces, Goal(first_token_ms=1000, per_token_ms=200))
    assert (summary.seconds, summary.answered, summary.errors) == (4, 2, {"lost": 1})
    assert (summary.prompt_tokens, summary.cached_tokens, summary.output_tokens) == (10, None, 7)
    assert (summary.images_per_second, summary.goodput_per_second) == (0.25, 0.25)
    assert summary.first_token_ms.p50 == pytest.approx(600)
    assert summary.inter_token_ms.p50 == pytest.approx(300)
    assert summary.per_token_ms.mean == pytest.approx(550)


class Gate:
    """A door that answers nobody until `count` requests are in it at once."""

    def __init__(self, count):
        self.inside = self.most = 0
        self._full = asyncio.Barrier(count)

    def prepare(self, _question):
        async def send(_trace):
            self.inside += 1
            self.most = max(self.most, self.inside)
            await self._full.wait()
            self.inside -= 1

        return send


@pytest.mark.anyio
async def test_clients_wait_for_answers_and_arrivals_do_not():
    questions = [Question("", None, 1)] * 600
    assert len(await closed_loop(gate := Gate(3), questions, 3)) == 600
    assert gate.most == 3

    traces = await poisson(Gate(600), questions, 1e4, random.Random(0))
    pauses = [later.start - earlier.start for earlier, later in pairwise(traces)]
    assert [np.mean(pauses), np.std(pauses)] == pytest.approx([1e-4, 1e-4], rel=0.15)


@pytest.mark.anyio
async def test_another_servers_stream_with_a_key():
    def delta(**fields):
        return {"choices": [{"delta": fields}]}

    start = [delta(role="assistant", content=""), delta(content="a"), delta(content="b")]
    endings = {
        "whole": [{"choices": [{"delta": {}, "finish_reason": "length"}]}],
        "cut": [],
        "broken": [{"error": {"message": "out of memory"}}],
    }

    async def chat(request):
        if request.headers.get("Authorization") != "Bearer secret":
            return web.Response(status=401)
        text = (await request.json())["messages"][0]["content"][0]["text"]
        events = (f"data:{json.dumps(chunk)}\r\n\r\n" for chunk in start + endings[text])
        return web.Response(text=f": ping\n\n{''.join(events)}data: [DONE]\n\n")

    application = web.Application()
    application.router.add_post("/v1/chat/completions", chat)
    questions = [Question(text, None, 2) for text in endings]
    async with LoopbackServer(application) as server:
        url = str(server.make_url("/"))
        async with open_http(Target(url, "any", "secret")) as door:
            whole, cut, broken = await closed_loop(door, questions, 1)
        async with open_http(Target(url, "any")) as door:
            (refused,) = await closed_loop(door, questions[:1], 1)
    assert (whole.error, whole.tokens) == (None, 2)
    assert "finish_reason" in cut.error
    assert "out of memory" in broken.error
    assert "--api-key" in refused.error


def test_the_key_travels_over_grpc(tiny):
    with serve(tiny, "--api-key=secret") as guarded:
        command = "bench", *SHORT, f"--server={guarded.address}", "--image-size=none"
        assert "check --api-key" in tilewire(*command).stderr
        assert tilewire(*command, "--api-key=secret").returncode == 0
