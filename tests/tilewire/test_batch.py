import io
import json
import os
import resource
import shutil
import signal
from itertools import permutations
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from tests.support.chats import saved
from tests.support.processes import serve, started, tilewire, wait_until
from tests.support.results import lines_of
from tests.support.tiny import with_fixed_weights
from tilewire import Client
from tilewire.batch.folder import read_folder
from tilewire.batch.inputs import Input, Notes
from tilewire.batch.lines import read_line
from tilewire.batch.manifest import read_manifest
from tilewire.client import Error
from tilewire.client.images import image_message

DOT = saved(Image.new("RGB", (8, 8), "red"))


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


def test_format_1_resumes_and_only_as_the_same_job(tiny, service, tmp_path):
    """The files stand for what users have stored, so a change must never need them edited."""
    shutil.copytree(Path(__file__).with_name("batch_format_1"), tmp_path, dirs_exist_ok=True)
    rows, out = tmp_path / "rows.csv", tmp_path / "out.jsonl"
    model = with_fixed_weights(tiny, tmp_path / "model")

    def run(server, output=out):
        return tilewire("batch", rows, "--output", output, "--server", server.address)

    flags = "--served-model-name=m", "--max-dynamic-patch=4", "--max-model-len=40"
    with serve(model, *flags) as same, Client(same.address) as client:
        result = run(same)
        assert result.returncode == 0, result.stderr
        asked = {name: client.generate(name, temperature=0).text for name in "bc"}
        assert {k: line["text"] for k, line in lines_of(out).items()} == {"a": "kept"} | asked

        before = out.read_bytes(), rows.read_bytes()
        assert "fingerprint was '56637f98b34a7c3a8d2d3b0e79d14245'" in run(service).stderr
        assert "choose another --output" in run(same, output=rows).stderr
        assert (out.read_bytes(), rows.read_bytes()) == before
        rows.write_text("id,prompt\na,changed\n")
        assert "'a' has changed" in run(same).stderr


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


def test_a_failure_that_pandas_saved_back_is_still_a_failure():
    line = {"id": "a", "text": None, "usage": None, "input": {"digest": "d", "bytes": 3}}
    failed = line | {"error": {"reason": "INVALID_IMAGE", "message": "cut short"}}
    answered = line | {"text": "", "error": None}
    reasons = [read_line(json.dumps(each).encode()).reason for each in (failed, answered)]
    assert reasons == ["INVALID_IMAGE", None]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"images": str(["a.png", "it's\\b.png"])}, ("?", ("a.png", "it's\\b.png"))),
        ({"images": str(["it's.png", "a.png"])}, ("?", ("it's.png", "a.png"))),
        ({"image": "a.png", "prompt": float("nan")}, ("?", ("a.png",))),
        ({"images": "['a.png' 'b.png']"}, "is not a JSON list"),
        ({"custom_id": "a", "method": "POST", "url": "/v1", "body": {}}, "OpenAI's batch format"),
        ({"custom_id": "a", "body": "", "image": "['90s] a.png"}, ("?", ("['90s] a.png",))),
    ],
)
def test_a_row_from_another_tool_is_read_or_named(tmp_path, row, expected):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (one,) = read_manifest(path, "?", Notes())
    if isinstance(expected, str):
        assert expected in one.problem[1]
    else:
        assert (one.prompt, one.images) == expected


@pytest.mark.parametrize("names", [*permutations(["caf\u00e9.png", "cafe\u0301.png"])])
def test_a_name_is_found_however_its_accent_is_spelled_but_as_written_first(tmp_path, names):
    other, written = (tmp_path / name for name in names)
    for path in other, written:
        path.touch()
        assert Input("a", images=(written.name,)).sources(tmp_path) == [path]


def test_a_spreadsheets_manifest_is_read_and_a_bad_row_fails_alone(tmp_path):
    path = tmp_path / "rows.CSV"
    path.write_bytes("\ufeff Image ;PROMPT\r\na.png;Why, then?\r\n;\r\nb;c;d\r\ne.png\r\n".encode())
    rows = [(one.id, one.prompt, bool(one.problem)) for one in read_manifest(path, "?", Notes())]
    assert rows == [("a.png", "Why, then?", False), ("line 4", "", True), ("e.png", "?", False)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Images,,\n,,\nid,image,prompt\n1,a.png,Why?\n", ("1", "Why?", ("a.png",))),
        ("Files\nid;image\n1;a.png\n", ("1", "?", ("a.png",))),
        ("image\nimage1\n", ("image1", "?", ("image1",))),
    ],
)
def test_a_title_that_names_a_column_is_not_the_header(tmp_path, text, expected):
    (path := tmp_path / "rows.csv").write_text(text)
    (one,) = read_manifest(path, "?", Notes())
    assert (one.id, one.prompt, one.images) == expected


@pytest.mark.parametrize("path", [r"C:\Photos\a.png", "C:/Photos/a.png", r"\\nas\photos\a.png"])
def test_a_path_from_windows_is_named_as_such(tmp_path, path):
    (source,) = Input("a", images=(path,)).sources(tmp_path)
    with pytest.raises(Error, match="it is a Windows path") as caught:
        image_message(source)
    assert str(tmp_path) not in caught.value.message
