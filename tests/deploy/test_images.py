"""The Dockerfile and the compose file, as far as they can be run without a container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.chats import CHATS
from tests.support.cluster import DEPLOY, require, run
from tests.support.fleet import free_port
from tests.support.processes import FREE_PORTS, Service, encoder, serve, started, tokens
from tilewire.cli.main import main


def stages():
    """By name: the stage or image that it starts from, and its instructions."""
    found, text = {}, (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    for verb, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if verb == "FROM":
            parent, name = rest.split(" AS ")
            found[name] = parent, (instructions := [])
        else:
            instructions.append((verb, rest))
    return found


def test_base_images_are_pinned_and_no_target_runs_as_root():
    outside = {parent for parent, _ in stages().values()} - stages().keys()
    assert [bool(re.search("@sha256:[0-9a-f]{64}$", image)) for image in outside] == [True, True]
    for target in "gateway", "cpu", "cuda":
        assert stages()[target][1][-1] == ("USER", "10001:10001")


@pytest.mark.timeout(900)
def test_the_gateways_install_steps_give_a_gateway_without_torch(tmp_path, tiny, reference):
    context, source, venv = tmp_path / "context", tmp_path / "source", tmp_path / "venv"
    context.mkdir(), source.mkdir()
    for name in re.findall(
        "^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE
    ):
        if (path := DEPLOY.parent / name).is_dir():
            shutil.copytree(path, context / name, ignore=shutil.ignore_patterns("*.so"))
        else:
            shutil.copy(path, context)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{venv}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment |= {"CC": "false", "CXX": "false"}  # its base has no compiler

    for verb, rest in [*stages()["pins"][1], *stages()["gateway-build"][1]]:
        if verb == "RUN":
            command = rest.replace("/opt/tilewire", str(venv))
            subprocess.run(command, shell=True, cwd=source, env=environment, check=True)
        elif verb == "COPY":
            run("cp", "-r", *rest.split()[:-1], source, cwd=context)

    options = {"cwd": tmp_path, "env": environment}
    probe = run(venv / "bin/python", "-c", "import torch", check=False, **options)
    assert "No module named 'torch'" in probe.stderr
    with encoder(tiny) as tower:
        peers, socket = [f"--encoder={tower.address}"], tmp_path / "decoder"
        gateway = ["gateway", tiny, *FREE_PORTS, *peers, f"--decoder=unix:{socket}"]
        with (
            started("decoder", tiny, *peers, f"--grpc-socket={socket}", "--dtype=float32"),
            started(*gateway, program=[venv / "bin/tilewire"], **options) as process,
        ):
            answer = Service(process).generate(CHATS["one image"])
    assert tokens(answer) == reference.answer(CHATS["one image"]).tokens


def composed(profile):
    require("docker-compose")
    flags = ["-f", DEPLOY / "compose.yaml", "--profile", profile, "config", "--format=json"]
    (service,) = json.loads(run("docker-compose", *flags).stdout)["services"].values()
    return service


@pytest.mark.parametrize(("profile", "target"), [("cpu", "cpu"), ("gpu", "cuda")])
def test_compose_reads_its_file_and_the_command_line_takes_its_command(profile, target):
    service = composed(profile)
    name, *words = service["command"]
    parsed = main.commands[name].make_context(name, words).params
    assert [port["target"] for port in service["ports"]] == [8000, 50051]
    assert (parsed["port"], parsed["grpc_port"], parsed["host"]) == (8000, 50051, "0.0.0.0")
    assert (service["build"]["target"], target in stages()) == (target, True)


def test_the_compose_health_check_needs_no_key_and_fails_without_a_decoder(tiny, tmp_path):
    service, port = composed("cpu"), str(free_port())
    usual = service["command"][-1].removeprefix("--metrics-port=")
    check = [word.replace(usual, port) for word in service["healthcheck"]["test"][2:]]
    (tmp_path / "keys").write_text("secret")
    flags = [f"--metrics-port={port}", f"--api-key-file={tmp_path}/keys"]
    with serve(tiny, "--encoders=0", *flags):
        assert run(sys.executable, *check).returncode == 0
    with started("gateway", tiny, *FREE_PORTS, *flags, f"--decoder=unix:{tmp_path}/none") as alone:
        alone.logged("metrics on")
        result = run(sys.executable, *check, check=False)
        assert (result.returncode, result.stderr) == (1, "")
