import os
import signal
import socket
from contextlib import suppress
from subprocess import DEVNULL

import click
import pytest

from tests.support.chats import CHATS, PHOTOS, QUESTION
from tests.support.processes import (
    DEADLINE,
    FREE_PORTS,
    TILEWIRE,
    assert_all_end,
    serve,
    started,
    tilewire,
    tokens,
    wait_until,
)
from tilewire.cli.flags import flag
from tilewire.cli.main import main


def test_run_prints_the_answer_alone_on_stdout(tiny, reference):
    image = ["--image", PHOTOS / "rocket.jpg"]
    environment = os.environ | {"TILEWIRE_MAX_TOKENS": "8"}
    result = tilewire("run", tiny, QUESTION, *image, "--dtype=float32", env=environment)
    expected = reference.answer(CHATS["one image"]).tokens[:8]
    text = reference.processor.decode(expected, skip_special_tokens=True)
    assert (result.returncode, result.stdout) == (0, text.lstrip() + "\n")
    assert "loading" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--image", "absent.jpg"], "'absent.jpg' does not exist"),
        (["--image", __file__], "test_command_line.py: these"),
        (["--max-model-len=5000"], "the model reaches only 2,048"),
        (["--max-tokens=5000"], "lower max_tokens to"),
    ],
)
def test_run_names_the_cause_of_a_failure(tiny, arguments, message):
    result = tilewire("run", tiny, "Hi", *arguments)
    assert (bool(result.returncode), result.stdout) == (True, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_ctrl_c_leaves_no_process_behind(tiny, reference):
    with serve(tiny, "--encoders=2", "--decoders=2") as service:
        responses = service.generate_together([*CHATS.values()])
        assert [*map(tokens, responses)] == [reference.answer(c).tokens for c in CHATS.values()]
        tiers = service.process.descendants()
        with_torch = [any("libtorch" in m.path for m in tier.memory_maps()) for tier in tiers]
        assert with_torch == [bool({"encoder", "--as-rank"} & {*tier.cmdline()}) for tier in tiers]

        service.process.popen.send_signal(signal.SIGINT)
        assert service.process.popen.wait(30) == 0
        assert (len(tiers), [tier for tier in tiers if tier.is_running()]) == (7, [])


def test_a_hangup_stops_a_server_unless_it_runs_under_nohup(tiny):
    with serve(tiny, program=["env", "--default-signal=HUP", *TILEWIRE]) as service:
        service.process.popen.send_signal(signal.SIGHUP)
        assert service.process.popen.wait(DEADLINE) == 0
    with serve(tiny, program=["nohup", *TILEWIRE], stdout=DEVNULL) as service:
        service.process.popen.send_signal(signal.SIGHUP)
        assert tokens(service.generate(CHATS["one image"]))
        assert service.process.popen.poll() is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_tiers_end_with_a_supervisor_that_is_stopped_while_they_load(tiny, number):
    with started("serve", tiny, *FREE_PORTS) as process:
        wait_until(lambda: len(process.descendants()) == 4, "the tiers to start")
        tiers = process.descendants()
        process.popen.send_signal(number)
        assert_all_end(tiers)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["serve", *FREE_PORTS], "--port"),
        (["serve", *FREE_PORTS], "--grpc-port"),
        (["gateway", *FREE_PORTS, "--decoder=unix:/none"], "--port"),
        (["gateway", *FREE_PORTS, "--decoder=unix:/none"], "--grpc-port"),
        (["encoder", "--grpc-port=0"], "--metrics-port"),
        (["decoder"], "--grpc-port"),
    ],
)
def test_a_busy_port_is_named_before_any_weights_load(tiny, command, name):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = tilewire(*command, tiny, name, busy.getsockname()[1])
    assert result.returncode == 1
    assert f"choose another {name}" in result.stderr
    assert "loading" not in result.stderr


def test_two_flags_with_one_port_are_named(tiny):
    result = tilewire("serve", tiny, "--port=18400", "--grpc-port=18400")
    assert result.returncode == 1
    assert "--port and --grpc-port are both 18400" in result.stderr


def test_ctrl_c_during_the_imports_prints_no_traceback(tmp_path):
    (tmp_path / "click.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    result = tilewire("--help", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")


@pytest.mark.parametrize(("command", "mode"), [("serve", "balanced"), ("batch", "throughput")])
def test_only_a_batch_job_favours_throughput_unasked(command, mode):
    defaults = {option.name: option.default for option in main.commands[command].params}
    assert defaults["performance_mode"] == mode


OPTIONS = [
    option
    for command in main.commands.values()
    for option in command.params
    if isinstance(option, click.Option) and not option.hidden
]


def test_every_flag_has_a_variable():
    assert [o.envvar[0] for o in OPTIONS] == [f"TILEWIRE_{o.name.upper()}" for o in OPTIONS]


@pytest.mark.parametrize("text", ["nan", "inf"])
def test_no_flag_takes_a_number_that_is_not_finite(text):
    taken = {}
    for option in OPTIONS:
        with suppress(click.BadParameter):
            taken[option.name] = option.type(text)
    assert [name for name, value in taken.items() if isinstance(value, float)] == []


@pytest.mark.parametrize(("text", "size"), [("512", 512), ("1.5KiB", 1536), ("2 GB", 2 * 10**9)])
def test_sizes(text, size):
    assert flag("encoder_cache_bytes").type(text) == size
