import asyncio
import io
import json
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pillow_heif
import pytest
from PIL import Image

from tests.support.chats import saved
from tests.support.processes import started, tilewire, wait_until
from tilewire.batch import asking
from tilewire.batch.folder import read_folder
from tilewire.batch.inputs import Input, Notes
from tilewire.batch.manifest import read_manifest
from tilewire.batch.window import Window
from tilewire.client import Error
from tilewire.v1 import inference_pb2 as api
from tilewire.v1 import inference_pb2_grpc as stubs

DOT = saved(Image.new("RGB", (8, 8), "red"))


def lines_of(path):
    lines = [*map(json.loads, path.read_bytes().splitlines())]
    by_id = {line["id"]: line for line in lines}
    assert len(by_id) == len(lines)
    return by_id


class Scripted(stubs.InferenceServiceServicer):
    """Fails a prompt with each of its `reasons` in turn, and then echoes it."""

    def __init__(self):
        self.fingerprint, self.reasons = "f", {}

    def GetModelInfo(self, _request, _context):
        return api.GetModelInfoResponse(
            model="m", fingerprint=self.fingerprint, max_model_len=99, max_dynamic_patch=4
        )

    def Generate(self, request, context):
        text = request.messages[0].parts[-1].text
        if self.reasons.get(text):
            context.set_trailing_metadata([("tilewire-reason", self.reasons[text].pop())])
            context.abort(grpc.StatusCode.UNAVAILABLE, "scripted")
        return api.GenerateResponse(choices=[{"text": text, "finish_reason": 1}])


@pytest.fixture
def scripted():
    script, server = Scripted(), grpc.server(ThreadPoolExecutor(4))
    stubs.add_InferenceServiceServicer_to_server(script, server)
    script.flag = f"--server=127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield script
    server.stop(0)


def test_a_job_survives_a_full_disk_ctrl_c_and_a_kill(service, tmp_path):
    names = {f"{index}.png" for index in range(60)}
    for name in names:
        (tmp_path / name).write_bytes(DOT)
    (tmp_path / "bad.JPG").write_text("no image")
    out = tmp_path / "out.jsonl"
    command = ["batch", tmp_path, "--output", out, "--server", service.address]
    command += ["--max-tokens=2", "--max-dynamic-patch=1"]

    with started(*command) as process:
        # Set from outside, since a fork that runs Python can hang on gRPC's threads.
        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (4000, 4000))
        assert (process.popen.wait(90), out.stat().st_size) == (1, 4000)
        assert "cannot write" in process.log.read_text()
    with started(*command, "--concurrency=1") as process:
        wait_until(lambda: out.stat().st_size > 4200, "more lines")
        process.popen.send_signal(signal.SIGINT)
        assert process.popen.wait(30) == 130
        assert "left, which the same command resumes" in process.log.read_text()
    size = out.stat().st_size
    with started(*command, "--concurrency=1") as process:
        wait_until(lambda: out.stat().st_size > size, "more lines")
        process.popen.send_signal(signal.SIGSTOP)
        second = tilewire(*command)
        process.popen.kill()
        assert process.popen.wait(30) == -signal.SIGKILL
    assert "another run is writing" in second.stderr

    before = out.read_bytes()
    assert "prompt was" in tilewire(*command, "--prompt=Other").stderr
    last = tilewire(*command)
    assert (last.returncode, "60 answered, 1 failed" in last.stderr) == (3, True), last.stderr
    assert out.read_bytes().startswith(before)
    lines = lines_of(out)
    assert lines.pop("bad.JPG")["error"]["reason"] == "INVALID_IMAGE"
    assert {name for name, line in lines.items() if "text" in line} == names


def test_own_tiers_give_the_servers_answer(tiny, service, tmp_path):
    (tmp_path / "a.png").write_bytes(DOT)
    texts = []
    for flags in [f"--model={tiny}", "--dtype=float32"], [f"--server={service.address}"]:
        out = tmp_path / f"{len(texts)}.jsonl"
        result = tilewire("batch", tmp_path, "--output", out, "--max-tokens=8", *flags)
        assert result.returncode == 0, result.stderr
        texts.append(lines_of(out)["a.png"]["text"])
    assert texts[0] == texts[1]


def test_format_1_resumes_and_only_as_the_same_job(scripted, tmp_path):
    shutil.copytree(Path(__file__).with_name("batch_format_1"), tmp_path, dirs_exist_ok=True)
    rows, out = tmp_path / "rows.csv", tmp_path / "out.jsonl"

    def run(*flags, output=out):
        return tilewire("batch", rows, "--output", output, scripted.flag, *flags)

    scripted.reasons = {"b": ["UNAVAILABLE"] * 9, "c": ["UNAVAILABLE"] * 9}
    assert "nothing was answered" in run("--server-timeout=0.1").stderr
    assert [*lines_of(out)] == ["a"]
    scripted.reasons = {"b": ["OVERLOADED", "FETCH_FAILED"], "c": ["FROM_THE_FUTURE"]}
    assert (run().returncode, lines_of(out)["c"]["error"]["reason"]) == (3, "FROM_THE_FUTURE")
    assert run().returncode == 0
    assert {k: line["text"] for k, line in lines_of(out).items()} == {
        "a": "kept",
        "b": "b",
        "c": "c",
    }

    before = out.read_bytes(), rows.read_bytes()
    scripted.fingerprint = "other"
    assert "fingerprint was 'f'" in run().stderr
    assert "choose another --output" in run(output=rows).stderr
    assert (out.read_bytes(), rows.read_bytes()) == before
    rows.write_text("id,prompt\na,changed\n")
    assert "'a' has changed" in run().stderr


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


def test_a_folder_yields_its_images_and_notes_the_rest(tmp_path):
    for name in "a.PNG", "bare", ".hidden.png", os.fsdecode(b"caf\xe9.png"):
        (tmp_path / name).write_bytes(DOT)
    (tmp_path / "a.txt").write_text("BMW in a street")
    (tmp_path / "loop").symlink_to(tmp_path)
    notes = Notes()
    ids = {one.id for one in read_folder(tmp_path, "?", [], notes)}
    assert (ids, len(notes.lines())) == ({"a.PNG", "bare", "caf\\xe9.png"}, 3)


@pytest.mark.parametrize("brand", [b"heic", b"mif1"])
def test_a_heic_file_needs_no_extension(tmp_path, brand):
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (8, 8))).save(file)
    (tmp_path / "photo").write_bytes(file.getvalue().replace(b"ftypheic", b"ftyp" + brand))
    assert [one.id for one in read_folder(tmp_path, "?", [], Notes())] == ["photo"]


def test_an_unreadable_folder_costs_one_line(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    (tmp_path / "a.png").write_bytes(DOT)

    def scandir(path, real=os.scandir):  # since root may read any folder
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        found = {one.id: one.problem for one in read_folder(tmp_path, "?", [], Notes())}
    message = "cannot look into 'locked' (Permission denied); make it readable"
    assert found == {"a.png": None, "locked": ("UNREADABLE_FILE", message)}


def test_a_jsonl_manifest_is_answered_in_a_schema_and_a_bad_row_fails_alone(service, tmp_path):
    (tmp_path / "a.png").write_bytes(DOT)
    schema, rows, out = (tmp_path / name for name in ("form.json", "rows.jsonl", "out.jsonl"))
    schema.write_text('{"const": {"total": 7}}')
    lines = [
        '\ufeff{"ID": 1, "image": "a.png", "prompt": "Total?"}',
        '{"id": "1", "image": "a.png"}',
        "",
        '{"images": ["a.png", "a.png"]}',
        *['{"image": "a.png"}'] * 2,
        "{cut",
        '{"id": "nested", "image": {"url": "a.png"}}',
    ]
    rows.write_bytes("\r\n".join(lines).encode())
    flags = ["--server", service.address, "--json-schema", schema, "--max-dynamic-patch=1"]
    result = tilewire("batch", rows, "--output", out, *flags)
    assert result.returncode == 3, result.stderr
    found = {k: line.get("text") or line["error"]["message"] for k, line in lines_of(out).items()}
    assert found.pop("line 7").startswith("line 7: it is not JSON")
    assert found == {
        **dict.fromkeys(["1", "a.png|a.png", "a.png", "a.png#2"], '{"total": 7}'),
        "1#2": "an earlier row has the id '1'; give each row its own",
        "nested": "line 8: its image is an object; make it a string",
    }


def test_a_spreadsheets_manifest_is_read_and_a_bad_row_fails_alone(tmp_path):
    path = tmp_path / "rows.CSV"
    path.write_bytes("\ufeff Image ;PROMPT\r\na.png;Why, then?\r\n;\r\nb;c;d\r\ne.png\r\n".encode())
    rows = [(one.id, one.prompt, bool(one.problem)) for one in read_manifest(path, "?", Notes())]
    assert rows == [("a.png", "Why, then?", False), ("line 4", "", True), ("e.png", "?", False)]
